"""The figures of a regression, from sums that stay exact for values far from zero."""

from typing import Any

import tensorflow as tf

from tfloop.metrics import histogram, shapes
from tfloop.metrics.counts import Sums


class Residuals(Sums):
    """`mae`, `rmse` and `r2`: scikit-learn's figure for each output, averaged.

    The labels' variance is a small difference of large sums. So each square is split in two
    halves of few digits, whose sums float64 holds exactly, in any order and on any replica.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__(6 * outputs, "residuals")
        self._outputs = outputs

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y, said = (
            tf.reshape(tf.cast(v, tf.float64), [-1, self._outputs]) for v in (y_true, y_pred)
        )
        mask = shapes.label_mask(sample_weight, y)
        parts = (tf.ones_like(y), tf.abs(said - y), tf.square(said - y), y, *_halves(y * y))
        self.add(*(tf.reduce_sum(tf.where(mask, p, tf.zeros_like(p)), 0) for p in parts))

    def result(self) -> dict[str, tf.Tensor]:
        count, absolute, squared, total, high, low = tf.unstack(tf.reshape(self.read(), [6, -1]))
        # About a centre of few digits, every product below is exact too.
        centre = _halves(total / count)[0]
        offset, (upper, lower) = total - count * centre, _halves(centre * centre)
        spread = (high - count * upper) + (low - count * lower) - 2 * centre * offset
        spread -= offset * offset / count
        # For labels that are all the same, scikit-learn gives 1 if they are met, and else 0.
        r2 = tf.where(spread > 0, 1 - squared / spread, tf.cast(squared == 0, tf.float64))
        figures = {
            "mae": absolute / count,
            "rmse": tf.sqrt(squared / count),
            "r2": r2 + 0 * squared / count,
        }
        spoiled = 0 * tf.reduce_sum(absolute)  # NaN if an output was.
        return {name: histogram.macro(values) + spoiled for name, values in figures.items()}


def _halves(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The first 24 binary digits, and the rest. XLA may drop a cast to float32 and back."""
    bits = tf.bitwise.bitwise_and(tf.bitcast(values, tf.int64), tf.constant(-1 << 29, tf.int64))
    high = tf.bitcast(bits, tf.float64)
    return high, values - high
