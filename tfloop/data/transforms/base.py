"""The base class of all transforms."""

import abc
import contextlib
import functools
import inspect
import json
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.records.schema import Schema
from tfloop.util.content_hashes import content_hash


class WindowFormat(NamedTuple):
    """What the windows are that a transform will get.

    Attributes:
        shape: The shape of one window: (samples,) or (frames, bins).
        sample_rate: The rate of waveforms in Hz, or None for features or if it is unknown.
        schema: How the records store the audio.
    """

    shape: tuple[int, ...]
    sample_rate: int | None
    schema: Schema


class Transform(abc.ABC):
    """The base class of an augmentation of training batches.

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
    """

    changes_labels: ClassVar[bool] = False
    extra_rows: ClassVar[int] = 0

    @functools.cached_property
    def name(self) -> str:
        """The name that seeds this transform's random stream. By default it is the class's name."""
        return type(self).__name__

    def for_windows(self, windows: WindowFormat) -> "Transform":
        """Returns the transform as it is to be used on some data. By default that is this one.

        Override it to return a copy that knows the sample rate, or to refuse unsuitable data. It
        may be called several times, also on its own result.

        Args:
            windows: Has the `shape` of one window, and the `sample_rate` of waveforms or None.
        """
        return self

    def stored_config(self) -> dict[str, Any]:
        """Returns the transform's settings as JSON, which a resumed run must find unchanged.

        By default they are the attributes that are named like the constructor's arguments, as far
        as they hold numbers, text, lists or dicts of those, or arrays.
        """
        config = {}
        for name in inspect.signature(type(self)).parameters:
            value = getattr(self, name, None)
            with contextlib.suppress(TypeError, ValueError):
                config[name] = json.loads(json.dumps(value, default=_array_as_json))
        return config

    @abc.abstractmethod
    def plan(self, random: np.random.Generator, size: int) -> np.ndarray:
        """Returns the random choices for a global batch: a number or an array for each example.

        Several threads may call this at once. The result is sent to the devices as float32.

        Args:
            random: A generator that follows from the seed, the pass, the batch and `name`.
            size: The number of examples, which must be the length of the result.
        """

    def load(self, plan: np.ndarray) -> np.ndarray:
        """Returns what `apply` gets for some rows of a plan. By default that is those rows.

        Override it to read what the plan has chosen, such as a stretch of a recording. It runs on
        the host, for this worker's rows only, and several threads may call it at once.

        Args:
            plan: Some rows of what `plan` returned. The result needs a row for each.
        """
        return plan

    @abc.abstractmethod
    def apply(self, batch: Batch, plan: tf.Tensor) -> Batch:
        """Returns a replica's batch with the plan carried out.

        It runs in a graph on the replica's device, without AutoGraph, and must copy nothing back to
        the host.

        Args:
            batch: The replica's rows. It is a named tuple with the windows in `x` and the labels
                in `y`, so `batch._replace(x=...)` makes the result.
            plan: The rows of what `plan` returned that belong to those of `batch`.
        """


def _array_as_json(value: object) -> object:
    """Returns a NumPy number as Python's, and an array's checksum. Others raise TypeError."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return content_hash([value])
    raise TypeError


def by_row(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Reshapes a vector to (rows, 1, ..., 1) with the rank of `like`, to broadcast against it."""
    other_axes = [1] * (like.shape.rank - 1)
    return tf.reshape(values, [-1, *other_axes])
