"""What a command tells its user on stdout, and the `verbose` setting that silences it."""

import contextlib
import contextvars
from collections.abc import Iterator

_verbose = contextvars.ContextVar("verbose", default=True)


@contextlib.contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """Silences `say` and the progress bars in a `with` block, unless `verbose`. Warnings show."""
    token = _verbose.set(verbose)
    try:
        yield
    finally:
        _verbose.reset(token)


def is_verbose() -> bool:
    """Tells whether the user wants to hear how the work is going."""
    return _verbose.get()


def say(text: str) -> None:
    """Prints a line, unless the user has asked for silence."""
    if is_verbose():
        print(text, flush=True)
