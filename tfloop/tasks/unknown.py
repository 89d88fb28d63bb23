"""Handles unknown labels, which the data marks with a task's `ignore_label`."""

import math
import numbers
from typing import NamedTuple

import tensorflow as tf

from tfloop.errors import InputError

_STORED_NAN = "nan"  # JSON has no NaN, so a stored run spells it as text.


class CompleteExamples(NamedTuple):
    """The examples of a batch that have no unknown label.

    Attributes:
        mask: True for such an example.
        units: What each example adds to the loss's divisor: one for such an example, else zero.
    """

    mask: tf.Tensor
    units: tf.Tensor


def parse_ignore_label(ignore_label: object) -> float | None:
    """Returns an `ignore_label` from a user or a stored run as a float. None stays None."""
    if ignore_label is None:
        return None
    if isinstance(ignore_label, numbers.Real):
        return float(ignore_label)
    if ignore_label == _STORED_NAN:
        return math.nan
    raise InputError(f"ignore_label must be a number, such as -1 or NaN, not {ignore_label!r}.")


def ignore_label_to_json(ignore_label: float | None) -> float | str | None:
    """Returns an `ignore_label` in the form that a run stores, in which NaN is text."""
    if ignore_label is not None and math.isnan(ignore_label):
        return _STORED_NAN
    return ignore_label


def known_mask(y: tf.Tensor, ignore_label: float) -> tf.Tensor:
    """Returns a mask of shape (examples, labels) that is true where a label is known."""
    if y.shape.rank == 1:
        y = y[:, None]
    values = tf.cast(y, tf.float32)
    if math.isnan(ignore_label):
        return ~tf.math.is_nan(values)
    return values != ignore_label


def zero_unknown(y: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns the labels with zeros for the unknown ones, so that no NaN reaches a gradient.

    Args:
        y: The labels.
        mask: True where a label is known, or None if all are known.
    """
    if mask is None:
        return y
    if y.shape.rank == 1:
        mask = mask[:, 0]
    return tf.where(mask, y, tf.zeros_like(y))


def complete_examples(known: tf.Tensor) -> CompleteExamples:
    """Finds the examples whose labels are all known, given the mask of known labels."""
    mask = tf.reduce_all(known, axis=1)
    return CompleteExamples(mask=mask, units=tf.cast(mask, tf.float32))


def known_share(known: tf.Tensor) -> tf.Tensor:
    """Returns the share of each example's labels that is known, given the mask of known labels."""
    return tf.reduce_mean(tf.cast(known, tf.float32), axis=1)
