"""From windows as they are stored to the model's inputs, on the replica's device.

So a 16-bit sample crosses to a GPU as two bytes, and the host does no arithmetic on it.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch


def applied(batch: Batch) -> Batch:
    """With the batch's `scale` and `mix` worked into `x`, and label rows as floats."""
    if batch.scale is None:
        return batch

    def by_row(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *[1] * (batch.x.shape.rank - 1)])

    x = tf.cast(batch.x, tf.float32) * by_row(batch.scale)
    if batch.mix is not None:
        x = mixed(x, by_row(batch.mix))
    y = tf.cast(batch.y, tf.float32) if _in_bytes(batch.y) else batch.y
    return batch._replace(x=x, y=y, scale=None, mix=None)


def mixed(values: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
    """Each row but the last, with a share of the next. It takes arrays as well."""
    own = values[:-1]
    return (values[1:] - own) * shares + own


def spec_after(spec: Batch) -> Batch:
    """Of what `applied` gives."""
    if spec.scale is None:
        return spec
    y = tf.TensorSpec(spec.y.shape) if _in_bytes(spec.y) else spec.y
    return spec._replace(x=tf.TensorSpec(spec.x.shape), y=y, scale=None, mix=None)


def _in_bytes(y: Any) -> bool:
    return y is not None and y.dtype == np.uint8
