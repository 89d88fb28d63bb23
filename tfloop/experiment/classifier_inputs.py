"""Finds a model's embedding of a window: the inputs of its last, classifying layer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of, temporary_attributes
from tfloop.tasks import Task

_CLASSIFYING_LAYERS = (
    keras.layers.Dense,
    keras.layers.EinsumDense,
    keras.layers.Conv1D,
    keras.layers.Conv2D,
)


class ClassifierInputs(Task):
    """A task whose `forward` returns the inputs of the model's last dense or convolutional layer.

    That layer is found by recording the layers' calls in the wrapped task's forward pass, which
    also works for a subclassed model. Any axes between the batch and the channels are averaged.
    """

    def __init__(self, task: Task) -> None:
        self._task = task

    def forward(self, model: keras.Model, x: Any, training: bool) -> tf.Tensor:
        inputs_seen: list[tf.Tensor] = []

        def record_and_call(
            call: Callable[..., Any], inputs: tf.Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            inputs_seen.append(inputs)
            return call(inputs, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            for layer in layers_of(model):
                if isinstance(layer, _CLASSIFYING_LAYERS):
                    recording_call = functools.partial(record_and_call, layer.call)
                    stack.enter_context(temporary_attributes(layer, call=recording_call))
            self._task.forward(model, x, training)
        if not inputs_seen:
            raise InputError(
                "The model has no dense or convolutional layer at its end, whose inputs would be "
                "the embedding."
            )
        embeddings = tf.cast(inputs_seen[-1], tf.float32)
        middle_axes = list(range(1, embeddings.shape.rank - 1))
        return tf.reduce_mean(embeddings, middle_axes)
