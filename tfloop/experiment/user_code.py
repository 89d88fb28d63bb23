"""The user's own model, task and callbacks: named by flags, or handed over from Python.

A name has the form `file.py:function` or `package.module:function`.
"""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

from tfloop import storage
from tfloop.errors import InputError, did_you_mean, location_and_message

if TYPE_CHECKING:
    import keras

    from tfloop.tasks import Task
    from tfloop.tracking.callback import Callback

# In flags.cfg, this replaces the module's name for an object that no later process can import.
FROM_PYTHON = "<python>"

# It is called as `function(input_shape, num_classes)`.
ModelFunction = Callable[[tuple[int, ...], int], "keras.Model"]


@dataclasses.dataclass(frozen=True)
class Objects:
    """The model, task and callbacks that the user gave `Run` as Python objects, not as flags."""

    model: "ModelFunction | keras.Model | None" = None
    task: "Task | None" = None
    callbacks: "Sequence[Callback | keras.callbacks.Callback]" = ()


def is_code(name: str | None) -> TypeGuard[str]:
    """Tells whether a flag's value names the user's code, as in `file.py:function`."""
    return name is not None and ":" in name


def came_from_python(name: str) -> bool:
    """Tells whether a name is `<python>:name`, the name of an object that cannot be imported."""
    return name.startswith(FROM_PYTHON)


def name_of(thing: object) -> str:
    """Returns `module:name` for a function or an object, to be stored in flags.cfg.

    The module is `<python>` if a later process could not import the object by that name.
    """
    module = getattr(thing, "__module__", "")
    name = getattr(thing, "__name__", type(thing).__name__)
    is_in_module = getattr(sys.modules.get(module), name, None) is thing
    # Importing the user's script again would run it again.
    if not is_in_module or module == "__main__":
        module = FROM_PYTHON
    return f"{module}:{name}"


def with_absolute_path(name: str) -> str:
    """Makes the path in `file.py:function` absolute. Other names are returned unchanged."""
    if storage.is_url(name):
        raise InputError("Code is not run from a URL. Copy the file, and give its local path.")
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        return name
    return f"{os.path.abspath(os.path.expanduser(file))}:{function}"


def source_hash(name: str | None) -> str | None:
    """Returns the SHA-256 of the file behind `file.py:function` or `module:function`.

    Returns None for a built-in name, a missing file, or a module that has not been imported.
    """
    if not is_code(name):
        return None
    path = name.rpartition(":")[0]
    if not path.endswith(".py"):
        path = getattr(sys.modules.get(path), "__file__", "")
    if not path or not os.path.isfile(path):
        return None
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def call(flag: str, name: str, *arguments: object) -> Any:
    """Calls the function that `--flag=name` names, and returns its result."""
    with errors_explained(flag, name, arguments):
        return find(flag, name)(*arguments)


def make_task(name: str, num_classes: int) -> "Task":
    """Calls the function that `--task=name` names, and returns the `Task` that it makes."""
    from tfloop.tasks import Task  # It imports TensorFlow.

    task = call("task", name, num_classes)
    if not isinstance(task, Task):
        raise InputError(f"--task: {name} must return a tfloop.Task, not {task!r}.")
    return task


@contextlib.contextmanager
def errors_explained(flag: str, name: str, arguments: Sequence[object]) -> Iterator[None]:
    """Re-raises an exception from the `with` block as an InputError about the user's function.

    The message has the flag, the function's `name`, its `arguments` and where it failed.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        shown = ", ".join(map(str, arguments))
        raise InputError(
            f"--{flag}: {name}, called with ({shown}), failed{location_and_message(error)}"
        ) from error


def find(flag: str, name: str) -> Callable[..., Any]:
    """Imports the function that `--flag=name` names."""
    source, colon, function_name = name.rpartition(":")
    if not colon:
        raise InputError(f"--{flag} takes file.py:name or package.module:name, not {name!r}.")
    if source == FROM_PYTHON:
        raise InputError(
            f"The run got its {flag}, {function_name}, from Python. Give it there again, as "
            f"{flag}=."
        )
    module = _import(flag, source)
    function = getattr(module, function_name, None)
    if not callable(function):
        hint = did_you_mean(function_name, dir(module))
        raise InputError(f"--{flag}: {source} has no function {function_name!r}.{hint}")
    return function


def _import(flag: str, source: str) -> ModuleType:
    """Imports a module by its name, or runs a .py file as one."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    if not os.path.isfile(source):
        raise InputError(f"--{flag}: there is no file {source}.")
    # The file can then import the modules in its folder, as a script can.
    sys.path.append(os.path.dirname(source))
    spec = importlib.util.spec_from_file_location("tfloop_user_model", source)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
