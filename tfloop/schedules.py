"""Learning-rate schedules, counted in steps, to be given to a Keras optimizer."""

from typing import Any

import keras
from keras.optimizers.schedules import CosineDecay, ExponentialDecay, LearningRateSchedule

from tfloop.errors import InputError

__all__ = ["cosine", "cyclic", "one_cycle", "step_decay"]


def step_decay(learning_rate: float, every: int, factor: float = 0.1) -> LearningRateSchedule:
    """Multiplies the rate by `factor` after each `every` steps.

    Args:
        learning_rate: The rate at the start.
        every: Steps between cuts.
        factor: What each cut leaves of the rate.
    """
    return ExponentialDecay(learning_rate, every, factor, staircase=True)


def cosine(learning_rate: float, total_steps: int, warmup_steps: int = 0) -> LearningRateSchedule:
    """Rises in a line to `learning_rate`, then falls along half a cosine to zero.

    Args:
        learning_rate: The peak.
        total_steps: The run's length, with the warm-up.
        warmup_steps: The length of the rise.
    """
    return _rise_and_fall(
        learning_rate / (warmup_steps + 1), learning_rate, warmup_steps, total_steps, 0
    )


def one_cycle(learning_rate: float, total_steps: int) -> LearningRateSchedule:
    """Rises from a 25th of `learning_rate` over 30% of the steps, then falls to a 10,000th.

    Args:
        learning_rate: The peak.
        total_steps: The run's length.
    """
    return _rise_and_fall(
        learning_rate / 25, learning_rate, int(0.3 * total_steps), total_steps, 1e-4
    )


def cyclic(low: float, high: float, period: int) -> LearningRateSchedule:
    """Rises in a line from `low` to `high` and falls back, again and again.

    Args:
        low: The rate at step 0, and at the end of each period.
        high: The rate at half the period.
        period: In steps.
    """
    if not (0 <= low <= high and period >= 2):
        raise InputError("A cyclic schedule needs 0 <= low <= high, and a period of 2 or more.")
    return Cyclic(low, high, period)


@keras.saving.register_keras_serializable(package="tfloop")
class Cyclic(LearningRateSchedule):
    def __init__(self, low: float, high: float, period: int) -> None:
        self.low, self.high, self.period = low, high, period

    def __call__(self, step: Any) -> Any:
        place = keras.ops.cast(keras.ops.mod(step, self.period), "float32") / self.period
        return self.high - (self.high - self.low) * keras.ops.abs(2 * place - 1)

    def get_config(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "period": self.period}


class AtLeast(LearningRateSchedule):
    """Another schedule, with a floor."""

    def __init__(self, schedule: LearningRateSchedule, least: float) -> None:
        self._schedule, self._least = schedule, least

    def __call__(self, step: Any) -> Any:
        return keras.ops.maximum(self._schedule(step), self._least)


def _rise_and_fall(start: float, peak: float, rise: int, total: int, end: float) -> CosineDecay:
    if not rise:
        return CosineDecay(peak, max(total, 1), alpha=end)
    return CosineDecay(
        start, max(total - rise, 1), alpha=end, warmup_target=peak, warmup_steps=rise
    )
