"""What the loop asks of any task."""

from typing import Any

import keras
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.loop.tasks import alignment


class Task:
    """The base for any task. Its methods are traced into the graph, on each replica."""

    def forward(self, model: keras.Model, x: Any, training: bool) -> Any:
        """The model's outputs for a batch."""
        return model(x, training=training)

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        """The loss of each example, shape (batch,). Further axes are averaged."""
        raise NotImplementedError("A Task needs a `loss(y, outputs)` method.")

    def make_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        """New Keras metrics, to be updated with `(y, outputs)`. Called in the strategy's scope."""
        return []

    # What follows is for the loop, and for the built-in tasks.

    _kind: str | None = None

    def _align(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        """Labels and outputs in shapes that cannot broadcast against each other by mistake."""
        chosen = vars(self).setdefault("_alignments", {})
        ranks = str(
            [leaf.shape.rank for leaf in tf.nest.flatten((y, outputs)) if tf.is_tensor(leaf)]
        )
        if ranks not in chosen:
            chosen[ranks] = alignment.choose(self.loss, y, outputs)
        return alignment.flipped(y, chosen[ranks]), outputs

    def _weighted(self, y: Any, outputs: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """For each example, its weighted loss and what it adds to the divisor."""
        losses = tf.cast(self.loss(y, outputs), tf.float32)
        if not losses.shape.rank:
            raise InputError("The loss must give one value per example, not their mean or sum.")
        losses = tf.reduce_mean(weighed(losses, weight), list(range(1, losses.shape.rank)))
        return losses, tf.ones_like(losses)

    def _bad_labels(self, y: Any, outputs: Any) -> tf.Tensor:
        return tf.constant(False)

    def _label_rule(self) -> str:
        return ""

    def _description(self) -> dict[str, Any]:
        """The keywords with which the later commands make this task again.

        A `loss` that is text only names code of the user's, which cannot be stored.
        """
        return {"loss": type(self).__qualname__}


def weighed(losses: tf.Tensor, weight: Any) -> tf.Tensor:
    """Losses times weights, which line up with their first axes."""
    if weight is None:
        return losses
    weight = tf.cast(weight, tf.float32)
    if weight.shape.rank == losses.shape.rank + 1 and weight.shape[-1] == 1:
        weight = weight[..., 0]
    if weight.shape.rank > losses.shape.rank:
        raise InputError(f"Weights of shape {weight.shape} do not fit losses of {losses.shape}.")
    return losses * weight[(..., *[None] * (losses.shape.rank - weight.shape.rank))]
