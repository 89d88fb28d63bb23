"""The task that gives each example one number or several."""

from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from tfloop import label_kinds
from tfloop.errors import InputError
from tfloop.metrics.residuals import Residuals
from tfloop.tasks import unknown
from tfloop.tasks.base import Labelwise
from tfloop.tasks.overrides import LossLike, MetricLike, Overrides
from tfloop.util.nested import Nested


class Regression(Labelwise):
    """The task for predicting measured values.

    The loss is the mean squared error. The metrics are `mae`, `rmse` and `r2`, each of which is a
    mean over the outputs.

    Args:
        num_outputs: The width of the outputs and of the labels. For 1, the shape (batch,) is
            accepted too.
        loss: A Keras loss or a function `(y, outputs)`, in place of the built-in loss.
        metrics: Keras metrics, in place of the built-in ones. They get the model's outputs.
        ignore_label: A label of this value, which may be NaN, counts in no loss and no metric.
    """

    label_kind = label_kinds.REGRESSION.name

    def __init__(
        self,
        num_outputs: int = 1,
        *,
        loss: LossLike | None = None,
        metrics: Sequence[MetricLike] | None = None,
        ignore_label: float | None = None,
    ) -> None:
        if num_outputs < 1:
            raise InputError(f"num_outputs must be at least 1, not {num_outputs}.")
        self._overrides = Overrides(loss, metrics, from_logits=False)
        self.num_outputs = int(num_outputs)
        self.num_classes = self.num_outputs  # The name under which any task's width is read.
        self.ignore_label = unknown.parse_ignore_label(ignore_label)

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        y, outputs = self.align_labels(tf.convert_to_tensor(y), tf.convert_to_tensor(outputs))
        if self._overrides.loss:
            return self._overrides.loss(y, outputs)
        return tf.reduce_mean(self.label_losses(y, outputs), axis=1)

    def label_losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        subclass_has_loss = type(self).loss is not Regression.loss
        if self._overrides.loss or subclass_has_loss:
            return self._overrides.label_losses(self, y, outputs)
        return tf.square(outputs - tf.cast(y, outputs.dtype))

    def make_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        users_metrics = self._overrides.make_metrics(training, make_accuracy=_refuse_accuracy)
        if users_metrics is not None:
            return users_metrics
        return [Residuals(self.num_outputs)]

    def align_labels(self, y: Nested, outputs: Nested) -> tuple[tf.Tensor | None, tf.Tensor]:
        """Returns the labels and the outputs in the shape (batch, num_outputs)."""
        if y is not None:
            y = self._checked_rows(y, "the labels")
        return y, self._checked_rows(outputs, "the model's output")

    def stored_config(self) -> dict[str, Any]:
        return {
            "num_outputs": self.num_outputs,
            "loss": self._overrides.stored_loss(self),
            "ignore_label": unknown.ignore_label_to_json(self.ignore_label),
        }

    def _checked_rows(self, values: Nested, description: str) -> tf.Tensor:
        """Returns `values` as (batch, num_outputs), or raises InputError naming `description`."""
        if not tf.is_tensor(values) or values.dtype == tf.string:
            raise InputError(f"For Regression, {description} must be one tensor of numbers.")
        if values.shape.rank == 1:
            values = values[:, None]
        if not values.shape.is_compatible_with([None, self.num_outputs]):
            raise InputError(
                f"Regression({self.num_outputs}) needs {description} in the shape (batch, "
                f"{self.num_outputs}), not {values.shape}."
            )
        return values


def _refuse_accuracy(name: str) -> NoReturn:
    raise InputError("Regression has no accuracy. Its metrics are mae, rmse and r2.")
