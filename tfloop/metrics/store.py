"""Scores and labels kept on each replica's device, for exact AUCs."""

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup

# Labels in one float32. A GPU scatters only floats without the host's help.
_BITS = 16


def row_bytes(classes: int) -> int:
    return 4 * (classes + -(-classes // _BITS))


class ScoreStore:
    """Room for `capacity` rows on each replica. The caller keeps count of the rows in use.

    A row is an example's scores, then its labels as bits. This is no Keras variable, so that a
    saved model does not carry the empty room.
    """

    def __init__(self, group: ReplicaGroup, capacity: int, classes: int) -> None:
        self._group, self._capacity, self._classes = group, capacity, classes
        width = row_bytes(classes) // 4
        self._buffer = group.local_variable(tf.zeros([0, width]), shape=[None, width])
        for copy in group.copies(self._buffer):
            # Left uninitialized, host memory is only taken as it fills. The extra row receives
            # what is masked or does not fit.
            with tf.device(copy.device):
                copy.assign(tf.raw_ops.Empty(shape=[capacity + 1, width], dtype=tf.float32))

    def append(
        self, used: tf.Tensor, labels: tf.Tensor, scores: tf.Tensor, mask: tf.Tensor
    ) -> None:
        """Writes the unmasked rows after the `used` ones. Runs on a replica."""
        rows = used + tf.cumsum(tf.cast(mask, tf.int64), exclusive=True)
        spare = tf.constant(self._capacity, tf.int64)
        bits = tf.pad(tf.cast(labels, tf.float32), [[0, 0], [0, -self._classes % _BITS]])
        bits = tf.reshape(bits, [-1, -(-self._classes // _BITS), _BITS])
        tf.raw_ops.ResourceScatterUpdate(
            resource=self._buffer.handle,
            indices=tf.where(mask, tf.minimum(rows, spare), spare),
            updates=tf.concat([scores, tf.reduce_sum(bits * 2.0 ** np.arange(_BITS), 2)], 1),
        )

    def read_own(self, used: tf.Tensor) -> tf.Tensor:
        """The calling replica's rows."""
        rows = tf.range(tf.minimum(used, self._capacity))
        return tf.raw_ops.ResourceGather(
            resource=self._buffer.handle, indices=rows, dtype=tf.float32
        )

    def read_rows(self, replica: int, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the labels and the scores in some rows of a local replica, on its device."""
        stored = self._group.copies(self._buffer)[replica].sparse_read(rows)
        words = tf.cast(stored[:, self._classes :], tf.int64)
        bits = tf.bitwise.bitwise_and(words[..., None], 2 ** np.arange(_BITS, dtype=np.int64))
        labels = tf.reshape(bits > 0, [-1, words.shape[1] * _BITS])
        return labels[:, : self._classes], stored[:, : self._classes]

    def read_local(self, used: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels and scores of this worker's replicas, given their row counts."""
        copies = self._group.copies(self._buffer)
        parts = [np.asarray(tf.gather(copy, tf.range(rows))) for copy, rows in zip(copies, used)]
        return self.unpacked(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def unpacked(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the scores in some rows."""
        words = rows[:, self._classes :].astype("<u2", order="C").view(np.uint8)
        labels = np.unpackbits(words, axis=1, count=self._classes, bitorder="little")
        return labels.view(bool), rows[:, : self._classes]
