"""From the outputs for a clip's windows to the outputs for the clip, on the device."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError
from tfloop.tasks import Task


class WindowPooling:
    """Pools windows per clip. A clip stays on one replica, but may run over several batches."""

    def __init__(self, group: ReplicaGroup, task: Task, outputs: Any, mode: str) -> None:
        """`outputs` is a trace of the model's."""
        if not tf.is_tensor(outputs) or outputs.shape.rank > 2:
            raise InputError(
                "To pool a clip's windows, the model must give one row of numbers for each. Pool "
                "any other axis in the model, or choose a window that holds every clip."
            )
        width = outputs.shape[1] if outputs.shape.rank > 1 else 1
        self._group, self._task, self._mode = group, task, mode
        # The unfinished clip: its pooled scores, its summed loss and its windows so far.
        self._open = group.local_variable(tf.zeros([width + 2], tf.float64))

    def reset(self) -> None:
        for copy in self._group.copies(self._open):
            copy.assign(tf.zeros(copy.shape, tf.float64))

    def add(
        self, replica: int, outputs: tf.Tensor, losses: tf.Tensor, last: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Outputs and mean losses by row. In the `last` rows they are the whole clip's."""
        carried, flat = self._group.copies(self._open)[replica], outputs.shape.rank == 1
        outputs = outputs[:, None] if flat else outputs
        losses = tf.cast(losses, tf.float64)[:, None]
        scores = self._task.to_scores(tf.cast(outputs, tf.float64))
        rows = tf.concat([carried[None], tf.concat([scores, losses, tf.ones_like(losses)], 1)], 0)
        ends = tf.cast(last, tf.int64)
        clips = tf.cumsum(ends, exclusive=True)
        segments, count = tf.concat([np.zeros(1, np.int64), clips], 0), tf.shape(rows)[0]
        totals = tf.math.unsorted_segment_sum(rows, segments, count)
        if self._mode == "max":
            # A row of no windows stands for nothing, not for zeros.
            present = tf.where(rows[:, -1:] > 0, rows, np.float64("-inf"))
            maxima = tf.math.unsorted_segment_max(present, segments, count)
            # A maximum would drop a NaN, so take that from the sum.
            maxima = tf.where(tf.math.is_nan(totals), totals, maxima)
            totals = tf.concat([maxima[:, :-2], totals[:, -2:]], 1)
        carried.assign(tf.gather(totals, tf.reduce_sum(ends)))
        totals = tf.gather(totals, clips)
        pooled, loss, windows = totals[:, :-2], totals[:, -2], totals[:, -1:]
        pooled = self._task.finish_pooling(pooled if self._mode == "max" else pooled / windows)
        pooled = tf.cast(self._task.from_scores(pooled), outputs.dtype)
        # A clip of one window keeps its outputs to the bit.
        pooled = tf.where(windows > 1, pooled, outputs)
        return pooled[:, 0] if flat else pooled, tf.cast(loss / windows[:, 0], tf.float32)
