"""The task that gives each example one number or several."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfloop.errors import InputError
from tfloop.metrics.residuals import Residuals
from tfloop.tasks import unknown
from tfloop.tasks.base import Labelwise
from tfloop.tasks.overrides import Overrides


class Regression(Labelwise):
    """Mean squared error, with `mae`, `rmse` and `r2`, each a mean over the outputs.

    Args:
        num_outputs: The width of the outputs and of the labels. For 1, (batch,) serves too.
        loss, metrics, ignore_label: As for `MultiLabel`.
    """

    label_kind = "regression"

    def __init__(
        self,
        num_outputs: int = 1,
        *,
        loss: Any = None,
        metrics: Sequence[Any] | None = None,
        ignore_label: float | None = None,
    ) -> None:
        if num_outputs < 1:
            raise InputError(f"num_outputs must be at least 1, not {num_outputs}.")
        self._own = Overrides(False, loss, metrics, 0)
        self.num_classes = self.num_outputs = int(num_outputs)
        self.ignore_label = unknown.checked(ignore_label)

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        y, outputs = self.align_labels(tf.convert_to_tensor(y), tf.convert_to_tensor(outputs))
        if self._own.loss:
            return self._own.loss(y, outputs)
        return tf.reduce_mean(self.label_losses(y, outputs), 1)

    def label_losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if self._own.loss or type(self).loss is not Regression.loss:
            return self._own.by_label(self, y, outputs)
        return tf.square(outputs - tf.cast(y, outputs.dtype))

    def make_metrics(self, training: bool) -> list[keras.metrics.Metric]:
        def no_accuracy(name: str) -> None:
            raise InputError("Regression has no accuracy. Its metrics are mae, rmse and r2.")

        own = self._own.make_metrics(training, no_accuracy)
        return [Residuals(self.num_outputs)] if own is None else own

    def align_labels(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        def rows(values: Any, what: str) -> tf.Tensor:
            if not tf.is_tensor(values) or values.dtype == tf.string:
                raise InputError(f"For Regression, {what} must be one tensor of numbers.")
            values = values[:, None] if values.shape.rank == 1 else values
            if not values.shape.is_compatible_with([None, self.num_outputs]):
                raise InputError(
                    f"Regression({self.num_outputs}) needs {what} in the shape (batch, "
                    f"{self.num_outputs}), not {values.shape}."
                )
            return values

        return None if y is None else rows(y, "the labels"), rows(outputs, "the model's output")

    def stored_config(self) -> dict[str, Any]:
        return {
            "num_outputs": self.num_outputs,
            "loss": self._own.stored_loss(self),
            "ignore_label": unknown.stored(self.ignore_label),
        }
