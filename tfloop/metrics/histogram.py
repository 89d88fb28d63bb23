"""AUCs in bounded memory, from per-class counts of positives and negatives by score.

The counts are one flat int64 vector: [class, label, bin], then a cell for NaN scores and one for
masked rows. So an update is a single scatter-add, whatever it holds.
"""

import tensorflow as tf

# Bins are even in z / (_SCALE + |z|): fine near zero, and no logit is ever clipped.
_SCALE = 8.0


def size(classes: int, bins: int) -> int:
    return classes * 2 * bins + 2


def cells(positive: tf.Tensor, logits: tf.Tensor, mask: tf.Tensor, bins: int) -> tf.Tensor:
    """The cell that each (example, class) pair counts in."""
    classes = logits.shape[1]
    finite = tf.clip_by_value(logits, -1e9, 1e9)
    place = (finite / (_SCALE + tf.abs(finite)) + 1.0) * (bins / 2)
    # Cell numbers stay floats until the end: GPUs do int32 arithmetic on the host.
    cell = tf.minimum(tf.floor(place), bins - 1.0) + tf.cast(positive, tf.float32) * bins
    cell = tf.cast(cell, tf.int64) + tf.range(classes, dtype=tf.int64) * (2 * bins)
    last = tf.constant(size(classes, bins) - 1, tf.int64)
    cell = tf.where(tf.math.is_nan(logits), last - 1, cell)
    return tf.reshape(tf.where(mask[:, None], cell, last), [-1])


def table(counts: tf.Tensor, classes: int) -> tf.Tensor:
    """float64 [class, label, bin]."""
    return tf.cast(tf.reshape(counts[:-2], [classes, 2, -1]), tf.float64)


def nan_count(counts: tf.Tensor) -> tf.Tensor:
    return counts[-2]


def areas(table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """AUC-ROC and average precision of each class; NaN without positives or negatives."""
    negatives, positives = table[:, 0], table[:, 1]
    all_negatives, all_positives = tf.reduce_sum(negatives, 1), tf.reduce_sum(positives, 1)
    # The order inside a bin is unknown, so its average positive is put in the middle.
    wrong = tf.cumsum(negatives, 1, reverse=True) - negatives / 2
    right = tf.cumsum(positives, 1, reverse=True) - (positives - 1) / 2
    roc = 1 - tf.reduce_sum(positives * wrong, 1) / (all_positives * all_negatives)
    precision = tf.reduce_sum(positives * right / (right + wrong), 1) / all_positives
    return roc, tf.where(tf.math.is_nan(roc), roc, precision)


def macro(values: tf.Tensor) -> tf.Tensor:
    """The mean of the values that are not NaN."""
    known = ~tf.math.is_nan(values)
    total = tf.reduce_sum(tf.where(known, values, tf.zeros_like(values)))
    return total / tf.reduce_sum(tf.cast(known, values.dtype))
