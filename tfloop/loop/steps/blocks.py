"""What blocks of training and of validation share."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, as_current_batch, map_present
from tfloop.data.feeds.feed import Feed
from tfloop.errors import InputError
from tfloop.tasks import Task


class BlockReport(NamedTuple):
    """What the host reads back after a block.

    Attributes:
        batches: How many batches the block took. With `PerWorker`, the most of any worker.
        own_batches: How many of them this worker had.
        seconds: How long the block ran.
        input_seconds: How long it waited for batches, or NaN if the graph may not read the clock.
        checksum: A sum over the labels, which is equal on workers that read the same batches.
        rest: The further numbers that this kind of block returns.
    """

    batches: int
    own_batches: int
    seconds: float
    input_seconds: float
    checksum: float
    rest: list[float]


def run(
    group: ReplicaGroup, feed: Feed, block: Callable[..., tf.Tensor], iterator: Any, limit: int
) -> BlockReport:
    """Runs a compiled block on up to `limit` batches of `feed`."""
    start = time.perf_counter()
    numbers = call(group, feed, block, iterator, np.int32(limit)).tolist()
    seconds = time.perf_counter() - start
    own_batches, input_seconds, checksum, *rest = numbers
    batches = feed.batches_of_all_workers(int(own_batches))
    return BlockReport(batches, int(own_batches), seconds, input_seconds, checksum, rest)


def call(group: ReplicaGroup, feed: Feed, function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a compiled function that reads from `feed`, and reads its result back."""
    with group.watching_workers():
        try:
            return map_present(lambda tensor: tensor.numpy(), function(*arguments))
        except tf.errors.OpError as error:
            feed.raise_own_error()
            bad_data = isinstance(error, tf.errors.InvalidArgumentError | tf.errors.DataLossError)
            if not bad_data or "IteratorGetNext" not in error.message:
                raise
            cause = error.message.split("[[")[0].strip().splitlines()[-1].strip()
            raise InputError(f"The input pipeline failed: {cause}") from error


def agree(group: ReplicaGroup, numbers: Sequence[float], checksum: float) -> list[float]:
    """Returns the largest of each number over all workers, if they read the same batches."""
    *largest, highest, negated_lowest = group.exchange.largest([*numbers, checksum, -checksum])
    if highest != -negated_lowest:
        raise InputError(
            "The workers read different batches from the data set, so some examples would "
            "count twice and others never. Give every shuffle a seed, and do not shard it; or "
            "give each worker its own part with tfloop.data.PerWorker."
        )
    return largest


def forward(task: Task, model: Any, batch: Batch, training: bool) -> Any:
    """The outputs for a batch, in float32 whatever the model computes in."""
    with as_current_batch(batch):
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
