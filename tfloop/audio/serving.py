"""A trained model as one graph, from whole clips to their probabilities."""

import keras
import tensorflow as tf

from tfloop.data.spec import DataSpec
from tfloop.tasks import Task


def serving_module(model: keras.Model, task: Task, spec: DataSpec) -> tf.Module:
    """A module whose `serve` windows and pools as `tfloop.data.windows` and the loop do."""
    bins = spec.input_shape[1:]

    @tf.function(
        input_signature=[tf.TensorSpec([None, None, *bins], name="audio")], autograph=False
    )
    def serve(audio: tf.Tensor) -> tf.Tensor:
        cuts = _windows(audio, spec)
        outputs = model(tf.reshape(cuts, [-1, *spec.input_shape]), training=False)
        scores = tf.reshape(tf.cast(outputs, tf.float32), [-1, tf.shape(cuts)[1], task.num_classes])  # type: ignore[attr-defined]
        scores = task.to_scores(scores)
        pooled = (tf.reduce_max if spec.pooling == "max" else tf.reduce_mean)(scores, 1)
        return task.finish_pooling(pooled)

    module = tf.Module()
    module.weights, module.serve = [variable.value for variable in model.variables], serve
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
