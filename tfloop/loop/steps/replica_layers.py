"""Dropout and BatchNormalization, as they are traced into a training step.

Keras's dropout reads its seed back to the host, and knows nothing of other replicas; nor does its
synchronized BatchNormalization know of stand-in rows. The layers themselves stay as they are.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import current_batch, rows_of
from tfloop.keras_internals.layers import layers_of, with_attributes

_PHILOX = 1
# TensorFlow's own key for turning a seed into a key and a counter, so that the draws are Keras's.
_SCRAMBLER = 0x02461E293EC8F720


class DrawsByExample:
    """Marks a layer whose random numbers all come from `uniform`."""


def is_synchronized(layer: keras.Layer, invariant: bool) -> bool:
    if invariant and isinstance(layer, keras.layers.BatchNormalization):
        return True
    return getattr(layer, "synchronized", False) is True


def draws_by_example(layer: keras.Layer) -> bool:
    return _is_dropout(layer) or isinstance(layer, DrawsByExample)


def dependent_on_replicas(model: keras.Layer) -> list[str]:
    """The names of the random layers that `replica_invariant` cannot serve."""
    rates = ("rate", "stddev", "dropout", "recurrent_dropout")

    def draws(layer: keras.Layer) -> bool:
        known = [getattr(layer, name) for name in rates if hasattr(layer, name)]
        # Keras's attention and recurrent layers own a generator that they may never use.
        if isinstance(layer, keras.layers.MultiHeadAttention):
            return False
        return bool(layer._seed_generators) and (not known or any(known))

    return [
        layer.name for layer in layers_of(model) if draws(layer) and not draws_by_example(layer)
    ]


@contextlib.contextmanager
def adapted(
    model: keras.Layer, group: ReplicaGroup, invariant: bool, frozen: Sequence[keras.Layer]
) -> Iterator[None]:
    """While this is open, the layers trace the versions below, and `frozen` are not trainable."""
    with contextlib.ExitStack() as stack:
        for part in (
            *frozen,
            *(weight for layer in frozen for weight in layer._trainable_variables),
        ):
            stack.enter_context(with_attributes(part, _trainable=False))
        for layer in layers_of(model):
            if _is_dropout(layer):
                stack.enter_context(with_attributes(layer, call=functools.partial(_dropout, layer)))
            elif isinstance(layer, keras.layers.BatchNormalization) and is_synchronized(
                layer, invariant
            ):
                moments = functools.partial(_global_moments, group, layer)
                stack.enter_context(with_attributes(layer, _moments=moments, synchronized=True))
        yield


def uniform(
    generator: keras.random.SeedGenerator, shape: Any, dtype: Any, shared: bool = False
) -> tf.Tensor:
    """What `keras.random.uniform` gives, with the seed staying on the device.

    With `replica_invariant`, an example's numbers follow from its place in the global batch
    instead. `shared` numbers are for all examples alike.
    """
    seed = tf.cast(tf.math.floormod(generator.next(), tf.int32.max - 1), tf.int64)
    mixed = _bits([2], tf.constant([_SCRAMBLER], tf.int64), seed, tf.int64)
    key, stream, batch = mixed[:1], mixed[1], current_batch()
    if batch is None or batch.first is None:
        counter = tf.stack([tf.constant(0, tf.int64), stream])
        return tf.raw_ops.StatelessRandomUniformV2(
            shape=shape, key=_unsigned(key), counter=_unsigned(counter), alg=_PHILOX, dtype=dtype
        )
    # One stream for the global batch, four numbers to a count, which each replica enters at its
    # own row. It is drawn as integers, since XLA makes other floats of them than the kernels do.
    rows, first = (1, 0) if shared else (rows_of(batch), batch.first)
    each = functools.reduce(tf.multiply, shape, 1) // rows
    counts = (each + 3) // 4
    counter = tf.stack([first * tf.cast(counts, tf.int64), stream])
    bits = _bits([rows, 4 * counts], key, counter, tf.uint32)
    return tf.cast(tf.reshape(tf.cast(bits, tf.float32)[:, :each], shape) * 2.0**-32, dtype)


def _bits(shape: Any, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=_unsigned(key), counter=_unsigned(counter), alg=_PHILOX, dtype=dtype
    )


def _unsigned(words: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(words, tf.uint64)


def _is_dropout(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Dropout) and any(
        type(layer).call is kind.call
        for kind in (keras.layers.Dropout, keras.layers.SpatialDropout1D)
    )


def _dropout(layer: keras.layers.Dropout, inputs: Any, training: bool = False) -> Any:
    if not training or not 0 < layer.rate < 1 or not isinstance(inputs, tf.Tensor):
        return type(layer).call(layer, inputs, training=training)
    sizes = [size or tf.shape(inputs)[axis] for axis, size in enumerate(inputs.shape)]
    spatial = hasattr(layer, "_get_noise_shape")
    wanted = (layer._get_noise_shape(inputs) if spatial else layer.noise_shape) or [None] * len(
        sizes
    )
    shape = [own if size is None else size for size, own in zip(wanted, sizes[-len(wanted) :])]
    shared = not spatial and (len(wanted) < len(sizes) or wanted[0] == 1)
    kept = uniform(layer.seed_generator, shape, inputs.dtype, shared) >= layer.rate
    outputs = tf.where(kept, inputs * (1 / (1 - layer.rate)), tf.zeros([], inputs.dtype))
    outputs.set_shape(inputs.shape)
    return outputs


def _global_moments(
    group: ReplicaGroup, layer: Any, inputs: tf.Tensor, mask: Any
) -> tuple[Any, Any]:
    """The mean and variance over the real rows of all replicas, in one reduction.

    Each example's own are joined in float64, so that not even their rounding depends on how the
    batch is divided, and the squares of large means do not swallow the variance.
    """
    axes = [axis for axis in layer._reduction_axes if axis]

    def total(values: tf.Tensor) -> tf.Tensor:
        kept = values if mask is None else tf.where(mask, values, tf.zeros_like(values))
        return tf.reduce_sum(kept, axes, keepdims=True)

    mask = None if mask is None else tf.cast(mask, tf.bool)[..., None]
    sums = total(inputs)
    if mask is None:
        counts = tf.ones_like(sums) * tf.cast(tf.size(inputs) // tf.size(sums), sums.dtype)
    else:
        counts = total(tf.ones_like(inputs))
    means = tf.math.divide_no_nan(sums, counts)
    spreads = total(tf.math.squared_difference(inputs, tf.stop_gradient(means)))
    counts, means, spreads = (tf.cast(t, tf.float64) for t in (counts, means, spreads))
    parts = tf.stack([counts, counts * means, spreads + counts * tf.square(means)])
    sums = tf.reshape(tf.reduce_sum(parts, 1), [3, inputs.shape[layer.axis]])
    if (batch := current_batch()) and batch.real is not None:
        sums = group.all_sum(tf.where(batch.real, sums, tf.zeros_like(sums)))
    mean, squares = tf.unstack(tf.math.divide_no_nan(sums[1:], sums[0]))
    variance = tf.nn.relu(squares - tf.square(mean))
    # Where every replica has only a stand-in row, the moving statistics stay where they are.
    mean = tf.where(sums[0] > 0, mean, tf.cast(layer.moving_mean, tf.float64))
    variance = tf.where(sums[0] > 0, variance, tf.cast(layer.moving_variance, tf.float64))
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
