"""Layers of the built-in models that are of use in other models too."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from tfloop.audio.waveforms import Shape, length_of

_SMALLEST_FUSED_EPSILON = 1.001e-5  # cuDNN's minimum, to which TensorFlow rounds smaller ones up.


@keras.saving.register_keras_serializable(package="tfloop")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """A batch normalization that runs on TensorFlow's fused op, which is quicker.

    It has the same arguments and results as `keras.layers.BatchNormalization`. The fused op serves
    batches of images with the channels last. For other inputs, with a mask, with synchronized
    statistics and under XLA, the layer computes just as Keras's does.
    """

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Normalizes the inputs, and in training also updates the moving statistics."""
        if mask is not None or not self._can_fuse(inputs, training):
            return super().call(inputs, training=training, mask=mask)
        moving_mean = tf.convert_to_tensor(self.moving_mean)
        moving_variance = tf.convert_to_tensor(self.moving_variance)
        scale = self.gamma if self.scale else tf.ones_like(moving_mean)
        offset = self.beta if self.center else tf.zeros_like(moving_mean)

        if not (training and self.trainable):
            outputs, _, _ = tf.compat.v1.nn.fused_batch_norm(
                inputs,
                scale,
                offset,
                mean=moving_mean,
                variance=moving_variance,
                epsilon=self.epsilon,
                is_training=False,
            )
            return outputs

        outputs, batch_mean, batch_variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, scale, offset, epsilon=self.epsilon, is_training=True
        )
        # The op applies Bessel's correction, which Keras does not.
        channels = moving_mean.shape[0]
        values_per_channel = tf.cast(tf.size(inputs, tf.int64) // channels, tf.float32)
        batch_variance *= (values_per_channel - 1) / values_per_channel
        new_share = 1 - self.momentum
        self.moving_mean.assign(moving_mean + (batch_mean - moving_mean) * new_share)
        self.moving_variance.assign(
            moving_variance + (batch_variance - moving_variance) * new_share
        )
        return outputs

    def _can_fuse(self, inputs: tf.Tensor, training: bool | None) -> bool:
        """Returns whether the fused op gives Keras's results for this layer and these inputs."""
        if self.synchronized or getattr(self, "renorm", False):
            return False
        # XLA fuses by itself, and gives wrong gradients for this op inside a convolutional model.
        if tf.__internal__.get_enclosing_xla_context():
            return False
        # Under op determinism a GPU has no gradient for a frozen layer.
        if training and not self.trainable and is_op_determinism_enabled():
            return False
        has_channels_last = inputs.shape.rank == 4 and self.axis in (-1, 3)
        dtypes_fit = inputs.dtype != tf.float64 and self.variable_dtype == "float32"
        return has_channels_last and dtypes_fit and self.epsilon >= _SMALLEST_FUSED_EPSILON


@keras.saving.register_keras_serializable(package="tfloop")
class AttentionPooling(keras.layers.Layer):
    """A layer that averages over frames, and learns how much weight each frame should get.

    It takes `(batch, frames, width)` and returns `(batch, width)`.

    Args:
        heads: The number of separate weightings of the frames. Each is used for its own slice of
            the width, so the number must divide the width.
        **keywords: The arguments of any Keras layer, such as `name`.
    """

    def __init__(self, heads: int = 1, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.heads = heads

    def build(self, input_shape: Shape) -> None:
        """Makes the kernel that gives each frame a score for each head."""
        width = input_shape[-1]
        if width is None or width % self.heads:
            raise ValueError(f"A width of {width} does not divide into {self.heads} heads.")
        self.kernel = self.add_weight(shape=(width, self.heads), name="kernel")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the weighted mean of each example's frames."""
        width = inputs.shape[-1]
        frames = length_of(inputs)
        scores = tf.reshape(inputs, [-1, width]) @ self.kernel
        scores = tf.reshape(scores, [-1, frames, self.heads])
        weights = tf.nn.softmax(tf.transpose(scores, [0, 2, 1]))  # (batch, heads, frames)
        # Every head averages the whole width, and a mask then keeps its own slice: a small matrix
        # product is faster than broadcasting.
        slices = np.repeat(np.eye(self.heads), width // self.heads, axis=1)
        slice_mask = tf.constant(slices, inputs.dtype)
        means = weights @ inputs  # (batch, heads, width)
        return tf.reduce_sum(means * slice_mask, axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns `(batch, width)` for inputs of the shape `(batch, frames, width)`."""
        return input_shape[0], input_shape[-1]

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments from which Keras makes the layer again."""
        return {**super().get_config(), "heads": self.heads}
