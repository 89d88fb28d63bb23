"""Labels, scores and masks in the shapes that the metrics count them in."""

from typing import Any

import tensorflow as tf


def score_rows(scores: Any, classes: int) -> tf.Tensor:
    """float32 [examples, classes]."""
    scores = tf.cast(scores, tf.float32)
    if classes > 1 and scores.shape[-1] not in (None, classes):
        raise ValueError(f"Expected scores for {classes} classes, got shape {scores.shape}.")
    return tf.reshape(scores, [-1, classes])


def is_index(labels: tf.Tensor, classes: int) -> bool:
    """Whether labels are class indices, of shape (N,) or (N, 1), and not a row per example."""
    return classes > 1 and (labels.shape.rank == 1 or labels.shape[-1] == 1)


def label_rows(labels: Any, classes: int) -> tf.Tensor:
    """float32 [examples, classes], from such rows or from class indices."""
    labels = tf.convert_to_tensor(labels)
    if is_index(labels, classes):
        return tf.one_hot(tf.cast(tf.reshape(labels, [-1]), tf.int64), classes)
    return tf.reshape(tf.cast(labels, tf.float32), [-1, classes])


def positives(labels: Any, classes: int, exclusive: bool) -> tf.Tensor:
    """bool [examples, classes]. A soft label counts from 0.5 up, or by arg-max if exclusive."""
    labels = tf.convert_to_tensor(labels)
    rows = label_rows(labels, classes)
    return winners(rows) if exclusive and not is_index(labels, classes) else rows >= 0.5


def winners(rows: tf.Tensor) -> tf.Tensor:
    """True at the first maximum of each row."""
    return tf.argmax(rows, axis=1)[:, None] == tf.range(rows.shape[1], dtype=tf.int64)


def label_mask(sample_weight: Any, rows: tf.Tensor) -> tf.Tensor:
    """bool [examples, 1], or like `rows` for a weight per label: false where the weight is zero."""
    if sample_weight is None:
        return tf.ones(tf.shape(rows)[:1], tf.bool)[:, None]
    mask = tf.cast(sample_weight, tf.bool)
    if mask.shape.rank == 2 and mask.shape[1] == rows.shape[1]:
        return mask
    return tf.broadcast_to(tf.reshape(mask, [-1]), tf.shape(rows)[:1])[:, None]
