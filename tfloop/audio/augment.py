"""Augmentation inside the model. Gain and mixup are in `tfloop.data`, where clips are read."""

from typing import Any

import keras
import tensorflow as tf

from tfloop.data.batch import DRAWS, current_batch
from tfloop.errors import InputError
from tfloop.loop.steps.replica_layers import DrawsByExample, uniform


@keras.saving.register_keras_serializable(package="tfloop")
class SpecAugment(keras.layers.Layer, DrawsByExample):
    """In training, sets random stretches of frames and of bins to zero.

    It takes (batch, frames, bins), best after normalization. With `tfloop.data.TFRecords` the
    masks follow from the seed and the example's position, and are the same on any number of
    replicas. With other data they come from the layer's own seed, as dropout's do.

    Args:
        masks: How many stretches on each axis, up to 4.
        time_share: The longest stretch of frames, as a share of all.
        bin_share: The same for bins.
        seed: For data that brings no draws of its own.
    """

    def __init__(
        self,
        *,
        masks: int = 2,
        time_share: float = 0.12,
        bin_share: float = 0.12,
        seed: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(**keywords)
        if not 1 <= masks <= DRAWS // 4:
            raise InputError(f"SpecAugment takes from 1 to {DRAWS // 4} masks, not {masks}.")
        self.masks, self.time_share, self.bin_share, self.seed = masks, time_share, bin_share, seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return inputs
        shape, batch = tf.shape(inputs), current_batch()
        draws = batch.draws if batch else None
        if draws is None:
            draws = uniform(self.seed_generator, [shape[0], DRAWS], tf.float32)
        draws = tf.reshape(draws, [-1, 4, DRAWS // 4])[:, :, : self.masks]
        frames = _spared(draws[:, 0], draws[:, 1], self.time_share, shape[1])
        bins = _spared(draws[:, 2], draws[:, 3], self.bin_share, shape[2])
        spared = tf.cast(frames[:, :, None] & bins[:, None, :], inputs.dtype)
        return tf.ensure_shape(inputs * spared, inputs.shape)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("masks", "time_share", "bin_share", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _spared(widths: tf.Tensor, starts: tf.Tensor, share: float, size: tf.Tensor) -> tf.Tensor:
    """bool (batch, size): outside every stretch."""
    widths = widths[..., None] * share
    starts = starts[..., None] * (1 - widths)
    length = tf.cast(size, tf.float32)
    centres = (tf.cast(tf.range(size), tf.float32) + 0.5) / length
    return tf.reduce_all((centres < starts) | (centres >= starts + widths), 1)
