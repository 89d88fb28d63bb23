"""What blocks of training and of validation share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present, offering
from tfloop.data.feeds import Feed
from tfloop.errors import InputError
from tfloop.tasks import Task


def traced(function: Callable[..., Any], *arguments: Any, xla: bool = False) -> Any:
    """`function` as a `tf.function`, with its first arguments bound.

    As a partial it has its own count of traces, so that TensorFlow does not take one trace for
    each of several replicas or trainers for retracing, and warn.
    """
    bound = functools.partial(function, *arguments)
    bound.__name__ = function.__name__  # type: ignore[attr-defined]
    return tf.function(bound, jit_compile=xla or None, autograph=False)


def call(group: ReplicaGroup, feed: Feed, function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a compiled function that reads from `feed`, and reads its result back."""
    with group.waiting():
        try:
            return map_present(lambda tensor: tensor.numpy(), function(*arguments))
        except tf.errors.OpError as error:
            feed.raise_own_error()
            bad_data = isinstance(error, tf.errors.InvalidArgumentError | tf.errors.DataLossError)
            if not bad_data or "IteratorGetNext" not in error.message:
                raise
            cause = error.message.split("[[")[0].strip().splitlines()[-1].strip()
            raise InputError(f"The input pipeline failed: {cause}") from error


def agree(group: ReplicaGroup, numbers: Sequence[float], checksum: float) -> np.ndarray:
    """All workers' numbers after a block, having checked that they read the same batches."""
    rows = group.exchange([*numbers, checksum])
    if len(set(rows[:, -1])) > 1:
        raise InputError(
            "The workers read different batches from the data set, so some examples would "
            "count twice and others never. Give every shuffle a seed, and do not shard it."
        )
    return rows[:, :-1]


def forward(task: Task, model: Any, batch: Batch, training: bool) -> Any:
    """The outputs for a batch, in float32 whatever the model computes in."""
    with offering(batch):
        outputs = task.forward(model, batch.x, training)
    half = (tf.float16, tf.bfloat16)
    return map_present(lambda t: tf.cast(t, tf.float32) if t.dtype in half else t, outputs)


class Snapshot:
    """The values of some variables at one moment of a step."""

    def __init__(self, variables: Sequence[tf.Variable], values: Any = None) -> None:
        self._variables = variables
        self.values = [v.read_value() for v in variables] if values is None else values

    def restore_unless(self, keep: tf.Tensor) -> None:
        for variable, value in zip(self._variables, self.values):
            variable.assign(tf.where(keep, variable, value))
