"""The task that gives each place in a sequence a token."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.metrics import counts
from tfloop.tasks.base import Task, weighed
from tfloop.tasks.overrides import Overrides


class TokenPrediction(Task):
    """Cross-entropy over sequences, averaged over the real tokens of the global batch.

    Labels are token ids (batch, length), outputs (batch, length, vocabulary). A weight is per
    example or per token.

    Args:
        pad_id: The label of padding, which counts in nothing.
        from_logits: False if the model ends in a softmax.
        loss: In place of the built-in one; it gives a value per token.
        metrics: Keras metrics, in place of perplexity and accuracy.
        label_smoothing: Moves the labels this far towards the uniform distribution.
    """

    label_rule = (
        "TokenPrediction takes outputs (batch, length, vocabulary), and token ids (batch, length) "
        "that are inside the vocabulary."
    )

    def __init__(
        self,
        pad_id: int,
        *,
        from_logits: bool = True,
        loss: Any = None,
        metrics: Sequence[Any] | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        self._own = Overrides(from_logits, loss, metrics, label_smoothing)
        self.from_logits, self._smoothing = from_logits, label_smoothing
        self.pad_id = pad_id

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        y = tf.cast(y, tf.int64)
        if self._own.loss:
            losses = self._own.loss(tf.maximum(y, 0), outputs)
        else:
            log_p = counts.log_probabilities(outputs, self.from_logits)
            losses = counts.surprise(y, log_p)
            if self._smoothing:
                losses += self._smoothing * (-tf.reduce_mean(log_p, -1) - losses)
        return tf.where(y != self.pad_id, losses, 0.0)

    def make_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        tokens = functools.partial(counts.Tokens, self.pad_id, self.from_logits)
        own = self._own.make_metrics(training, tokens)
        return [tokens()] if own is None else own

    def stored_config(self) -> dict[str, Any]:
        settings = {"from_logits": self.from_logits, "label_smoothing": float(self._smoothing)}
        return {"pad_id": int(self.pad_id), "loss": self._own.stored_loss(self), **settings}

    def align_labels(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        if y is not None and not outputs.shape[:-1].is_compatible_with(y.shape):
            raise InputError(f"The model's output has shape {outputs.shape}. {self.label_rule}")
        return y, outputs

    def _real(self, y: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(y, tf.int64) != self.pad_id, tf.float32)

    def loss_units(self, y: Any) -> tf.Tensor:
        return tf.reduce_sum(self._real(y), list(range(1, y.shape.rank)))

    def weighted_losses(self, y: Any, outputs: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        losses = weighed(self.loss(y, outputs), weight)
        return tf.reduce_sum(losses, list(range(1, losses.shape.rank))), self.loss_units(y)

    def invalid_labels(self, y: Any, outputs: Any) -> tf.Tensor:
        y = tf.cast(y, tf.int64)
        return ((y < 0) | (y >= tf.shape(outputs, tf.int64)[-1])) & (y != self.pad_id)
