"""The metrics of a regression, from sums that stay exact for labels far from zero."""

from typing import NamedTuple

import tensorflow as tf

from tfloop.metrics import histogram, shapes
from tfloop.metrics.counts import Sums

_LOW_BITS = 29  # Of a float64's 53 binary digits, this leaves 24 for the high part.


class _Terms(NamedTuple):
    """The terms that `Residuals` sums for each output, in the order of its state.

    Attributes:
        known: One for each known label.
        absolute_error: The absolute difference between the output and the label.
        squared_error: The square of that difference.
        label: The label itself.
        square_high: The label's square, cut to its 24 most significant bits.
        square_low: The rest of the label's square.
    """

    known: tf.Tensor
    absolute_error: tf.Tensor
    squared_error: tf.Tensor
    label: tf.Tensor
    square_high: tf.Tensor
    square_low: tf.Tensor


_TERM_COUNT = len(_Terms._fields)


class Residuals(Sums):
    """The metrics `mae`, `rmse` and `r2`, computed per output as in scikit-learn, and averaged.

    The labels' variance is a small difference of large sums. So each square is split in two parts
    of few digits, whose sums float64 holds exactly, in any order and on any replica.

    Args:
        outputs: How many outputs the model has.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__(size=_TERM_COUNT * outputs, name="residuals")
        self._output_count = outputs

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        labels = self._to_float64_rows(y_true)
        outputs = self._to_float64_rows(y_pred)
        mask = shapes.label_mask(sample_weight, labels)
        square_high, square_low = _split_mantissa(labels * labels)
        terms = _Terms(
            known=tf.ones_like(labels),
            absolute_error=tf.abs(outputs - labels),
            squared_error=tf.square(outputs - labels),
            label=labels,
            square_high=square_high,
            square_low=square_low,
        )
        known_terms = [tf.where(mask, term, tf.zeros_like(term)) for term in terms]
        totals = [tf.reduce_sum(term, axis=0) for term in known_terms]
        self.add(*totals)

    def result(self) -> dict[str, tf.Tensor]:
        sums = _Terms(*tf.unstack(tf.reshape(self.read(), [_TERM_COUNT, -1])))
        by_output = {
            "mae": sums.absolute_error / sums.known,
            "rmse": tf.sqrt(sums.squared_error / sums.known),
            "r2": _r2(sums),
        }
        # The macro mean would pass over an output that was NaN. This makes the result NaN instead.
        zero_or_nan = 0 * tf.reduce_sum(sums.absolute_error)
        return {name: histogram.macro(values) + zero_or_nan for name, values in by_output.items()}

    def _to_float64_rows(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(values, tf.float64), [-1, self._output_count])


def _r2(sums: _Terms) -> tf.Tensor:
    """Returns each output's coefficient of determination, or NaN if it has no known label."""
    deviations = _squared_deviations(sums)
    # For labels that are all the same, scikit-learn gives 1 if there is no error, and else 0.
    r2_of_constant_labels = tf.cast(sums.squared_error == 0, tf.float64)
    r2 = tf.where(deviations > 0, 1 - sums.squared_error / deviations, r2_of_constant_labels)
    zero_or_nan = 0 * sums.squared_error / sums.known
    return r2 + zero_or_nan


def _squared_deviations(sums: _Terms) -> tf.Tensor:
    """Returns, for each output, the sum of its labels' squared distances from their mean."""
    count = sums.known
    # The centre is the mean cut to few digits, so that the products with it are exact too.
    centre, _ = _split_mantissa(sums.label / count)
    centre_square_high, centre_square_low = _split_mantissa(centre * centre)
    offset = sums.label - count * centre
    high_difference = sums.square_high - count * centre_square_high
    low_difference = sums.square_low - count * centre_square_low
    about_centre = high_difference + low_difference - 2 * centre * offset
    return about_centre - offset * offset / count


def _split_mantissa(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Splits float64 values into their 24 most significant bits, and the remainder.

    It masks the bits, because XLA may drop a cast to float32 and back.
    """
    bits = tf.bitcast(values, tf.int64)
    high_bits = tf.bitwise.bitwise_and(bits, tf.constant(-1 << _LOW_BITS, tf.int64))
    high = tf.bitcast(high_bits, tf.float64)
    return high, values - high
