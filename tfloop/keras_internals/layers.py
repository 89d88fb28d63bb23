"""Looks into Keras's layers, and changes them for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """Returns the model and every layer in it, at any depth."""
    return model._flatten_layers()


def own_trainable_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that a layer made as trainable, without those of the layers in it."""
    return layer._trainable_variables


@contextlib.contextmanager
def with_attributes(owner: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes of a layer or variable for a while, unseen by Keras's tracking."""
    current = vars(owner)
    before = {name: current[name] for name in attributes if name in current}
    current.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del current[name]
        current.update(before)
