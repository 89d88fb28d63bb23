"""The log-mel front end, as a layer, so that it runs on the GPU and is exported with the model."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.keras_internals.exact_inputs import NeedsExactInputs
from tfloop.keras_internals.layers import layers_of

_FLOOR = 1e-6
_HALF = ("float16", "bfloat16")


class FrontEnd(keras.layers.Layer, NeedsExactInputs):
    """A layer that takes samples, for which half precision has too few digits."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**{**keywords, "autocast": False})
        # Keras tells a layer nothing of its owners, and they cast inputs before their first call.
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "__init__":
                owner = frame.f_locals.get("self")
                if isinstance(owner, keras.Layer) and hasattr(owner, "autocast"):
                    owner.autocast = False

    def symbolic_call(self, *arguments: Any, **keywords: Any) -> Any:
        waveforms = keras.tree.flatten((arguments, keywords))[0]
        if isinstance(waveforms, keras.KerasTensor) and waveforms.dtype in _HALF:
            _compute_in_float32(waveforms, set())
        return super().symbolic_call(*arguments, **keywords)


@keras.saving.register_keras_serializable(package="tfloop")
class LogMel(FrontEnd):
    """Waveforms (batch, samples) to log-mel spectrograms (batch, frames, mels), in float32.

    A frame is `log(power @ filters + 1e-6)`, with a periodic Hann window, an FFT whose length is
    the next power of two, and triangular filters on the HTK mel scale. Frames are not centred.

    Under mixed precision, the layers that hold it or come before it stop rounding the samples.

    Args:
        sample_rate: Of the waveforms, in Hz.
        mels: The number of bands.
        frame_seconds: The length of a frame.
        hop_seconds: From one frame to the next.
        low_hz: Where the lowest band begins.
        high_hz: Where the highest ends; by default half the sample rate.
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
        super().__init__(**{**keywords, "dtype": "float32"})  # Spectra overflow float16.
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
            shape = mels, self._fft // 2 + 1, sample_rate, low_hz, self.high_hz
            filters = tf.signal.linear_to_mel_weight_matrix(*shape, tf.float64)
            self._filters = filters.numpy().astype("float32")

    def call(self, waveforms: tf.Tensor) -> tf.Tensor:
        waveforms = exact_samples(waveforms, self)
        shape = self.compute_output_shape(waveforms.shape)
        frames = framed(at_least(waveforms, self._frame), self._frame, self._hop)
        mel = power_spectra(frames * self._window, self._fft) @ self._filters
        return tf.ensure_shape(tf.math.log(mel + _FLOOR), shape)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if len(input_shape) != 2:
            raise InputError(f"LogMel takes waveforms (batch, samples), not {tuple(input_shape)}.")
        batch, samples = input_shape
        return batch, samples and max(samples - self._frame, 0) // self._hop + 1, self.mels

    def get_config(self) -> dict[str, Any]:
        names = ("sample_rate", "mels", "frame_seconds", "hop_seconds", "low_hz", "high_hz")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def exact_samples(waveforms: tf.Tensor, layer: keras.Layer) -> tf.Tensor:
    """As float32, having checked that they were not rounded on their way to a front end."""
    if waveforms.dtype.name in _HALF:
        raise InputError(
            f"{type(layer).__name__} got samples rounded to {waveforms.dtype.name}, which spoils "
            "quiet bands. Give dtype='float32' to the layers before it, and autocast=False to "
            "those that hold it."
        )
    return tf.cast(waveforms, tf.float32)


def at_least(waveforms: tf.Tensor, samples: int) -> tf.Tensor:
    """With zeros at the end, if they are shorter."""
    if (waveforms.shape[1] or 0) >= samples:
        return waveforms
    lacking = samples - size_of(waveforms)
    lacking = lacking if isinstance(lacking, int) else tf.maximum(lacking, 0)
    return tf.pad(waveforms, [[0, 0], [0, lacking]])


def size_of(tensor: tf.Tensor, axis: int = 1) -> Any:
    """An int, if it is known while tracing."""
    return tf.shape(tensor)[axis] if tensor.shape[axis] is None else tensor.shape[axis]


def framed(waveforms: tf.Tensor, frame: int, hop: int) -> tf.Tensor:
    """As `tf.signal.frame`, which copies sample by sample unless the hop divides the frame."""
    hops, count = -(-frame // hop), (size_of(waveforms) - frame) // hop + 1
    padded = tf.pad(waveforms, [[0, 0], [0, hop]])[:, : (count + hops - 1) * hop]
    rows = tf.reshape(padded, [-1, count + hops - 1, hop])
    widths = [min(hop, frame - i * hop) for i in range(hops)]
    return tf.concat([rows[:, i : i + count, :width] for i, width in enumerate(widths)], 2)


def power_spectra(frames: tf.Tensor, length: int) -> tf.Tensor:
    spectra = tf.signal.rfft(frames, [length])
    return tf.square(tf.math.real(spectra)) + tf.square(tf.math.imag(spectra))


def _compute_in_float32(tensor: keras.KerasTensor, seen: set[int]) -> None:
    """Changes the policy of every layer that a symbolic tensor has come through."""
    operation, node, _ = getattr(tensor, "_keras_history", (None, 0, 0))
    if operation is None or id(tensor) in seen:
        return
    seen.add(id(tensor))
    if type(operation).__name__ == "Cast" and operation.dtype in _HALF:
        operation.dtype = "float32"  # Older Keras puts a layer's own cast into the graph.
    for layer in layers_of(operation) if isinstance(operation, keras.Layer) else ():
        if layer.compute_dtype != layer.variable_dtype:
            layer.dtype_policy = "float32"
    for earlier in operation._inbound_nodes[node].input_tensors:
        _compute_in_float32(earlier, seen)
