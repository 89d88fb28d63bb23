"""From the outputs for a clip's windows to the outputs for the clip, on the device."""

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clips import pooling
from tfloop.errors import InputError
from tfloop.tasks import Task
from tfloop.util.nested import Nested

# A tally is a float64 row that sums up some windows of one clip. It holds their pooled scores, and
# then these two columns: their summed loss, and how many they are.
_LOSS_COLUMN = -2
_WINDOW_COUNT_COLUMN = -1
_EXTRA_COLUMNS = 2


class WindowPooling:
    """Pools the scores of each clip's windows, and averages their losses.

    A clip's windows are consecutive rows on one replica, but may run over several batches. So each
    replica carries its unfinished clip's running totals, its *tally*, from one batch to the next.

    Args:
        group: The replicas.
        task: Turns outputs into the scores that are pooled, and back.
        outputs: The model's outputs as traced in a dry run, for their shape.
        mode: How scores are pooled, as `--pooling` names it.
    """

    def __init__(self, group: ReplicaGroup, task: Task, outputs: Nested, mode: str) -> None:
        if not tf.is_tensor(outputs) or outputs.shape.rank > 2:
            raise InputError(
                "To pool a clip's windows, the model must give one row of numbers for each. Pool "
                "any other axis in the model, or choose a window that holds every clip."
            )
        self._group = group
        self._task = task
        self._takes_maximum = pooling.BY_NAME[mode].takes_maximum
        width = outputs.shape[1] if outputs.shape.rank > 1 else 1
        self._unfinished = group.local_variable(tf.zeros([width + _EXTRA_COLUMNS], tf.float64))

    def reset(self) -> None:
        """Forgets the unfinished clip of every replica."""
        for copy in self._group.copies(self._unfinished):
            copy.assign(tf.zeros(copy.shape, tf.float64))

    def add(
        self, replica: int, outputs: tf.Tensor, losses: tf.Tensor, ends_clip: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """In a graph: adds a replica's batch of windows to their clips.

        Args:
            replica: The local replica's number.
            outputs: The model's outputs for each window.
            losses: Each window's loss.
            ends_clip: True for each window that ends its clip.

        Returns:
            The pooled outputs and the mean loss for each row. Where `ends_clip` is true, they are
            those of the whole clip.
        """
        is_vector = outputs.shape.rank == 1
        if is_vector:
            outputs = outputs[:, None]
        loss_column = tf.cast(losses, tf.float64)[:, None]
        scores = self._task.to_scores(tf.cast(outputs, tf.float64))
        window_tallies = tf.concat([scores, loss_column, tf.ones_like(loss_column)], axis=1)
        tallies = self._clip_tallies(replica, window_tallies, ends_clip)

        clip_scores = tallies[:, :_LOSS_COLUMN]
        loss_sums = tallies[:, _LOSS_COLUMN]
        windows = tallies[:, _WINDOW_COUNT_COLUMN:]
        if not self._takes_maximum:
            clip_scores = clip_scores / windows
        clip_scores = self._task.finish_pooling(clip_scores)
        pooled = tf.cast(self._task.from_scores(clip_scores), outputs.dtype)
        # A clip of one window keeps its outputs to the bit.
        pooled = tf.where(windows > 1, pooled, outputs)
        if is_vector:
            pooled = pooled[:, 0]
        return pooled, tf.cast(loss_sums / windows[:, 0], tf.float32)

    def _clip_tallies(
        self, replica: int, window_tallies: tf.Tensor, ends_clip: tf.Tensor
    ) -> tf.Tensor:
        """Returns for each window the tally of its clip, up to the end of this batch.

        A tally is the row [sums or maxima of the scores..., summed loss, number of windows]. If
        the last clip does not end in this batch, its tally is kept for the next.
        """
        unfinished = self._group.copies(self._unfinished)[replica]
        # The clips of this batch are numbered from 0. The carried tally is one more row of clip 0.
        rows = tf.concat([unfinished[None], window_tallies], axis=0)
        ends = tf.cast(ends_clip, tf.int64)
        clip_of_window = tf.cumsum(ends, exclusive=True)
        clip_of_row = tf.concat([np.zeros(1, np.int64), clip_of_window], axis=0)
        most_clips = tf.shape(rows)[0]
        tallies = tf.math.unsorted_segment_sum(rows, clip_of_row, most_clips)
        if self._takes_maximum:
            # If no clip was carried over, row 0 is all zeros, which must not win the maximum.
            present = tf.where(rows[:, _WINDOW_COUNT_COLUMN:] > 0, rows, np.float64("-inf"))
            maxima = tf.math.unsorted_segment_max(present, clip_of_row, most_clips)
            # A maximum would drop a NaN, so take that from the sum.
            maxima = tf.where(tf.math.is_nan(tallies), tallies, maxima)
            tallies = tf.concat([maxima[:, :_LOSS_COLUMN], tallies[:, _LOSS_COLUMN:]], axis=1)
        finished_clips = tf.reduce_sum(ends)
        unfinished.assign(tf.gather(tallies, finished_clips))
        return tf.gather(tallies, clip_of_window)
