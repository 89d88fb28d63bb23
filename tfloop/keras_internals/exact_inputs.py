"""Keeps mixed precision from rounding the samples on their way to a front end."""

import keras

from tfloop.keras_internals.layers import layers_of


class NeedsExactInputs:
    """Marks a layer whose inputs must not be rounded to half precision."""


def keep_inputs_exact(model: keras.Layer) -> None:
    """Stops the layers that hold such a layer from rounding their inputs."""
    for layer in layers_of(model):
        if any(isinstance(inner, NeedsExactInputs) for inner in layers_of(layer)):
            layer.autocast = False
