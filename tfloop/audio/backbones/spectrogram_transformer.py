"""The Audio Spectrogram Transformer (Gong, Chung and Glass, 2021), with its front end."""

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

_PRE_EMPHASIS, _LOWEST_HZ = 0.97, 20
_BLOCK = {
    "first_norm": "layernorm_before",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "merge": "attention.output.dense",
    "second_norm": "layernorm_after",
    "widen": "intermediate.dense",
    "narrow": "output.dense",
}
# With the values that hold where a checkpoint is silent.
_MODEL = {
    **{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
    **{"intermediate_size": 3072, "layer_norm_eps": 1e-12, "qkv_bias": True, "patch_size": 16},
    **{"frequency_stride": 10, "time_stride": 10, "max_length": 1024, "num_mel_bins": 128},
}
_FRONT_END = {"sampling_rate": 16_000, "do_normalize": True, "mean": -4.2677393, "std": 4.5689974}


@keras.saving.register_keras_serializable(package="tfloop")
class SpectrogramTransformer(Backbone):
    """The embedding is the mean of the two summary tokens, which its own classifier takes.

    The spectrogram is padded to the length that the model was trained on.
    """

    prefixes = ("audio_spectrogram_transformer.", "")

    def __init__(self, sizes: Mapping[str, Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._sizes, policy = dict(sizes), self.dtype_policy
        self.sample_rate = rate = sizes["sampling_rate"]
        self.width = width = sizes["hidden_size"]
        frames, mels, epsilon = sizes["max_length"], sizes["num_mel_bins"], sizes["layer_norm_eps"]
        self._frame, self._hop = rate // 40, rate // 100
        self._fft, self.longest = (
            1 << (self._frame - 1).bit_length(),
            frames * self._hop + self._frame - 1,
        )
        edges = np.linspace(_mel(_LOWEST_HZ), _mel(rate / 2), mels + 2)
        points = _mel(np.fft.rfftfreq(self._fft, 1 / rate))
        self._filters = triangles(points, edges).astype("float32")

        strides = sizes["frequency_stride"], sizes["time_stride"]
        patches = keras.layers.Conv2D(
            width,
            sizes["patch_size"],
            strides,
            kernel_initializer="zeros",
            name="patches",
            dtype=policy,
        )
        _, rows, columns, _ = patches.compute_output_shape((None, mels, frames, 1))
        self.class_token, self.distillation_token, self.positions = (
            self.add_weight((1, count, width), "zeros", name=name)
            for name, count in (
                ("class", 1),
                ("distillation", 1),
                ("positions", rows * columns + 2),
            )
        )
        self.patches = built(patches, mels, frames, 1)
        shape = width, sizes["num_attention_heads"], sizes["intermediate_size"]
        self.blocks = [
            EncoderBlock(*shape, epsilon, (sizes["qkv_bias"],) * 3, name=f"block{i}", dtype=policy)
            for i in range(sizes["num_hidden_layers"])
        ]
        norm = keras.layers.LayerNormalization(epsilon=epsilon, name="norm", dtype=policy)
        self.norm = built(norm, None, width)
        self.finish_building()

    @staticmethod
    def sizes_in(config: Mapping[str, Any], front_end: Mapping[str, Any]) -> dict[str, Any]:
        """From a checkpoint's config.json and preprocessor_config.json."""
        sizes = {name: config.get(name, usual) for name, usual in _MODEL.items()}
        return sizes | {name: front_end.get(name, usual) for name, usual in _FRONT_END.items()}

    def sources(self) -> Iterator[WeightName]:
        yield self.class_token, "embeddings.cls_token", (0, 1, 2)
        yield self.distillation_token, "embeddings.distillation_token", (0, 1, 2)
        yield self.positions, "embeddings.position_embeddings", (0, 1, 2)
        yield from sources_of(self.patches, "embeddings.patch_embeddings.projection")
        for number, block in enumerate(self.blocks):
            yield from block.sources(f"encoder.layer.{number}", _BLOCK)
        yield from sources_of(self.norm, "layernorm")

    def tokens(self, samples: int) -> int:
        return self.positions.shape[1]

    def embed(self, waveforms: tf.Tensor, training: bool) -> tf.Tensor:
        x = self.patches(tf.transpose(self._filter_banks(waveforms), [0, 2, 1])[..., None])
        x = tf.reshape(x, [-1, self.positions.shape[1] - 2, self.width])
        tokens = tf.concat([self.class_token, self.distillation_token], 1)
        x = tf.concat([tf.zeros_like(x[:, :1]) + tf.cast(tokens, x.dtype), x], 1)
        x += tf.cast(self.positions, x.dtype)
        for block in self.blocks:
            x = block(x)
        return tf.reduce_mean(tf.cast(self.norm(x[:, :2]), tf.float32), 1)

    def _filter_banks(self, waveforms: tf.Tensor) -> tf.Tensor:
        """As Kaldi computes them."""
        sizes, length = self._sizes, self._sizes["max_length"]
        frames = framed(at_least(waveforms, self._frame), self._frame, self._hop)[:, :length]
        frames -= tf.reduce_mean(frames, 2, keepdims=True)
        frames -= _PRE_EMPHASIS * tf.concat([frames[..., :1], frames[..., :-1]], 2)
        power = power_spectra(frames * np.hanning(self._frame).astype("float32"), self._fft)
        banks = tf.math.log(tf.maximum(power @ self._filters, np.finfo("float32").eps))
        banks = tf.pad(banks, [[0, 0], [0, length - size_of(banks)], [0, 0]])
        banks = tf.ensure_shape(banks, [None, length, sizes["num_mel_bins"]])
        return (banks - sizes["mean"]) / (2 * sizes["std"]) if sizes["do_normalize"] else banks

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sizes": dict(self._sizes)}


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)
