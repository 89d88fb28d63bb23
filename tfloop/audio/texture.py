"""Statistics of a sound's texture, which differ less between recordings than its spectrum does.

An engine and an air conditioner may have much the same spectrum, but one throbs and the other hums.
A convolutional model needs many recordings to learn that, so these layers compute it. They have no
weights, and always compute in float32.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio.waveforms import Shape, next_power_of_two, power_spectra

_REGIONS = 8  # The statistics are averaged over so many regions of neighbouring bands.
_RATES = 10  # The most ranges of modulation rates.
_SHORTEST_FFT = 4
# These keep the logarithms finite for a sound that never changes, such as silence.
_MODULATION_FLOOR = 1e-4
_ROUGHNESS_FLOOR = 1e-3


@keras.saving.register_keras_serializable(package="tfloop")
class ModulationSpectrum(keras.layers.Layer):
    """A layer that measures how much the level in each region of bands swings, at each rate.

    It takes log-mel spectrograms (batch, frames, bands). It returns the logarithms of the swings'
    power, as (batch, regions * rates). The ranges of rates grow by a constant factor, from one
    swing in the window to one in two frames.
    """

    def __init__(self, **keywords: Any) -> None:
        keywords["dtype"] = "float32"
        super().__init__(**keywords)

    def call(self, spectrograms: tf.Tensor) -> tf.Tensor:
        _, frames, bands = spectrograms.shape
        swings = spectrograms - tf.reduce_mean(spectrograms, axis=1, keepdims=True)
        by_band = tf.transpose(swings, [0, 2, 1])
        power = power_spectra(by_band, _fft_length(frames)) / frames
        by_rate = tf.transpose(power @ _rate_means(frames), [0, 2, 1])
        by_region = by_rate @ _region_means(bands)
        width = self.compute_output_shape(spectrograms.shape)[1]
        return tf.math.log(tf.reshape(by_region, [-1, width]) + _MODULATION_FLOOR)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, frames, bands = input_shape
        assert frames and bands
        return batch, _rate_means(frames).shape[1] * _region_means(bands).shape[1]


@keras.saving.register_keras_serializable(package="tfloop")
class SpectralRoughness(keras.layers.Layer):
    """A layer that measures how much neighbouring bands differ, as they do around a tone.

    It takes log-mel spectrograms (batch, frames, bands), and returns (batch, 2 * regions). For each
    region of bands, it gives the logarithm of the differences' power twice: for the part that
    lasts through the window, and for the part that changes.
    """

    def __init__(self, **keywords: Any) -> None:
        keywords["dtype"] = "float32"
        super().__init__(**keywords)

    def call(self, spectrograms: tf.Tensor) -> tf.Tensor:
        differences = spectrograms[:, :, 1:] - spectrograms[:, :, :-1]
        lasting = tf.reduce_mean(differences, axis=1)
        changing_power = tf.reduce_mean(tf.square(differences - lasting[:, None]), axis=1)
        means = _region_means(differences.shape[-1])
        powers = tf.concat([tf.square(lasting) @ means, changing_power @ means], axis=1)
        return tf.math.log(powers + _ROUGHNESS_FLOOR)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, _, bands = input_shape
        assert bands
        return batch, 2 * _region_means(bands - 1).shape[1]


def _fft_length(frames: int) -> int:
    return next_power_of_two(max(frames, _SHORTEST_FFT))


def _rate_means(frames: int) -> np.ndarray:
    """Returns the matrix that averages a spectrum of so many frames over each range of rates."""
    frequencies = _fft_length(frames) // 2 + 1
    return _range_means(np.geomspace(1, frequencies, _RATES + 1))


def _region_means(bands: int) -> np.ndarray:
    """Returns the matrix that averages so many bands over each region."""
    return _range_means(np.linspace(0, bands, _REGIONS + 1))


def _range_means(edges: np.ndarray) -> np.ndarray:
    """Returns a matrix (values, ranges) that averages the values between each edge and the next.

    The edges are rounded, and ranges that then hold no value are left out.
    """
    whole_edges = np.unique(np.rint(edges).astype(int))
    places = np.arange(whole_edges[-1])[:, None]
    is_inside = (places >= whole_edges[:-1]) & (places < whole_edges[1:])
    return (is_inside / np.diff(whole_edges)).astype(np.float32)
