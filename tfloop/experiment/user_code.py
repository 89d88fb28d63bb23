"""The user's own model, task and callbacks: named by flags, or handed over from Python."""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfloop import storage
from tfloop.errors import InputError, in_users_code, nearest

# Stands in flags.cfg for the source of what no later process can import.
FROM_PYTHON = "<python>"


@dataclasses.dataclass(frozen=True)
class Objects:
    """What `Run` was given in place of names."""

    model: Any = None
    task: Any = None
    callbacks: Sequence[Any] = ()


def is_code(name: str | None) -> bool:
    return ":" in (name or "")


def name_of(thing: Any) -> str:
    """A function's name for flags.cfg. Importing a script again would run it again."""
    module, name = (
        getattr(thing, "__module__", ""),
        getattr(thing, "__name__", type(thing).__name__),
    )
    importable = getattr(sys.modules.get(module), name, None) is thing and module != "__main__"
    return f"{module if importable else FROM_PYTHON}:{name}"


def anchored(name: str) -> str:
    """With an absolute path, if it names a file."""
    if storage.is_url(name):
        raise InputError("Code is not run from a URL. Copy the file, and give its local path.")
    file, _, function = name.rpartition(":")
    return (
        f"{os.path.abspath(os.path.expanduser(file))}:{function}" if file.endswith(".py") else name
    )


def digest(name: str | None) -> str | None:
    """Of the file that holds the code."""
    source = (name or "").rpartition(":")[0]
    path = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", "")
    return (
        hashlib.sha256(Path(path).read_bytes()).hexdigest()
        if path and os.path.isfile(path)
        else None
    )


def call(flag: str, name: str, *arguments: Any) -> Any:
    with blamed(flag, name, arguments):
        return find(flag, name)(*arguments)


@contextlib.contextmanager
def blamed(flag: str, name: str, arguments: tuple[Any, ...]) -> Iterator[None]:
    """Turns an error in the user's code into a message that says where it is."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        given = ", ".join(map(str, arguments))
        raise InputError(
            f"--{flag}: {name}, called with ({given}), failed{in_users_code(error)}"
        ) from error


def find(flag: str, name: str) -> Callable[..., Any]:
    source, mark, name = name.rpartition(":")
    if not mark:
        raise InputError(f"--{flag} takes file.py:name or package.module:name, not {name!r}.")
    if source == FROM_PYTHON:
        raise InputError(
            f"The run got its {flag}, {name}, from Python. Give it there again, as {flag}=."
        )
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise InputError(f"--{flag}: there is no file {source}.")
        # As for a script, so that it can import its neighbours.
        sys.path.append(os.path.dirname(source))
        found = importlib.util.spec_from_file_location("tfloop_user_model", source)
        assert found and found.loader
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    else:
        module = importlib.import_module(source)
    if not callable(function := getattr(module, name, None)):
        raise InputError(
            f"--{flag}: {source} has no function {name!r}.{nearest(name, dir(module))}"
        )
    return function
