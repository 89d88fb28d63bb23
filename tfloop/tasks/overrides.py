"""What the built-in tasks share: the user's own loss and metrics, and their checks."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfloop.errors import InputError, log
from tfloop.metrics import cloning
from tfloop.tasks.base import Task


class Overrides:
    def __init__(
        self, from_logits: bool, loss: Any, metrics: Sequence[Any] | None, label_smoothing: float
    ) -> None:
        if not 0 <= label_smoothing < 1:
            raise InputError(f"label_smoothing must be from 0 to below 1, not {label_smoothing}.")
        if loss is not None and label_smoothing:
            raise InputError("label_smoothing is for the built-in loss. Give it to your own loss.")
        self.from_logits = from_logits
        self._given = None if loss is None else keras.losses.get(loss)
        self.loss = None if loss is None else self._per_example(self._given)
        self._metrics = None if metrics is None else [self._as_metric(m) for m in metrics]

    def make_metrics(self, training: bool, accuracy: Callable[[str], Any]) -> list[Any] | None:
        """Copies of the user's metrics, if any were given. `accuracy` makes the task's own."""
        return self._metrics and [
            accuracy(metric) if isinstance(metric, str) else cloning.clone(metric, training)
            for metric in self._metrics
        ]

    def by_label(self, task: Task, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """The user's loss for each label. Keras's losses average a last axis, so they get one."""
        losses = self.loss(y[..., None], outputs[..., None]) if self.loss else None
        if losses is None or not type(task).loss.__module__.startswith("tfloop."):
            losses = task.loss(y, outputs)
        losses = losses[..., 0] if losses.shape.rank == 3 else losses
        if losses.shape[1:] != y.shape[1:]:
            raise InputError(
                "With unknown labels or a weight per label, the loss must give a value for each "
                f"label, of shape {y.shape}, not {losses.shape}."
            )
        return losses

    def stored_loss(self, task: Task) -> Any:
        """None for the built-in loss, the config of one of Keras's, or else a name."""
        if not type(task).loss.__module__.startswith("tfloop."):
            return type(task).__qualname__
        if (loss := self._given) is None:
            return None
        parts = loss, getattr(loss, "fn", loss)
        if all(getattr(part, "__module__", "").startswith("keras.") for part in parts):
            return json.loads(json.dumps(keras.losses.serialize(loss), default=list))
        return getattr(loss, "__name__", type(loss).__name__)

    def _per_example(self, loss: Any) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
        is_object = isinstance(loss, keras.losses.Loss)
        takes = getattr(loss, "from_logits", None)
        if not is_object and getattr(loss, "__module__", "").startswith("keras"):
            takes = False if "crossentropy" in loss.__name__ else None
        if takes not in (None, self.from_logits):
            raise InputError(
                f"The loss has from_logits={takes}, but the task has from_logits="
                f"{self.from_logits}. Give a loss object that agrees with the task."
            )
        # `call` comes before Keras's reduction, which weighs uneven replica batches wrongly.
        function = loss.call if is_object else loss
        return lambda y, outputs: function(tf.cast(y, tf.float32), outputs)

    def _as_metric(self, metric: Any) -> keras.metrics.Metric | str:
        # As in `compile`, the word means the task's accuracy. Keras's class tests for equality.
        if isinstance(metric, str) and metric.lower() in ("accuracy", "acc"):
            return metric
        metric = keras.metrics.get(metric)
        if not isinstance(metric, keras.metrics.Metric):
            return keras.metrics.MeanMetricWrapper(metric, name=metric.__name__)
        config = metric.get_config()
        wants_probabilities = config.get("from_logits") is False or config.get("threshold") == 0.5
        if self.from_logits and (wants_probabilities or config.get("thresholds", 0) is None):
            log.warning(
                f"The metric {metric.name} expects probabilities, but gets the model's logits. "
                "Give it from_logits=True or a threshold of 0."
            )
        return metric
