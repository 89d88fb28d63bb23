"""What the loop receives from any source of data."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

# Uniform random numbers per example, for augmentation that runs inside the model.
DRAWS = 16


class Batch(NamedTuple):
    """Rows of examples, or of windows when `last` is given."""

    x: Any
    y: Any = None
    weight: Any = None
    draws: Any = None  # [rows, DRAWS], a function of (seed, epoch, position).
    clip: Any = None  # The number of the clip that each window is from.
    last: Any = None  # Whether the window is its clip's last. Padding never is.


def share(rows: Any, parts: int, first: int, count: int = 1) -> tuple[Any, Any]:
    """The range of rows of `count` parts from `first` on, as `np.array_split` would cut them.

    `rows` is an int or a tensor.
    """

    def edge(part: int) -> Any:
        spare = rows % parts
        return part * (rows // parts) + (part + spare - abs(part - spare)) // 2

    return edge(first), edge(first + count)


class _Current(threading.local):
    draws: Any = None


_current = _Current()


@contextlib.contextmanager
def offering(draws: Any) -> Iterator[None]:
    """Lets layers see a batch's draws while the forward pass is traced."""
    _current.draws = draws
    try:
        yield
    finally:
        _current.draws = None


def offered_draws() -> Any:
    return _current.draws
