"""The log-mel front end, as a layer, so that it runs on the GPU and is exported with the model."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.errors import InputError

_FLOOR = 1e-6


@keras.saving.register_keras_serializable(package="tfloop")
class LogMel(keras.layers.Layer):
    """Waveforms (batch, samples) to log-mel spectrograms (batch, frames, mels), in float32.

    A frame is `log(power @ filters + 1e-6)`, with a periodic Hann window, an FFT whose length is
    the next power of two, and triangular filters on the HTK mel scale. Frames are not centred.
    """

    def __init__(
        self,
        sample_rate: int,
        *,
        mels: int = 64,
        frame_seconds: float = 0.025,
        hop_seconds: float = 0.010,
        low_hz: float = 20.0,
        high_hz: float | None = None,
        **keywords: Any,
    ) -> None:
        # Spectra overflow float16, and bfloat16 has too few digits for samples.
        super().__init__(**{**keywords, "dtype": "float32"})
        self.sample_rate, self.mels = sample_rate, mels
        self.frame_seconds, self.hop_seconds = frame_seconds, hop_seconds
        self.low_hz, self.high_hz = low_hz, high_hz or sample_rate / 2
        self._frame = round(frame_seconds * sample_rate)
        self._hop = round(hop_seconds * sample_rate)
        if not (0 <= low_hz < self.high_hz <= sample_rate / 2 and self._frame > 1 and self._hop):
            raise InputError(f"LogMel's band or frames do not fit a rate of {sample_rate} Hz.")
        # LiteRT runs no other length.
        self._fft = 1 << (self._frame - 1).bit_length()
        self._window = np.hanning(self._frame + 1)[:-1].astype("float32")
        with tf.init_scope():
            self._filters = (
                tf.signal.linear_to_mel_weight_matrix(
                    mels, self._fft // 2 + 1, sample_rate, low_hz, self.high_hz, tf.float64
                )
                .numpy()
                .astype("float32")
            )

    def call(self, waveforms: tf.Tensor) -> tf.Tensor:
        shape = self.compute_output_shape(waveforms.shape)
        if (waveforms.shape[1] or 0) < self._frame:
            lacking = tf.maximum(self._frame - tf.shape(waveforms)[1], 0)
            waveforms = tf.pad(waveforms, [[0, 0], [0, lacking]])
        spectra = tf.signal.rfft(self._frames(waveforms) * self._window, [self._fft])
        power = tf.square(tf.math.real(spectra)) + tf.square(tf.math.imag(spectra))
        mel = tf.tensordot(power, self._filters, 1)
        return tf.ensure_shape(tf.math.log(mel + _FLOOR), shape)

    def _frames(self, waveforms: tf.Tensor) -> tf.Tensor:
        """As `tf.signal.frame`, which copies sample by sample unless the hop divides the frame."""
        hops = -(-self._frame // self._hop)
        samples = tf.shape(waveforms)[1] if waveforms.shape[1] is None else waveforms.shape[1]
        count = (samples - self._frame) // self._hop + 1
        padded = tf.pad(waveforms, [[0, 0], [0, self._hop]])[:, : (count + hops - 1) * self._hop]
        rows = tf.reshape(padded, [-1, count + hops - 1, self._hop])
        widths = [min(self._hop, self._frame - i * self._hop) for i in range(hops)]
        return tf.concat([rows[:, i : i + count, :width] for i, width in enumerate(widths)], 2)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if len(input_shape) != 2:
            raise InputError(f"LogMel takes waveforms (batch, samples), not {tuple(input_shape)}.")
        batch, samples = input_shape
        return batch, samples and max(samples - self._frame, 0) // self._hop + 1, self.mels

    def get_config(self) -> dict[str, Any]:
        names = ("sample_rate", "mels", "frame_seconds", "hop_seconds", "low_hz", "high_hz")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
