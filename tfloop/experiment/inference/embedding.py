"""What a stored model's classifier takes: each clip's embedding."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of, with_attributes
from tfloop.tasks import Task


class ClassifierInputs(Task):
    """Gives, in place of a task's outputs, the inputs of the last layer with a kernel.

    That layer is found by watching the forward pass, so that a subclassed model serves too.
    """

    def __init__(self, task: Task) -> None:
        self._task = task

    def forward(self, model: keras.Model, x: Any, training: bool) -> Any:
        seen: list[Any] = []

        def watched(call: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
            seen[:] = [inputs]
            return call(inputs, *arguments, **keywords)

        with contextlib.ExitStack() as stack:
            for layer in filter(_may_classify, layers_of(model)):
                call = functools.partial(watched, layer.call)
                stack.enter_context(with_attributes(layer, call=call))
            self._task.forward(model, x, training)
        if not seen:
            raise InputError(
                "The model has no dense or convolutional layer at its end, whose inputs would be "
                "the embedding."
            )
        inputs = tf.cast(seen[0], tf.float32)
        return tf.reduce_mean(inputs, list(range(1, inputs.shape.rank - 1)))


def _may_classify(layer: keras.Layer) -> bool:
    kinds = keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Conv1D, keras.layers.Conv2D
    return isinstance(layer, kinds)
