"""Whisper's encoder (Radford et al., 2022), with its front end."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio.backbones.backbone import Backbone
from tfloop.audio.backbones.transformer import (
    EncoderBlock,
    WeightName,
    built,
    sources_of,
    triangles,
)
from tfloop.audio.frontend import at_least, framed, power_spectra, size_of

_RATE, _FRAME, _HOP = 16_000, 400, 160
_DECADES = 8  # Of power below a window's loudest band, at which the spectrogram is cut off.
_BLOCK = {
    "first_norm": "self_attn_layer_norm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "merge": "self_attn.out_proj",
    "second_norm": "final_layer_norm",
    "widen": "fc1",
    "narrow": "fc2",
}
_SIZES = {
    "mels": "num_mel_bins",
    "channels": "d_model",
    "depth": "encoder_layers",
    "heads": "encoder_attention_heads",
    "inner": "encoder_ffn_dim",
    "positions": "max_source_positions",
}


@keras.saving.register_keras_serializable(package="tfloop")
class WhisperEncoder(Backbone):
    """The embedding is each hidden state's mean over time, side by side, from the first on.

    It runs on the waveform's own length, not padded to 30 s.
    """

    prefixes = ("model.encoder.", "encoder.", "")
    uses_fft = True

    def __init__(self, sizes: Mapping[str, int], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._sizes = dict(sizes)
        mels, channels, depth, heads, inner, positions = (sizes[name] for name in _SIZES)
        self.sample_rate, self.longest = _RATE, 2 * _HOP * positions
        self.width, policy = (depth + 1) * channels, self.dtype_policy
        self._filters = _slaney_filters(mels)
        self.positions = self.add_weight((positions, channels), "zeros", name="positions")
        options = {"activation": "gelu", "kernel_initializer": "zeros", "dtype": policy}
        self.first, self.second = (
            built(keras.layers.Conv1D(channels, 3, step, name=f"conv{step}", **options), None, size)
            for step, size in ((1, mels), (2, channels))
        )
        self.blocks = [
            EncoderBlock(
                channels, heads, inner, 1e-5, (True, False, True), name=f"block{i}", dtype=policy
            )
            for i in range(depth)
        ]
        norm = keras.layers.LayerNormalization(epsilon=1e-5, name="norm", dtype=policy)
        self.norm = built(norm, None, channels)
        self.finish_building()

    @staticmethod
    def sizes_in(config: Mapping[str, Any], front_end: Mapping[str, Any]) -> dict[str, Any]:
        """From a checkpoint's config.json and preprocessor_config.json."""
        return {ours: config[theirs] for ours, theirs in _SIZES.items()}

    def sources(self) -> Iterator[WeightName]:
        yield self.positions, "embed_positions.weight", (0, 1)
        for layer, name in (
            (self.first, "conv1"),
            (self.second, "conv2"),
            (self.norm, "layer_norm"),
        ):
            yield from sources_of(layer, name)
        for number, block in enumerate(self.blocks):
            yield from block.sources(f"layers.{number}", _BLOCK)

    def tokens(self, samples: int) -> int:
        return samples // (2 * _HOP)

    def embed(self, waveforms: tf.Tensor, training: bool) -> tf.Tensor:
        padded = tf.pad(at_least(waveforms, _FRAME), [[0, 0], [_FRAME // 2] * 2], "REFLECT")
        frames = framed(padded, _FRAME, _HOP)[:, :-1]
        x = self._log_mel(frames)
        for convolution in (self.first, self.second):
            x = convolution(tf.pad(x, [[0, 0], [1, 1], [0, 0]]))
        states = [x + tf.cast(self.positions, x.dtype)[: size_of(x)]]
        for block in self.blocks:
            states.append(block(states[-1]))
        states[-1] = self.norm(states[-1])
        heard = tf.ones_like(frames[:, ::2, 0])
        if self.ignores_silence:  # The small term gives a window of nothing else a plain mean.
            heard = tf.cast(tf.reduce_max(tf.abs(frames[:, ::2]), 2) > 0, tf.float32) + 1e-12
        shares = (heard / tf.reduce_sum(heard, 1, keepdims=True))[..., None]
        return tf.concat([tf.reduce_sum(tf.cast(s, tf.float32) * shares, 1) for s in states], 1)

    def _log_mel(self, frames: tf.Tensor) -> tf.Tensor:
        frames *= np.hanning(_FRAME + 1)[:-1].astype("float32")
        if self.uses_fft:
            power = power_spectra(frames, _FRAME)
        else:
            basis = np.fft.rfft(np.eye(_FRAME)).astype("complex64")
            power = tf.square(frames @ basis.real) + tf.square(frames @ basis.imag)
        levels = tf.math.log(tf.maximum(power @ self._filters, 1e-10)) / np.float32(np.log(10))
        floor = tf.reduce_max(levels, [1, 2], keepdims=True) - _DECADES
        return (tf.maximum(levels, floor) + 4) / 4

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sizes": dict(self._sizes)}


def _slaney_filters(mels: int) -> np.ndarray:
    """Of equal area, on a scale that is linear up to 1 kHz, or 15 mel, and logarithmic above."""
    growth = np.log(6.4) / 27
    steps = np.linspace(0, 15 + np.log(_RATE / 2000) / growth, mels + 2)
    edges = np.where(steps < 15, steps * 1000 / 15, 1000 * np.exp((steps - 15) * growth))
    filters = triangles(np.fft.rfftfreq(_FRAME, 1 / _RATE), edges)
    return (filters * 2 / (edges[2:] - edges[:-2])).astype("float32")
