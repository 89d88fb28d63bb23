"""The tasks that give each example one class or several."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.loop.tasks.built_in import BuiltIn
from tfloop.metrics import counts, shapes
from tfloop.metrics.auc import AUC
from tfloop.metrics.running import RunningFigures


class _Classes(BuiltIn):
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
        return [
            AUC(
                self.num_classes,
                from_logits=self.from_logits,
                softmax=exclusive,
                capacity=0 if training else self._auc_capacity,
                micro=not training,
            ),
            counts.Decisions(self.num_classes, self._threshold()),
        ]

    def _accuracy(self, name: str) -> keras.metrics.Metric:
        return counts.Accuracy(self.num_classes, self._threshold(), name)

    def _threshold(self) -> float | None:
        return None if self._kind == "multiclass" else 0.0 if self.from_logits else 0.5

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
            **super()._description(),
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

    _kind = "multilabel"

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

    def __init__(
        self,
        *,
        from_logits: bool = True,
        loss: Any = None,
        metrics: Sequence[Any] | None = None,
        class_weights: Sequence[float] | Mapping[int, float] | None = None,
        label_smoothing: float = 0.0,
        auc_capacity: int | None = None,
    ) -> None:
        super().__init__(
            1,
            from_logits=from_logits,
            loss=loss,
            metrics=metrics,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            auc_capacity=auc_capacity,
        )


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
