"""Learning-rate schedules, counted in steps, to be given to a Keras optimizer."""

import keras
import tensorflow as tf
from keras.optimizers.schedules import CosineDecay, ExponentialDecay, LearningRateSchedule

from tfloop.errors import InputError

__all__ = ["cosine", "cyclic", "one_cycle", "step_decay"]

_ONE_CYCLE_START_DIVISOR = 25
_ONE_CYCLE_RISING_SHARE = 0.3
_ONE_CYCLE_END_FACTOR = 1e-4


def step_decay(learning_rate: float, every: int, factor: float = 0.1) -> LearningRateSchedule:
    """Returns a schedule that multiplies the rate by `factor` at regular intervals.

    Args:
        learning_rate: The rate at the start.
        every: The number of steps between two reductions.
        factor: What each reduction multiplies the rate by.
    """
    return ExponentialDecay(learning_rate, decay_steps=every, decay_rate=factor, staircase=True)


def cosine(learning_rate: float, total_steps: int, warmup_steps: int = 0) -> LearningRateSchedule:
    """Returns a schedule that rises in a straight line, then falls along half a cosine to zero.

    Args:
        learning_rate: The rate at the peak.
        total_steps: The length of the run, including the warm-up.
        warmup_steps: The length of the rise.
    """
    return _rise_and_fall(
        start=learning_rate / (warmup_steps + 1),
        peak=learning_rate,
        end_factor=0,
        rising_steps=warmup_steps,
        total_steps=total_steps,
    )


def one_cycle(learning_rate: float, total_steps: int) -> LearningRateSchedule:
    """Returns a schedule that rises over the first 30% of the steps, and falls over the rest.

    It rises in a straight line from a 25th of the peak, and falls along half a cosine to a
    10,000th of the peak.

    Args:
        learning_rate: The rate at the peak.
        total_steps: The length of the run.
    """
    return _rise_and_fall(
        start=learning_rate / _ONE_CYCLE_START_DIVISOR,
        peak=learning_rate,
        end_factor=_ONE_CYCLE_END_FACTOR,
        rising_steps=int(_ONE_CYCLE_RISING_SHARE * total_steps),
        total_steps=total_steps,
    )


def cyclic(low: float, high: float, period: int) -> LearningRateSchedule:
    """Returns a schedule that rises in a straight line and falls back, again and again.

    Args:
        low: The rate at step 0, and at the end of each period.
        high: The rate in the middle of each period.
        period: The number of steps that one rise and one fall take together.
    """
    if not (0 <= low <= high and period >= 2):
        raise InputError("A cyclic schedule needs 0 <= low <= high, and a period of 2 or more.")
    return Cyclic(low, high, period)


@keras.saving.register_keras_serializable(package="tfloop")
class Cyclic(LearningRateSchedule):
    """A triangular schedule that goes from `low` to `high` and back every `period` steps."""

    def __init__(self, low: float, high: float, period: int) -> None:
        self.low = low
        self.high = high
        self.period = period

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        step_in_period = keras.ops.mod(step, self.period)
        phase = keras.ops.cast(step_in_period, "float32") / self.period
        distance_from_peak = keras.ops.abs(2 * phase - 1)
        return self.high - (self.high - self.low) * distance_from_peak

    def get_config(self) -> dict[str, float]:
        return {"low": self.low, "high": self.high, "period": self.period}


class AtLeast(LearningRateSchedule):
    """A schedule that follows another one, but never falls below the rate `least`."""

    def __init__(self, schedule: LearningRateSchedule, least: float) -> None:
        self._schedule = schedule
        self._least = least

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        return keras.ops.maximum(self._schedule(step), self._least)


def _rise_and_fall(
    *, start: float, peak: float, end_factor: float, rising_steps: int, total_steps: int
) -> CosineDecay:
    """Returns a linear warm-up from `start` to `peak`, then a cosine to `peak * end_factor`."""
    falling_steps = max(total_steps - rising_steps, 1)
    if not rising_steps:
        return CosineDecay(peak, falling_steps, alpha=end_factor)
    return CosineDecay(
        start, falling_steps, alpha=end_factor, warmup_target=peak, warmup_steps=rising_steps
    )
