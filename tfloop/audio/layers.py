"""Layers of the built-in models that are of use in any other."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled


@keras.saving.register_keras_serializable(package="tfloop")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Keras's BatchNormalization, with the same arguments and results, on TensorFlow's fused op.

    That op serves images with channels last. All else, masks, synchronization and XLA too,
    takes Keras's own path.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        special = mask is not None or self.synchronized or getattr(self, "renorm", False)
        fits = inputs.shape.rank == 4 and self.axis in (-1, 3) and inputs.dtype != tf.float64
        # XLA fuses by itself, and gave wrong gradients for this op inside a convolutional model.
        # Under op determinism a GPU has no gradient for a frozen layer.
        special |= bool(tf.__internal__.get_enclosing_xla_context())
        special |= bool(training and not self.trainable and is_op_determinism_enabled())
        if special or not fits or self.epsilon < 1.001e-5 or self.variable_dtype != "float32":
            return super().call(inputs, training=training, mask=mask)
        mean, variance = (tf.convert_to_tensor(v) for v in (self.moving_mean, self.moving_variance))
        learning = bool(training and self.trainable)
        outputs, batch_mean, batch_variance = tf.compat.v1.nn.fused_batch_norm(
            inputs,
            self.gamma if self.scale else tf.ones_like(mean),
            self.beta if self.center else tf.zeros_like(mean),
            *((None, None) if learning else (mean, variance)),
            epsilon=self.epsilon,
            is_training=learning,
        )
        if learning:
            # The op applies Bessel's correction, which Keras does not.
            count = tf.cast(tf.size(inputs, tf.int64) // mean.shape[0], tf.float32)
            batch_variance *= (count - 1) / count
            self.moving_mean.assign(mean + (batch_mean - mean) * (1 - self.momentum))
            self.moving_variance.assign(
                variance + (batch_variance - variance) * (1 - self.momentum)
            )
        return outputs


@keras.saving.register_keras_serializable(package="tfloop")
class AttentionPooling(keras.layers.Layer):
    """(batch, frames, width) to (batch, width): a mean over frames, with learned weights.

    Each of the `heads` weighs the frames for its own slice of the width.
    """

    def __init__(self, heads: int = 1, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.heads = heads

    def build(self, input_shape: Any) -> None:
        if input_shape[-1] % self.heads:
            raise ValueError(
                f"A width of {input_shape[-1]} does not divide into {self.heads} heads."
            )
        self.kernel = self.add_weight(shape=(input_shape[-1], self.heads), name="kernel")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        width, frames = inputs.shape[-1], inputs.shape[1] or tf.shape(inputs)[1]
        scores = tf.reshape(tf.reshape(inputs, [-1, width]) @ self.kernel, [-1, frames, self.heads])
        weights = tf.nn.softmax(tf.transpose(scores, [0, 2, 1]))
        # Every head over the whole width, then each head's own slice: a small matrix product is
        # faster than broadcasting.
        own = tf.constant(np.repeat(np.eye(self.heads), width // self.heads, 1), inputs.dtype)
        return tf.reduce_sum((weights @ inputs) * own, 1)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0], input_shape[-1]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "heads": self.heads}
