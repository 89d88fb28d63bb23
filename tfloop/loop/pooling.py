"""From the outputs for a clip's windows to the outputs for the clip, on the device."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.errors import InputError
from tfloop.loop.tasks import Task


def probabilities(task: Any, outputs: tf.Tensor) -> tf.Tensor:
    """Outputs as probabilities. Those of a task that has no classes stay as they are."""
    if not task._kind or not task.from_logits:
        return outputs
    return tf.nn.softmax(outputs) if task._kind == "multiclass" else tf.sigmoid(outputs)


def normalized(task: Any, pooled: tf.Tensor) -> tf.Tensor:
    """Pooled probabilities; the maxima of exclusive classes need not add up to one."""
    return (
        pooled / tf.reduce_sum(pooled, -1, keepdims=True) if task._kind == "multiclass" else pooled
    )


def _as_outputs(task: Any, pooled: tf.Tensor) -> tf.Tensor:
    if not task._kind or not task.from_logits:
        return pooled
    pooled = tf.clip_by_value(pooled, 1e-300, 1 - 2.0**-53)
    log_p = tf.math.log(pooled)
    return log_p if task._kind == "multiclass" else log_p - tf.math.log1p(-pooled)


class Pool:
    """Pools windows per clip. A clip stays on one replica, but may run over several batches."""

    def __init__(self, team: Team, task: Task, outputs: Any, mode: str) -> None:
        """`outputs` is a trace of the model's."""
        if not tf.is_tensor(outputs) or outputs.shape.rank > 2:
            raise InputError(
                "To pool a clip's windows, the model must give one row of numbers for each. Pool "
                "any other axis in the model, or choose a window that holds every clip."
            )
        width = outputs.shape[1] if outputs.shape.rank > 1 else 1
        if task._kind and width != task.num_classes:  # type: ignore[attr-defined]
            raise InputError(
                f"The model gives {width} values a window, which cannot be pooled as the scores of "
                f"{task.num_classes} classes. With tfloop.Task() they are pooled as they are."  # type: ignore[attr-defined]
            )
        self._team, self._task, self._mode = team, task, mode
        # The unfinished clip: its pooled probabilities, its summed loss and its windows so far.
        self._open = team.local_variable(tf.zeros([width + 2], tf.float64))

    def reset(self) -> None:
        for copy in self._team.copies(self._open):
            copy.assign(tf.zeros(copy.shape, tf.float64))

    def add(
        self, replica: int, outputs: tf.Tensor, losses: tf.Tensor, last: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Outputs and mean losses by row. In the `last` rows they are the whole clip's."""
        carried, flat = self._team.copies(self._open)[replica], outputs.shape.rank == 1
        outputs = outputs[:, None] if flat else outputs
        losses = tf.cast(losses, tf.float64)[:, None]
        scores = probabilities(self._task, tf.cast(outputs, tf.float64))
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
        pooled = normalized(self._task, pooled if self._mode == "max" else pooled / windows)
        pooled = tf.cast(_as_outputs(self._task, pooled), outputs.dtype)
        # A clip of one window keeps its outputs to the bit.
        pooled = tf.where(windows > 1, pooled, outputs)
        return pooled[:, 0] if flat else pooled, tf.cast(loss / windows[:, 0], tf.float32)
