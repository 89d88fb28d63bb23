"""A trained model as one graph, from whole clips to their probabilities."""

from typing import Any

import keras
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.spec import DataSpec
from tfloop.keras_internals.layers import layers_of
from tfloop.loop.steps.blocks import forward
from tfloop.tasks import Task


def serving_module(model: keras.Model, task: Task, spec: Any) -> tf.Module:
    """A module whose `serve` gives a task's scores.

    For a `DataSpec` it takes clips, which it windows and pools as `predict` does. For tensor specs
    it takes the model's own inputs.
    """

    def scores(inputs: Any) -> Any:
        outputs = forward(task, model, Batch(inputs), False)
        if not tf.is_tensor(outputs):
            return task.to_scores(outputs)
        return task.to_scores(outputs[:, None] if outputs.shape.rank == 1 else outputs)

    def of_clips(audio: tf.Tensor) -> tf.Tensor:
        cuts = _windows(audio, spec)
        rows = scores(tf.reshape(cuts, [-1, *spec.input_shape]))
        rows = tf.reshape(rows, [-1, tf.shape(cuts)[1], rows.shape[-1]])
        return task.finish_pooling(
            (tf.reduce_max if spec.pooling == "max" else tf.reduce_mean)(rows, 1)
        )

    serve: Any = scores
    signature = spec
    if isinstance(spec, DataSpec):
        serve, signature = (
            of_clips,
            tf.TensorSpec([None, None, *spec.input_shape[1:]], name="audio"),
        )
    module = tf.Module()
    module.serve = tf.function(serve, input_signature=[signature], autograph=False)
    module.weights = [variable.value for variable in model.variables]
    module.tables = [
        part.lookup_table for part in layers_of(model) if hasattr(part, "lookup_table")
    ]
    return module


def _windows(audio: tf.Tensor, spec: DataSpec) -> tf.Tensor:
    """(batch, windows, window, ...), with no branch, which LiteRT's built-in ops lack."""
    length, window = tf.shape(audio)[1], spec.window
    spare = tf.maximum(length - window, 0)
    if spec.pooling == "center":
        starts = (spare // 2)[None]
    else:
        starts = tf.minimum(tf.range((spare + spec.hop - 1) // spec.hop + 1) * spec.hop, spare)
    places = starts[:, None] + tf.range(window)
    if spec.schema.bins:
        return tf.gather(audio, places % length, axis=1)
    lacking = tf.maximum(window - length, 0)
    return tf.gather(
        tf.pad(audio, [[0, 0], [lacking - lacking // 2, lacking // 2]]), places, axis=1
    )
