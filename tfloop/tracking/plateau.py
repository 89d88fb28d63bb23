"""A learning rate that falls when validation stops improving."""

from collections.abc import Mapping
from typing import Any

import keras

from tfloop.errors import InputError
from tfloop.tracking.callback import Callback, TrainerView


class ReduceOnPlateau(Callback):
    """A callback that lowers the learning rate when the Trainer's `monitor` stops improving.

    The optimizer's learning rate must be a plain number, and not a schedule.

    Args:
        factor: What the rate is multiplied by at each cut. It lies between 0 and 1.
        patience: How many validations in a row without a gain of the trainer's `min_delta` lead to
            a cut. As many more lead to the next one.
        min_rate: The lowest rate that a cut may leave.
    """

    def __init__(self, *, factor: float = 0.1, patience: int = 3, min_rate: float = 0.0) -> None:
        if not 0 < factor < 1 or patience < 1:
            raise InputError("ReduceOnPlateau needs a factor between 0 and 1, and patience from 1.")
        self._factor = factor
        self._patience = patience
        self._min_rate = min_rate
        self._last_validated_step = 0

    def on_start(self, trainer: TrainerView) -> None:
        if not isinstance(trainer.optimizer.learning_rate, keras.Variable):
            raise InputError("ReduceOnPlateau needs an optimizer whose learning rate is a number.")

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        progress = trainer.progress
        if progress.validated_step <= self._last_validated_step:  # There is no new validation.
            return
        self._last_validated_step = progress.validated_step
        if progress.stale and progress.stale % self._patience == 0:
            rate = trainer.optimizer.learning_rate
            lowered = float(rate.numpy()) * self._factor
            rate.assign(max(lowered, self._min_rate))

    def get_state(self) -> int:
        return self._last_validated_step

    def set_state(self, state: int) -> None:
        self._last_validated_step = state
