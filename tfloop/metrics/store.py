"""Keeps scores and labels on each replica's device, for exact AUCs."""

import math

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup

# Labels are packed as bits into *words*: whole numbers that are stored as float32, since a GPU
# scatters only floats without the host's help.
_LABELS_IN_A_WORD = 16
_FLOAT32_BYTES = 4


def row_bytes(classes: int) -> int:
    """Returns how many bytes the store takes for one example."""
    return _FLOAT32_BYTES * _row_width(classes)


def _row_width(classes: int) -> int:
    return classes + _word_count(classes)


def _word_count(classes: int) -> int:
    return math.ceil(classes / _LABELS_IN_A_WORD)


class ScoreStore:
    """A buffer on each replica, with one row for each example: its scores, then its packed labels.

    The caller keeps count of the rows in use. The buffer is no Keras variable, so that a saved
    model does not carry the empty room.

    Args:
        group: The replicas that get a buffer.
        capacity: How many rows each buffer holds.
        classes: How many scores and labels an example has.
    """

    def __init__(self, group: ReplicaGroup, capacity: int, classes: int) -> None:
        self._group = group
        self._capacity = capacity
        self._classes = classes
        width = _row_width(classes)
        self._buffer = group.local_variable(tf.zeros([0, width]), shape=[None, width])
        for copy in group.copies(self._buffer):
            # Left uninitialized, host memory is only taken as it fills. The spare last row receives
            # what is masked or does not fit.
            with tf.device(copy.device):
                copy.assign(tf.raw_ops.Empty(shape=[capacity + 1, width], dtype=tf.float32))

    def append(
        self, used: tf.Tensor, labels: tf.Tensor, scores: tf.Tensor, mask: tf.Tensor
    ) -> None:
        """Writes a batch to the calling replica's buffer. It runs in a graph.

        Args:
            used: How many rows are already in use.
            labels: True where an example has a class, in the shape (examples, classes).
            scores: The scores, in the same shape.
            mask: For each example, whether to keep it.
        """
        next_rows = used + tf.cumsum(tf.cast(mask, tf.int64), exclusive=True)
        spare_row = tf.constant(self._capacity, tf.int64)
        tf.raw_ops.ResourceScatterUpdate(
            resource=self._buffer.handle,
            indices=tf.where(mask, tf.minimum(next_rows, spare_row), spare_row),
            updates=tf.concat([scores, self._pack_labels(labels)], axis=1),
        )

    def read_packed(self, used: tf.Tensor) -> tf.Tensor:
        """Returns the calling replica's first `used` rows, for `unpack`. It runs in a graph."""
        row_numbers = tf.range(tf.minimum(used, self._capacity))
        return tf.raw_ops.ResourceGather(
            resource=self._buffer.handle, indices=row_numbers, dtype=tf.float32
        )

    def read_rows(self, replica: int, row_numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the labels and the scores in some rows of a local replica, on its device."""
        rows = self._group.copies(self._buffer)[replica].sparse_read(row_numbers)
        words = tf.cast(rows[:, self._classes :], tf.int64)
        bit_values = 2 ** np.arange(_LABELS_IN_A_WORD, dtype=np.int64)
        bits = tf.bitwise.bitwise_and(words[..., None], bit_values)
        padded_labels = tf.reshape(bits > 0, [-1, words.shape[1] * _LABELS_IN_A_WORD])
        return padded_labels[:, : self._classes], rows[:, : self._classes]

    def read_local(self, used: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels and scores of all this worker's replicas, given their rows in use."""
        parts = []
        for copy, row_count in zip(self._group.copies(self._buffer), used):
            parts.append(np.asarray(tf.gather(copy, tf.range(row_count))))
        if len(parts) == 1:  # Joining would copy it.
            return self.unpack(parts[0])
        return self.unpack(np.concatenate(parts))

    def unpack(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits rows of the buffer into their labels and their scores, with NumPy."""
        words = rows[:, self._classes :].astype("<u2", order="C")
        bits = np.unpackbits(words.view(np.uint8), axis=1, count=self._classes, bitorder="little")
        return bits.view(bool), rows[:, : self._classes]

    def _pack_labels(self, labels: tf.Tensor) -> tf.Tensor:
        """Packs each example's boolean labels into words, starting at the lowest bit."""
        padding = -self._classes % _LABELS_IN_A_WORD
        bits = tf.pad(tf.cast(labels, tf.float32), [[0, 0], [0, padding]])
        bits = tf.reshape(bits, [-1, _word_count(self._classes), _LABELS_IN_A_WORD])
        bit_values = 2.0 ** np.arange(_LABELS_IN_A_WORD)
        return tf.reduce_sum(bits * bit_values, axis=2)
