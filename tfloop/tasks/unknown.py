"""Labels that are not known, as `ignore_label` marks them."""

import math
import numbers
from typing import Any

import tensorflow as tf

from tfloop.errors import InputError


def checked(ignore_label: Any) -> float | None:
    """As a number. A stored run spells NaN as text, since JSON has none."""
    if ignore_label is None or isinstance(ignore_label, numbers.Real) or ignore_label == "nan":
        return None if ignore_label is None else float(ignore_label)
    raise InputError(f"ignore_label must be a number, such as -1 or NaN, not {ignore_label!r}.")


def stored(ignore_label: float | None) -> float | str | None:
    return "nan" if ignore_label is not None and math.isnan(ignore_label) else ignore_label


def known(y: tf.Tensor, ignore_label: float) -> tf.Tensor:
    """bool [examples, labels]."""
    values = tf.cast(y[:, None] if y.shape.rank == 1 else y, tf.float32)
    return ~tf.math.is_nan(values) if math.isnan(ignore_label) else values != ignore_label


def zeroed(y: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """With zeros for the unknown labels, so that no NaN reaches a gradient."""
    if mask is None:
        return y
    return tf.where(mask[:, 0] if y.shape.rank == 1 else mask, y, tf.zeros_like(y))


def share(mask: tf.Tensor) -> tf.Tensor:
    """For each example, how much of it is known."""
    return tf.reduce_mean(tf.cast(mask, tf.float32), 1)
