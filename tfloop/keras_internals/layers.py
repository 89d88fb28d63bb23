"""Looks into Keras's layers, and patches them inside `with` blocks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

# Takes a batch's inputs and their mask, if there is one. Returns their mean and variance.
Moments = Callable[[tf.Tensor, Any], tuple[tf.Tensor, tf.Tensor]]


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """Returns the model and every layer in it, at any depth."""
    return model._flatten_layers()


def own_trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that a layer made as trainable, without those of the layers in it."""
    return layer._trainable_variables


def own_non_trainable_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the variables that a layer made as not trainable, without those of its layers."""
    return layer._non_trainable_variables


def has_seed_generator(layer: keras.Layer) -> bool:
    """Tells whether the layer itself holds a generator of random seeds."""
    return bool(layer._seed_generators)


def input_count(model: keras.Layer) -> int:
    """Returns how many input tensors a functional model takes, and 1 for any other model."""
    inputs = getattr(model, "_inputs", None)
    return len(inputs) if inputs else 1


def reduction_axes(layer: keras.layers.BatchNormalization) -> list[int]:
    """Returns the axes over which a built layer takes its mean and variance."""
    return layer._reduction_axes


def spatial_noise_shape(
    layer: keras.layers.Dropout, inputs: tf.Tensor
) -> Sequence[int | None] | None:
    """Returns the shape of a spatial dropout's mask for `inputs`, or None for plain dropout."""
    if not hasattr(layer, "_get_noise_shape"):
        return None
    return layer._get_noise_shape(inputs)


@contextlib.contextmanager
def temporary_attributes(owner: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes of a layer or variable inside the `with` block, unseen by Keras."""
    current = vars(owner)
    before = {name: current[name] for name in attributes if name in current}
    current.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del current[name]
        current.update(before)


@contextlib.contextmanager
def not_trainable(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Freezes some layers and their own weights inside the `with` block, but not sublayers.

    Unlike setting `trainable`, this leaves every flag as it was afterwards.
    """
    weights = [weight for layer in layers for weight in own_trainable_weights(layer)]
    with contextlib.ExitStack() as stack:
        for part in (*layers, *weights):
            stack.enter_context(temporary_attributes(part, _trainable=False))
        yield


def synchronized_by(
    layer: keras.layers.BatchNormalization, moments: Moments
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a layer is synchronized, with statistics from `moments`."""
    return temporary_attributes(layer, _moments=moments, synchronized=True)
