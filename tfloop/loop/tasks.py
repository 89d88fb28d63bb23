"""Tasks: a per-example loss with its metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.errors import InputError, log
from tfloop.metrics import cloning, counts, shapes
from tfloop.metrics.auc import AUC
from tfloop.metrics.running import RunningFigures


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
        if (
            tf.is_tensor(y)
            and tf.is_tensor(outputs)
            and y.shape.rank == 1 == outputs.shape.rank - 1
        ):
            y = y[:, None] if outputs.shape[1] == 1 else y
        return y, outputs

    def _weighted(self, y: Any, outputs: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """For each example, its weighted loss and what it adds to the divisor."""
        losses = tf.cast(self.loss(y, outputs), tf.float32)
        if not losses.shape.rank:
            raise InputError("The loss must give one value per example, not their mean or sum.")
        losses = tf.reduce_mean(_times(losses, weight), list(range(1, losses.shape.rank)))
        return losses, tf.ones_like(losses)

    def _bad_labels(self, y: Any, outputs: Any) -> tf.Tensor:
        return tf.constant(False)

    def _label_rule(self) -> str:
        return ""

    def _description(self) -> dict[str, Any]:
        """The keywords with which the later commands make this task again."""
        return {}


def _times(losses: tf.Tensor, weight: Any) -> tf.Tensor:
    if weight is None:
        return losses
    weight = tf.cast(weight, tf.float32)
    if weight.shape.rank == losses.shape.rank + 1 and weight.shape[-1] == 1:
        weight = weight[..., 0]
    if weight.shape.rank > losses.shape.rank:
        raise InputError(f"Weights of shape {weight.shape} do not fit losses of {losses.shape}.")
    return losses * weight[(..., *[None] * (losses.shape.rank - weight.shape.rank))]


class _BuiltIn(Task):
    """What the built-in tasks share: the user's own loss and metrics, and their checks."""

    _activation = "Softmax"

    def __init__(
        self, from_logits: bool, loss: Any, metrics: Sequence[Any] | None, label_smoothing: float
    ) -> None:
        if not 0 <= label_smoothing < 1:
            raise InputError(f"label_smoothing must be from 0 to below 1, not {label_smoothing}.")
        if loss is not None and label_smoothing:
            raise InputError("label_smoothing is for the built-in loss. Give it to your own loss.")
        self.from_logits, self._smoothing = from_logits, label_smoothing
        self._user_loss = None if loss is None else self._per_example(loss)
        self._user_metrics = None if metrics is None else [self._as_metric(m) for m in metrics]

    def make_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        if self._user_metrics is None:
            return self._default_metrics(training)
        return [cloning.clone(metric, training) for metric in self._user_metrics]

    def _default_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        raise NotImplementedError

    def _per_example(self, loss: Any) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
        loss = keras.losses.get(loss)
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

    def _as_metric(self, metric: Any) -> keras.metrics.Metric:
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


class _Classes(_BuiltIn):
    """A task with a fixed number of classes."""

    def __init__(
        self,
        num_classes: int,
        *,
        from_logits: bool = True,
        loss: Any = None,
        metrics: Sequence[Any] | None = None,
        class_weights: Sequence[float] | Mapping[int, float] | None = None,
        label_smoothing: float = 0.0,
        auc_capacity: int | None = None,
    ) -> None:
        super().__init__(from_logits, loss, metrics, label_smoothing)
        if num_classes < (2 if self._kind == "multiclass" else 1):
            raise InputError(f"num_classes={num_classes} is too few for {type(self).__name__}.")
        if loss is not None and class_weights is not None:
            raise InputError("class_weights is for the built-in loss. Use example weights instead.")
        self.num_classes, self._auc_capacity = num_classes, auc_capacity
        self._class_weights = _weights(class_weights, 2 if self._kind == "binary" else num_classes)

    def _default_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        exclusive = self._kind == "multiclass"
        if training and not exclusive:
            return [RunningFigures(self.num_classes, self.from_logits)]
        threshold = None if exclusive else 0.0 if self.from_logits else 0.5
        return [
            AUC(
                self.num_classes,
                from_logits=self.from_logits,
                softmax=exclusive,
                capacity=0 if training else self._auc_capacity,
                micro=not training,
            ),
            counts.Decisions(self.num_classes, threshold),
        ]

    def _align(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        width = self.num_classes
        if not tf.is_tensor(outputs):
            raise InputError(f"The model must return one tensor for {type(self).__name__}.")
        if width == 1 and outputs.shape.rank == 1:
            outputs = outputs[:, None]
        if not outputs.shape.is_compatible_with([None, width]):
            raise InputError(
                f"The model's output has shape {outputs.shape}, but the labels need (batch, "
                f"{width}). End the model in Dense({width}), after pooling any time axis."
            )
        if y is not None:
            if not tf.is_tensor(y) or y.dtype == tf.string:
                raise InputError("The labels must be one tensor of numbers.")
            y = y[:, None] if width == 1 and y.shape.rank == 1 else y
            indices = self._kind == "multiclass" and shapes.is_index(y, width)
            if not y.shape.is_compatible_with([None, width]) and not (indices and y.shape.rank < 3):
                raise InputError(f"The labels have shape {y.shape}. {self._label_rule()}")
        return y, outputs

    def _bad_labels(self, y: Any, outputs: Any) -> tf.Tensor:
        values = tf.cast(y, tf.float32)
        if shapes.is_index(y, self.num_classes):
            return (values < 0) | (values >= self.num_classes) | (values > tf.floor(values))
        # A user's own loss may take other targets, as hinge loss does.
        return (values < 0) | (values > 1.001) if self._user_loss is None else tf.constant(False)

    def _description(self) -> dict[str, Any]:
        weights = None if self._class_weights is None else self._class_weights.tolist()
        return {
            "from_logits": self.from_logits,
            "label_smoothing": self._smoothing,
            "class_weights": weights,
        }

    def _label_rule(self) -> str:
        return f"{type(self).__name__} takes rows of {self.num_classes} value(s) from 0 to 1."


def _weights(weights: Any, count: int) -> np.ndarray | None:
    if weights is None:
        return None
    if isinstance(weights, Mapping) and set(weights) <= set(range(count)):
        weights = [weights.get(i, 1.0) for i in range(count)]
    if isinstance(weights, Mapping) or np.shape(weights) != (count,) or min(weights) < 0:
        raise InputError(
            f"class_weights needs a weight, not negative, for each of {count} classes."
        )
    return np.asarray(weights, np.float32)


class MultiLabel(_Classes):
    """Any number of classes per example: sigmoid cross-entropy, averaged over the labels.

    Args:
        num_classes: The width of the outputs and of the multi-hot or soft labels.
        from_logits: False if the model ends in a sigmoid.
        loss: A Keras loss or a function `(y, outputs)`, in place of the built-in one.
        metrics: Keras metrics, in place of the built-in ones. They get the model's outputs.
        class_weights: For each class, a factor on the loss of its positives.
        label_smoothing: Moves the labels this far towards one half.
        auc_capacity: How many validation examples get exact AUCs; see `metrics.AUC`.
    """

    _kind, _activation = "multilabel", "Sigmoid"

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        y, outputs = self._align(tf.convert_to_tensor(y), tf.convert_to_tensor(outputs))
        if self._user_loss:
            return self._user_loss(y, outputs)
        y = tf.cast(y, tf.float32)
        if not self.from_logits:
            p = tf.clip_by_value(outputs, keras.config.epsilon(), 1 - keras.config.epsilon())
            outputs = tf.math.log(p) - tf.math.log1p(-p)
        targets = y * (1 - self._smoothing) + self._smoothing / 2 if self._smoothing else y
        if self._class_weights is None:
            return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, outputs), 1)
        negative, positive = (
            self._class_weights if self._kind == "binary" else (1, self._class_weights)
        )
        losses = positive * targets * tf.nn.softplus(-outputs)
        return tf.reduce_mean(losses + negative * (1 - targets) * tf.nn.softplus(outputs), 1)


class Binary(MultiLabel):
    """Yes or no: one output, and labels of shape (batch,) or (batch, 1).

    It takes `MultiLabel`'s keywords; `class_weights` is (negative, positive).
    """

    _kind = "binary"

    def __init__(self, **keywords: Any) -> None:
        super().__init__(1, **keywords)


class MultiClass(_Classes):
    """One class per example: softmax cross-entropy, on class indices or one-hot or soft rows.

    It takes `MultiLabel`'s keywords. An example weighs as its class does, and smoothing moves the
    labels towards the uniform distribution.
    """

    _kind = "multiclass"

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        if self._user_loss:
            return self._user_loss(y, outputs)
        y = shapes.label_rows(y, self.num_classes)
        targets = y * (1 - self._smoothing) + self._smoothing / self.num_classes
        log_p = counts.log_probabilities(outputs, self.from_logits)
        losses = -tf.reduce_sum(tf.math.multiply_no_nan(log_p, targets), 1)
        if self._class_weights is None:
            return losses
        return losses * tf.reduce_sum(y * self._class_weights, 1)

    def _label_rule(self) -> str:
        return (
            f"MultiClass takes class indices from 0 to {self.num_classes - 1}, or rows of "
            f"{self.num_classes} values from 0 to 1."
        )


class TokenPrediction(_BuiltIn):
    """Cross-entropy over sequences, averaged over the real tokens of the global batch.

    Labels are token ids (batch, length), outputs (batch, length, vocabulary). A weight is per
    example or per token. `loss` gives a value per token.
    """

    def __init__(
        self,
        pad_id: int,
        *,
        from_logits: bool = True,
        loss: Any = None,
        metrics: Sequence[Any] | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(from_logits, loss, metrics, label_smoothing)
        self.pad_id = pad_id

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        y = tf.cast(y, tf.int64)
        if self._user_loss:
            losses = self._user_loss(tf.maximum(y, 0), outputs)
        else:
            log_p = counts.log_probabilities(outputs, self.from_logits)
            losses = counts.surprise(y, log_p)
            if self._smoothing:
                losses += self._smoothing * (-tf.reduce_mean(log_p, -1) - losses)
        return tf.where(y != self.pad_id, losses, 0.0)

    def _default_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        return [counts.Tokens(self.pad_id, self.from_logits)]

    def _align(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        if y is not None and not outputs.shape[:-1].is_compatible_with(y.shape):
            raise InputError(f"The model's output has shape {outputs.shape}. {self._label_rule()}")
        return y, outputs

    def _real(self, y: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(y, tf.int64) != self.pad_id, tf.float32)

    def _weighted(self, y: Any, outputs: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        losses = _times(self.loss(y, outputs), weight)
        sums = (tf.reduce_sum(t, list(range(1, t.shape.rank))) for t in (losses, self._real(y)))
        return next(sums), next(sums)

    def _bad_labels(self, y: Any, outputs: Any) -> tf.Tensor:
        y = tf.cast(y, tf.int64)
        return ((y < 0) | (y >= tf.shape(outputs, tf.int64)[-1])) & (y != self.pad_id)

    def _label_rule(self) -> str:
        return (
            "TokenPrediction takes outputs (batch, length, vocabulary), and token ids (batch, "
            "length) that are inside the vocabulary."
        )
