"""The base class of all transforms."""

import abc
import functools
from typing import ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch


class SharedDraws(NamedTuple):
    """A transform's part of the random stream from which a batch's crops are drawn too.

    Both numbers count the generator's 64-bit outputs for each example of the global batch.

    Attributes:
        start: How many outputs come before this part.
        length: How many this part takes.
    """

    start: int
    length: int


class Transform(abc.ABC):
    """An augmentation of training batches.

    It has two halves. `plan` makes all random choices, in NumPy on the host. `apply` carries them
    out, with TensorFlow ops on each replica's device. So a batch depends only on the seed and on
    its number, and not on how many workers there are or on where a run was resumed.

    A transform must not change once it is in use. Feeds share a traced graph only if their
    transforms are equal, so a frozen dataclass saves tracing.

    Attributes:
        changes_labels: Whether `apply` changes `batch.y`. The labels are then float32 rows and
            never class indices, with NaN where a label is unknown.
        extra_rows: How many of the following examples `apply` needs beside each one. It gets that
            many rows beyond the replica's share, and must return `x` and `y` without them. The
            first example of the global batch follows its last.
        needs_floats: Whether `apply` needs `batch.x` as float32. Otherwise `x` may still be as it
            is stored, to be multiplied by `batch.scale` later.
        shared_draws: The part of the crops' random stream that a built-in transform draws from, as
            stored runs require. Leave it None, and the transform has a stream of its own.
    """

    changes_labels: ClassVar[bool] = False
    extra_rows: ClassVar[int] = 0
    needs_floats: ClassVar[bool] = True
    shared_draws: ClassVar[SharedDraws | None] = None

    @functools.cached_property
    def name(self) -> str:
        """The name that seeds this transform's random stream. By default it is the class's name."""
        return type(self).__name__

    @abc.abstractmethod
    def plan(self, random: np.random.Generator, size: int) -> np.ndarray:
        """Returns the random choices for a global batch: a number or an array for each example.

        Several threads may call this at once. The result is sent to the devices as float32.

        Args:
            random: A generator that follows from the seed, the pass, the batch and `name`.
            size: The number of examples, which must be the length of the result.
        """

    @abc.abstractmethod
    def apply(self, batch: Batch, plan: tf.Tensor) -> Batch:
        """Returns a replica's batch with the plan carried out.

        It runs in a graph on the replica's device, without AutoGraph, and must copy nothing back to
        the host.

        Args:
            batch: The replica's rows.
            plan: The rows of what `plan` returned that belong to those of `batch`.
        """

    def spec_after(self, spec: Batch) -> Batch:
        """Returns the tensor specs of what `apply` returns, given those of what it gets."""
        return spec


def by_row(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Reshapes a vector to (rows, 1, ..., 1) with the rank of `like`, to broadcast against it."""
    other_axes = [1] * (like.shape.rank - 1)
    return tf.reshape(values, [-1, *other_axes])
