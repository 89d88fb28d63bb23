"""Brings labels, scores and masks into the shapes that the metrics count them in.

All of these functions can run in a graph.
"""

import tensorflow as tf
from tensorflow.types.experimental import TensorLike

from tfloop.label_kinds import LIKELY


def score_rows(scores: TensorLike, classes: int) -> tf.Tensor:
    """Returns the scores as float32, in the shape (examples, classes)."""
    scores = tf.cast(scores, tf.float32)
    if classes > 1 and scores.shape[-1] not in (None, classes):
        raise ValueError(f"Expected scores for {classes} classes, got shape {scores.shape}.")
    return tf.reshape(scores, [-1, classes])


def is_index(labels: tf.Tensor, classes: int) -> bool:
    """Tells whether labels are class indices, of shape (N,) or (N, 1), and not rows of values."""
    return classes > 1 and (labels.shape.rank == 1 or labels.shape[-1] == 1)


def label_rows(labels: TensorLike, classes: int) -> tf.Tensor:
    """Returns the labels as float32, in the shape (examples, classes). Indices become one-hot."""
    labels = tf.convert_to_tensor(labels)
    if is_index(labels, classes):
        indices = tf.cast(tf.reshape(labels, [-1]), tf.int64)
        return tf.one_hot(indices, classes)
    return tf.reshape(tf.cast(labels, tf.float32), [-1, classes])


def positives(labels: TensorLike, classes: int, exclusive: bool) -> tf.Tensor:
    """Returns a mask of shape (examples, classes) that is true where an example has a class.

    A soft label is positive from 0.5 up. If the classes are `exclusive`, it is instead the highest
    label of each row that is positive.
    """
    labels = tf.convert_to_tensor(labels)
    rows = label_rows(labels, classes)
    if exclusive and not is_index(labels, classes):
        return argmax_mask(rows)
    return rows >= LIKELY


def argmax_mask(rows: tf.Tensor) -> tf.Tensor:
    """Returns a mask of the same shape that is true at the first maximum of each row."""
    best_columns = tf.argmax(rows, axis=1)[:, None]
    return best_columns == tf.range(rows.shape[1], dtype=tf.int64)


def label_mask(sample_weight: TensorLike | None, rows: tf.Tensor) -> tf.Tensor:
    """Turns a metric's `sample_weight` into a mask that is false where the weight is zero.

    Args:
        sample_weight: A weight for each label, for each example or for the whole batch, or None.
        rows: The scores or labels to be masked, in the shape (examples, classes).

    Returns:
        A mask in the shape of `rows` if each label has a weight, and else of shape (examples, 1).
    """
    if sample_weight is None:
        return tf.ones(tf.shape(rows)[:1], tf.bool)[:, None]
    mask = tf.cast(sample_weight, tf.bool)
    if mask.shape.rank == 2 and mask.shape[1] == rows.shape[1]:
        return mask
    example_mask = tf.broadcast_to(tf.reshape(mask, [-1]), tf.shape(rows)[:1])
    return example_mask[:, None]
