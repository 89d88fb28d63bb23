"""A learning rate that falls when validation stops improving."""

from collections.abc import Mapping
from typing import Any

import keras

from tfloop.errors import InputError
from tfloop.tracking.callback import Callback, TrainerView


class ReduceOnPlateau(Callback):
    """Multiplies the learning rate by `factor` after `patience` validations without a new best.

    It watches the Trainer's `monitor`. The optimizer needs a plain number as its rate, which never
    falls below `min_rate`.
    """

    def __init__(self, *, factor: float = 0.1, patience: int = 3, min_rate: float = 0.0) -> None:
        if not 0 < factor < 1 or patience < 1:
            raise InputError("ReduceOnPlateau needs a factor between 0 and 1, and patience from 1.")
        self._factor, self._patience, self._min_rate = factor, patience, min_rate
        self._seen_step = 0

    def on_start(self, trainer: TrainerView) -> None:
        if not isinstance(trainer.optimizer.learning_rate, keras.Variable):
            raise InputError("ReduceOnPlateau needs an optimizer whose learning rate is a number.")

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        progress = trainer.progress
        if progress.validated_step > self._seen_step:
            self._seen_step = progress.validated_step
            if progress.stale and progress.stale % self._patience == 0:
                rate = trainer.optimizer.learning_rate
                rate.assign(max(float(rate.numpy()) * self._factor, self._min_rate))

    def get_state(self) -> Any:
        return self._seen_step

    def set_state(self, state: Any) -> None:
        self._seen_step = state
