"""The parts that Whisper and the Audio Spectrogram Transformer share."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio.frontend import size_of

# A weight, its name in a checkpoint of the `transformers` library, and its axes there.
WeightName = tuple[keras.Variable, str, tuple[int, ...]]


def sources_of(layer: keras.Layer, name: str) -> Iterator[WeightName]:
    """For a dense, convolutional or normalizing layer. PyTorch puts the output channels first."""
    for weight, suffix in zip(layer.weights, ("weight", "bias")):
        rank = len(weight.shape)
        axes = (*range(2, rank), 1, 0) if rank > 1 else (0,)
        yield weight, f"{name}.{suffix}", axes


def built(layer: Any, *shape: int | None) -> Any:
    layer.build((None, *shape))
    return layer


def triangles(points: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """[points, bands] of filters, each rising from one edge to the next and falling to a third."""
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (
        (points[:, None] - low) / (middle - low),
        (high - points[:, None]) / (high - middle),
    )
    return np.maximum(0, np.minimum(rising, falling))


class EncoderBlock(keras.layers.Layer):
    """Self-attention, then two dense layers; each after a normalization, and added to its input.

    `biases` says whether the queries, keys and values have one.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        inner: int,
        epsilon: float,
        biases: tuple[bool, bool, bool],
        **keywords: Any,
    ) -> None:
        super().__init__(**keywords)
        self._heads, policy = heads, self.dtype_policy

        def dense(name: str, inputs: int, units: int, bias: bool = True) -> keras.Layer:
            options = {"use_bias": bias, "kernel_initializer": "zeros", "dtype": policy}
            return built(keras.layers.Dense(units, name=name, **options), inputs)

        def norm(name: str) -> keras.Layer:
            layer = keras.layers.LayerNormalization(epsilon=epsilon, name=name, dtype=policy)
            return built(layer, None, width)

        self.first_norm = norm("first_norm")
        self.query, self.key, self.value = (
            dense(name, width, width, bias) for name, bias in zip(("query", "key", "value"), biases)
        )
        self.merge = dense("merge", width, width)
        self.second_norm = norm("second_norm")
        self.widen, self.narrow = dense("widen", width, inner), dense("narrow", inner, width)
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        tokens, width = size_of(inputs), inputs.shape[-1]

        def by_head(rows: tf.Tensor) -> tf.Tensor:
            shape = [-1, tokens, self._heads, width // self._heads]
            return tf.transpose(tf.reshape(rows, shape), [0, 2, 1, 3])

        # As one matrix, for which the products and their gradients are quicker.
        x = tf.reshape(inputs, [-1, width])
        normal = tf.reshape(self.first_norm(inputs), [-1, width])
        queries = by_head(self.query(normal) * (width // self._heads) ** -0.5)
        scores = tf.matmul(queries, by_head(self.key(normal)), transpose_b=True)
        shares = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), scores.dtype)
        attended = tf.transpose(shares @ by_head(self.value(normal)), [0, 2, 1, 3])
        x = tf.reshape(x + self.merge(tf.reshape(attended, [-1, width])), [-1, tokens, width])
        inner = tf.nn.gelu(self.widen(tf.reshape(self.second_norm(x), [-1, width])))
        return x + tf.reshape(self.narrow(inner), [-1, tokens, width])

    def sources(self, prefix: str, names: Mapping[str, str]) -> Iterator[WeightName]:
        """`names` gives the checkpoint's name for each inner layer."""
        for ours, theirs in names.items():
            yield from sources_of(getattr(self, ours), f"{prefix}.{theirs}")
