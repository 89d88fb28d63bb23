"""AUCs in bounded memory, from per-class counts of positives and negatives by score.

The counts are one flat float64 vector: [label, bin, class], then a cell for NaN scores and one for
masked labels. So an update is a single scatter-add, whatever it holds. Classes come last because
otherwise their busiest cells lie a power of two apart, and evict each other from a CPU's cache.
A GPU would scatter into integers by way of the host, and float64 counts exactly up to 2^53.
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
    # Just the logits above zero fall in the upper half, so the counts give decisions too.
    place = tf.math.ceil(finite / (_SCALE + tf.abs(finite)) * (bins / 2)) + (bins / 2 - 1)
    # Cell numbers stay floats to the end: GPUs do int32 arithmetic on the host, and CPUs convert
    # to int64 one number at a time.
    last = size(classes, bins) - 1
    exact = tf.float32 if last < 1 << 24 else tf.float64
    cell = tf.maximum(place, 0.0) + tf.cast(positive, tf.float32) * bins
    cell = tf.cast(cell, exact) * classes + tf.range(classes, dtype=exact)
    cell = tf.where(tf.math.is_nan(logits), tf.constant(last - 1, exact), cell)
    cell = tf.where(mask, cell, tf.constant(last, exact))
    return tf.cast(tf.reshape(cell, [-1]), tf.int32)


def table(counts: tf.Tensor, classes: int) -> tf.Tensor:
    """float64 [label, bin, class]."""
    return tf.reshape(counts[:-2], [2, -1, classes])


def nan_count(counts: tf.Tensor) -> tf.Tensor:
    return counts[-2]


def areas(table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """AUC-ROC and average precision of each class; NaN without positives or negatives."""
    negatives, positives = tf.unstack(table)
    all_negatives, all_positives = tf.reduce_sum(negatives, 0), tf.reduce_sum(positives, 0)
    # The order inside a bin is unknown, so its average positive is put in the middle.
    wrong = tf.cumsum(negatives, 0, reverse=True) - negatives / 2
    right = tf.cumsum(positives, 0, reverse=True) - (positives - 1) / 2
    roc = 1 - tf.reduce_sum(positives * wrong, 0) / (all_positives * all_negatives)
    precision = tf.reduce_sum(positives * right / (right + wrong), 0) / all_positives
    return roc, tf.where(tf.math.is_nan(roc), roc, precision)


def macro(values: tf.Tensor) -> tf.Tensor:
    """The mean of the values that are not NaN."""
    known = ~tf.math.is_nan(values)
    total = tf.reduce_sum(tf.where(known, values, tf.zeros_like(values)))
    return total / tf.reduce_sum(tf.cast(known, values.dtype))
