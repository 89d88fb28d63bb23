"""What the loop asks of any task."""

from typing import Any

import keras
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.tasks import alignment, unknown


class Task:
    """The base for any task. Its methods are traced into the graph, on each replica."""

    label_kind: str | None = None  # How `TFRecords` are read for it; see the flag `task`.
    label_rule = ""  # Which labels it takes, for error messages.
    ignore_label: float | None = None  # A label of this value is unknown.

    def forward(self, model: keras.Model, x: Any, training: bool) -> Any:
        """The model's outputs for a batch."""
        return model(x, training=training)

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        """The loss of each example, shape (batch,). Further axes are averaged."""
        raise NotImplementedError("A Task needs a `loss(y, outputs)` method.")

    def make_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        """New Keras metrics, to be updated with `(y, outputs)`. Called in the strategy's scope."""
        return []

    def align_labels(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        """Labels and outputs in shapes that cannot broadcast against each other by mistake."""
        chosen = vars(self).setdefault("_alignments", {})
        ranks = str(
            [leaf.shape.rank for leaf in tf.nest.flatten((y, outputs)) if tf.is_tensor(leaf)]
        )
        if ranks not in chosen:
            chosen[ranks] = alignment.choose(self.loss, y, outputs)
        return alignment.flipped(y, chosen[ranks]), outputs

    def weighted_losses(self, y: Any, outputs: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """For each example, its weighted loss and what it adds to the divisor."""
        mask = self.known_labels(y)
        losses = tf.cast(self.loss(unknown.zeroed(y, mask), outputs), tf.float32)
        if not losses.shape.rank:
            raise InputError("The loss must give one value per example, not their mean or sum.")
        losses = tf.reduce_mean(weighed(losses, weight), list(range(1, losses.shape.rank)))
        if mask is None:
            return losses, tf.ones_like(losses)
        whole = tf.reduce_all(mask, 1)
        return tf.where(whole, losses, 0.0), tf.cast(whole, tf.float32)

    def loss_units(self, y: Any) -> tf.Tensor | None:
        """What each example adds to the loss's divisor, if that is not one.

        It is the second result of `weighted_losses`, which `MultiTask` needs before the outputs.
        """
        mask = self.known_labels(y)
        return None if mask is None else tf.cast(tf.reduce_all(mask, 1), tf.float32)

    def known_labels(self, y: Any) -> tf.Tensor | None:
        """bool (batch, labels), or (batch, 1) for whole examples; None if all are known."""
        mark = self.ignore_label
        # A user's task with labels of its own kind may handle an attribute of that name itself.
        if mark is None or not (self.label_kind or mark != mark):
            return None
        return unknown.known(y, mark)

    def metric_inputs(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        """What the metrics are updated with, if it is not all that the loss gets."""
        return y, outputs

    def invalid_labels(self, y: Any, outputs: Any) -> tf.Tensor:
        """True where a label breaks `label_rule`. That ends the run at the next log interval."""
        return tf.constant(False)

    def to_scores(self, outputs: tf.Tensor) -> tf.Tensor:
        """Outputs as what is pooled over a clip's windows, and what `predict` writes."""
        return outputs

    def finish_pooling(self, scores: tf.Tensor) -> tf.Tensor:
        """A clip's scores, from the mean or the maximum of its windows'."""
        return scores

    def from_scores(self, scores: tf.Tensor) -> tf.Tensor:
        """The reverse of `to_scores`."""
        return scores

    def stored_config(self) -> dict[str, Any]:
        """The keywords with which the later commands make this task again.

        A `loss` that is text only names code of the user's, which cannot be stored.
        """
        return {"loss": type(self).__qualname__}


class Labelwise(Task):
    """A task whose loss is a mean over labels, each of which may be weighted or unknown."""

    def label_losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """The loss of each label, shape (batch, labels)."""
        raise NotImplementedError

    def weighted_losses(self, y: Any, outputs: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        mask = self.known_labels(y)
        by_label = weight is not None and weight.shape[1:] == y.shape[1:]
        if y.shape[1] == 1 or (mask is None and not by_label):
            return super().weighted_losses(y, outputs, weight)
        losses = weighed(
            tf.cast(self.label_losses(unknown.zeroed(y, mask), outputs), tf.float32), weight
        )
        losses = tf.reduce_mean(losses if mask is None else tf.where(mask, losses, 0.0), 1)
        return losses, tf.ones_like(losses) if mask is None else unknown.share(mask)

    def loss_units(self, y: Any) -> tf.Tensor | None:
        mask = self.known_labels(y)
        return None if mask is None else unknown.share(mask)


def built_in_base(task: Task) -> str:
    """The name of the nearest public class of tfloop's that a task derives from."""
    ours = (base for base in type(task).__mro__ if base.__module__.startswith("tfloop.tasks."))
    return next(b.__name__ for b in ours if b is not Labelwise and b.__name__[0] != "_")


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
