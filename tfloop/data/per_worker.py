"""`PerWorker`: a user's own pipeline, of which each worker runs only its part."""

from collections.abc import Callable

import tensorflow as tf

from tfloop.errors import InputError


class PerWorker:
    """Data for `fit` and `evaluate`, of which each worker reads only its own shard.

    A step takes one batch from each worker that still has one, and its update is the mean over all
    of their examples. A worker's replicas divide its batch. Workers may have different numbers of
    batches, or none, and a pass ends when the last has ended.

    Args:
        function: Called as `function(epoch, context)`, it returns a `tf.data.Dataset` of this
            worker's batches. `context` is a `tf.distribute.InputContext`. The epoch counts from 1,
            and is always 1 for validation and evaluation.
    """

    function: Callable[[int, tf.distribute.InputContext], tf.data.Dataset]

    def __init__(
        self, function: Callable[[int, tf.distribute.InputContext], tf.data.Dataset]
    ) -> None:
        if not callable(function):
            raise InputError(
                "PerWorker takes a function (epoch, context) that returns this worker's Dataset, "
                f"not {type(function).__name__}."
            )
        self.function = function
