"""Approximates AUCs in bounded memory, from counts of each class's labels by score.

The counts are one flat float64 vector. It holds a table with the axes (label, bin, class), where
label 0 is negative and label 1 positive. Then comes a cell for NaN scores, and one for masked
labels. So an update is a single scatter-add, whatever the batch holds.

Classes come last because otherwise their busiest cells lie a power of two apart, and evict each
other from a CPU's cache. The counts are floats because a GPU would scatter into integers by way of
the host, and float64 counts exactly up to 2^53.

The functions that take tensors can run in a graph, also under XLA.
"""

from typing import NamedTuple

import tensorflow as tf

# Bins are evenly spaced in z / (_SCALE + |z|). So they are fine near zero, and cover any logit z.
_SCALE = 8.0
_LARGEST_LOGIT = 1e9  # Stands in for infinity, for which that quotient would be NaN.
_FLOAT32_EXACT_BELOW = 1 << 24

# The two cells after the table, counted from the end.
_NAN_CELL = -2
_MASKED_CELL = -1
_EXTRA_CELLS = 2

_MOST_BINS = 8192
_FEWEST_BINS = 256
_FEWEST_FINE_BINS = 2048
# Limits on bins times classes.
_SMALL_TABLE = 1 << 13
_LARGEST_TABLE = 1 << 23


class Areas(NamedTuple):
    """The areas under the ROC curve and the precision-recall curve, for each class."""

    auc_roc: tf.Tensor
    average_precision: tf.Tensor


def choose_bins(classes: int, *, read_often: bool) -> int:
    """Returns how many bins each class gets, which is a power of two.

    A histogram that is read often must be small. Few classes can afford more bins each.
    """
    bins_of_small_table = 1 << (_SMALL_TABLE // classes).bit_length()
    wanted = max(bins_of_small_table, _FEWEST_BINS if read_often else _FEWEST_FINE_BINS)
    affordable = 1 << ((_LARGEST_TABLE // classes).bit_length() - 1)
    return max(min(wanted, affordable, _MOST_BINS), _FEWEST_BINS)


def size(classes: int, bins: int) -> int:
    """Returns a flat histogram's length: a cell for each (label, bin, class), and two more.

    Those two count the NaN scores and the masked labels.
    """
    return 2 * bins * classes + _EXTRA_CELLS


def cell_indices(positive: tf.Tensor, logits: tf.Tensor, mask: tf.Tensor, bins: int) -> tf.Tensor:
    """Returns, for each (example, class) pair, the index in the flat histogram to increment.

    Args:
        positive: True where an example has a class, in the shape (examples, classes).
        logits: The scores as log-odds, in the same shape.
        mask: False for the labels that are left out. It may have a single column.
        bins: How many bins each class has.
    """
    classes = logits.shape[1]
    cell_count = size(classes, bins)
    nan_cell = cell_count + _NAN_CELL
    masked_cell = cell_count + _MASKED_CELL
    # Indices stay floats to the end: GPUs do int32 arithmetic on the host, and CPUs convert to
    # int64 one number at a time.
    index_dtype = tf.float32 if masked_cell < _FLOAT32_EXACT_BELOW else tf.float64
    table_rows = _bin_numbers(logits, bins) + tf.cast(positive, tf.float32) * bins
    cells = tf.cast(table_rows, index_dtype) * classes + tf.range(classes, dtype=index_dtype)
    cells = tf.where(tf.math.is_nan(logits), tf.constant(nan_cell, index_dtype), cells)
    cells = tf.where(mask, cells, tf.constant(masked_cell, index_dtype))
    return tf.cast(tf.reshape(cells, [-1]), tf.int32)


def _bin_numbers(logits: tf.Tensor, bins: int) -> tf.Tensor:
    """Returns each logit's bin, from 0 to `bins - 1`, as a float.

    The logits above zero, and no others, fall in the upper half of the bins. So the histogram also
    tells how often a class is predicted at a probability threshold of 0.5.
    """
    finite = tf.clip_by_value(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT)
    squashed = finite / (_SCALE + tf.abs(finite))  # From -1 to 1.
    half = bins / 2
    return tf.maximum(tf.math.ceil(squashed * half) + (half - 1), 0.0)


def table(counts: tf.Tensor, classes: int) -> tf.Tensor:
    """Reshapes a flat histogram to the axes (label, bin, class), where label 1 is positive.

    The last two cells, which count NaN scores and masked labels, are dropped.
    """
    return tf.reshape(counts[:-_EXTRA_CELLS], [2, -1, classes])


def nan_count(counts: tf.Tensor) -> tf.Tensor:
    """Returns how many scores were NaN, not counting those of masked labels."""
    return counts[_NAN_CELL]


def areas(table: tf.Tensor) -> Areas:
    """Returns each class's approximate AUC-ROC and average precision.

    `table` holds counts with the axes (label, bin, class), where label 1 is positive. Both areas
    are NaN for a class without positives or without negatives.
    """
    negatives, positives = tf.unstack(table)
    all_negatives = tf.reduce_sum(negatives, axis=0)
    all_positives = tf.reduce_sum(positives, axis=0)
    # For a threshold at each bin's average positive. The order inside a bin is unknown, so that
    # positive is put in the middle.
    false_positives = tf.cumsum(negatives, axis=0, reverse=True) - negatives / 2
    true_positives = tf.cumsum(positives, axis=0, reverse=True) - (positives - 1) / 2
    misordered_pairs = tf.reduce_sum(positives * false_positives, axis=0)
    auc_roc = 1 - misordered_pairs / (all_positives * all_negatives)
    precision_sums = positives * true_positives / (true_positives + false_positives)
    average_precision = tf.reduce_sum(precision_sums, axis=0) / all_positives
    # Where AUC-ROC is undefined, so is average precision.
    average_precision = tf.where(tf.math.is_nan(auc_roc), auc_roc, average_precision)
    return Areas(auc_roc, average_precision)


def macro(values: tf.Tensor) -> tf.Tensor:
    """Returns the mean of the values that are not NaN, or NaN if there is none."""
    defined = ~tf.math.is_nan(values)
    total = tf.reduce_sum(tf.where(defined, values, tf.zeros_like(values)))
    return total / tf.reduce_sum(tf.cast(defined, values.dtype))
