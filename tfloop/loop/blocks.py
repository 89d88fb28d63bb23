"""Graph-side parts that training and validation share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfloop.data.batch import Batch, map_present, offering
from tfloop.loop.tasks import Task


def traced(function: Callable[..., Any], *arguments: Any, xla: bool = False) -> Any:
    """`function` as a `tf.function`, with its first arguments bound.

    As a partial it has its own count of traces, so that TensorFlow does not take one trace for
    each of several replicas or trainers for retracing, and warn.
    """
    bound = functools.partial(function, *arguments)
    bound.__name__ = function.__name__  # type: ignore[attr-defined]
    return tf.function(bound, jit_compile=xla or None, autograph=False)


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
