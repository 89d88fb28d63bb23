"""What the loop receives from any source of data."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

# Uniform random numbers per example, for augmentation that runs inside the model.
DRAWS = 16


class Batch(NamedTuple):
    """Rows of examples, or of windows when `last` is given."""

    x: Any
    y: Any = None
    weight: Any = None
    draws: Any = None  # [rows, DRAWS], a function of (seed, epoch, position).
    scale: Any = None  # If given, `x` is as stored, and each row still needs this factor.
    mix: Any = None  # Each row's share of the next. `x` and `scale` then have one row more.
    clip: Any = None  # The number of the clip that each window is from.
    last: Any = None  # Whether the window is its clip's last. Padding never is.
    total: Any = None  # The rows of the global batch, where these are one worker's share.
    first: Any = None  # On a replica: the place of its first row in the global batch.
    real: Any = None  # On one of several replicas: false if its one row is only a stand-in.


def map_present(function: Any, structure: Any) -> Any:
    """`tf.nest.map_structure`, leaving None as it is."""
    return tf.nest.map_structure(lambda leaf: leaf if leaf is None else function(leaf), structure)


def rows_of(batch: Batch) -> Any:
    """How many rows a batch of tensors has: an int, if that is known while tracing."""
    first = tf.nest.flatten(batch.x if batch.mix is None else batch.mix)[0]
    return tf.shape(first)[0] if first.shape[0] is None else first.shape[0]


class _Current(threading.local):
    batch: Batch | None = None


_current = _Current()


@contextlib.contextmanager
def as_current_batch(batch: Batch) -> Iterator[None]:
    """Lets layers see which examples they work on, while the forward pass is traced."""
    _current.batch = batch
    try:
        yield
    finally:
        _current.batch = None


def current_batch() -> Batch | None:
    return _current.batch
