"""The tasks that give each example one class or several."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.metrics import counts, shapes
from tfloop.metrics.auc import AUC, RunningFigures
from tfloop.tasks import unknown
from tfloop.tasks.base import Labelwise, Task
from tfloop.tasks.overrides import Overrides


class _Classes(Task):
    """A task with a fixed number of classes."""

    _exclusive = _weighs_negatives = False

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
        ignore_label: float | None = None,
    ) -> None:
        self._own = Overrides(from_logits, loss, metrics, label_smoothing)
        self.from_logits, self._smoothing = from_logits, label_smoothing
        if num_classes < (2 if self._exclusive else 1):
            raise InputError(f"num_classes={num_classes} is too few for {type(self).__name__}.")
        if loss is not None and class_weights is not None:
            raise InputError("class_weights is for the built-in loss. Use example weights instead.")
        rows = f"rows of {num_classes} value(s) from 0 to 1"
        indices = f"class indices from 0 to {num_classes - 1}, or " * self._exclusive
        self.label_rule = f"{type(self).__name__} takes {indices}{rows}."
        self.num_classes, self._auc_capacity = num_classes, auc_capacity
        self.ignore_label = unknown.checked(ignore_label)
        if self.ignore_label is None:
            self.label_rule += " If a value stands for unknown, give it as ignore_label."
        self._class_weights = _weights(class_weights, 2 if self._weighs_negatives else num_classes)

    def make_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        classes, logits = self.num_classes, self.from_logits
        threshold = None if self._exclusive else 0.0 if logits else 0.5
        own = self._own.make_metrics(
            training, functools.partial(counts.Accuracy, classes, threshold)
        )
        if own is not None:
            return own
        if training and not self._exclusive:
            return [RunningFigures(classes, logits)]
        room: Any = {"capacity": 0} if training else {"capacity": self._auc_capacity, "micro": True}
        auc = AUC(classes, from_logits=logits, softmax=self._exclusive, **room)
        return [auc, counts.Decisions(classes, threshold)]

    def align_labels(self, y: Any, outputs: Any) -> tuple[Any, Any]:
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
            indices = self._exclusive and shapes.is_index(y, width)
            if not y.shape.is_compatible_with([None, width]) and not (indices and y.shape.rank < 3):
                raise InputError(f"The labels have shape {y.shape}. {self.label_rule}")
        return y, outputs

    def invalid_labels(self, y: Any, outputs: Any) -> tf.Tensor:
        values = tf.cast(unknown.zeroed(y, self.known_labels(y)), tf.float32)
        if shapes.is_index(y, self.num_classes):
            return (values < 0) | (values >= self.num_classes) | (values > tf.floor(values))
        # A user's own loss may take other targets, as hinge loss does.
        return (values < 0) | (values > 1.001) if self._own.loss is None else tf.constant(False)

    def to_scores(self, outputs: tf.Tensor) -> tf.Tensor:
        if outputs.shape[-1] != self.num_classes:
            raise InputError(
                f"The model gives {outputs.shape[-1]} values a window, which cannot be pooled as "
                f"the scores of {self.num_classes} classes. tfloop.Task() pools them as they are."
            )
        activation = tf.nn.softmax if self._exclusive else tf.sigmoid
        return activation(outputs) if self.from_logits else outputs

    def from_scores(self, scores: tf.Tensor) -> tf.Tensor:
        if not self.from_logits:
            return scores
        scores = tf.clip_by_value(scores, 1e-300, 1 - 2.0**-53)
        return tf.math.log(scores) - (0.0 if self._exclusive else tf.math.log1p(-scores))

    def stored_config(self) -> dict[str, Any]:
        return {
            "num_classes": int(self.num_classes),
            "loss": self._own.stored_loss(self),
            "from_logits": self.from_logits,
            "ignore_label": unknown.stored(self.ignore_label),
            "label_smoothing": self._smoothing,
            "class_weights": None if self._class_weights is None else self._class_weights.tolist(),
        }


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


class MultiLabel(_Classes, Labelwise):
    """Any number of classes per example: sigmoid cross-entropy, averaged over the labels.

    A weight in the data is per example, or of the labels' shape.

    Args:
        num_classes: The width of the outputs and of the multi-hot or soft labels.
        from_logits: False if the model ends in a sigmoid.
        loss: A Keras loss or a function `(y, outputs)`, in place of the built-in one.
        metrics: Keras metrics, in place of the built-in ones. They get the model's outputs.
        class_weights: For each class, a factor on the loss of its positives.
        label_smoothing: Moves the labels this far towards one half.
        auc_capacity: How many validation examples get exact AUCs; see `metrics.AUC`.
        ignore_label: A label of this value, which may be NaN, counts in no loss and no metric.
    """

    label_kind = "multilabel"

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        y, outputs = self.align_labels(tf.convert_to_tensor(y), tf.convert_to_tensor(outputs))
        if self._own.loss:
            return self._own.loss(y, outputs)
        return tf.reduce_mean(self._cross_entropies(y, outputs), 1)

    def label_losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if self._own.loss or type(self).loss is not MultiLabel.loss:
            return self._own.by_label(self, y, outputs)
        return self._cross_entropies(y, outputs)

    def _cross_entropies(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        y = tf.cast(y, tf.float32)
        if not self.from_logits:
            p = tf.clip_by_value(outputs, keras.config.epsilon(), 1 - keras.config.epsilon())
            outputs = tf.math.log(p) - tf.math.log1p(-p)
        targets = y * (1 - self._smoothing) + self._smoothing / 2 if self._smoothing else y
        if self._class_weights is None:
            return tf.nn.sigmoid_cross_entropy_with_logits(targets, outputs)
        negative, positive = (
            self._class_weights if self._weighs_negatives else (1, self._class_weights)
        )
        losses = positive * targets * tf.nn.softplus(-outputs)
        return losses + negative * (1 - targets) * tf.nn.softplus(outputs)


class Binary(MultiLabel):
    """Yes or no: one output, and labels of shape (batch,) or (batch, 1).

    Args:
        from_logits, loss, metrics, label_smoothing, auc_capacity: As for `MultiLabel`.
        ignore_label: An example with this label counts in no loss and no metric.
        class_weights: Factors on the loss of (negative, positive) examples.
    """

    label_kind, _weighs_negatives = "binary", True

    def __init__(
        self,
        *,
        from_logits: bool = True,
        loss: Any = None,
        metrics: Sequence[Any] | None = None,
        class_weights: Sequence[float] | Mapping[int, float] | None = None,
        label_smoothing: float = 0.0,
        auc_capacity: int | None = None,
        ignore_label: float | None = None,
    ) -> None:
        super().__init__(
            1,
            from_logits=from_logits,
            loss=loss,
            metrics=metrics,
            class_weights=class_weights,
            label_smoothing=label_smoothing,
            auc_capacity=auc_capacity,
            ignore_label=ignore_label,
        )


class MultiClass(_Classes):
    """One class per example: softmax cross-entropy, on class indices or one-hot or soft rows.

    Args:
        num_classes, from_logits, loss, metrics, auc_capacity, ignore_label: As for `MultiLabel`.
        class_weights: For each class, a factor on the loss of its examples.
        label_smoothing: Moves the labels this far towards the uniform distribution.
    """

    label_kind, _exclusive = "multiclass", True

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        if self._own.loss:
            return self._own.loss(y, outputs)
        y = shapes.label_rows(y, self.num_classes)
        targets = y * (1 - self._smoothing) + self._smoothing / self.num_classes
        log_p = counts.log_probabilities(outputs, self.from_logits)
        losses = -tf.reduce_sum(tf.math.multiply_no_nan(log_p, targets), 1)
        if self._class_weights is None:
            return losses
        return losses * tf.reduce_sum(y * self._class_weights, 1)

    def known_labels(self, y: Any) -> tf.Tensor | None:
        mask = super().known_labels(y)
        return None if mask is None else tf.reduce_all(mask, 1, keepdims=True)

    def finish_pooling(self, scores: tf.Tensor) -> tf.Tensor:
        return scores / tf.reduce_sum(scores, -1, keepdims=True)  # Maxima need not add up to one.
