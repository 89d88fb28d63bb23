"""Decides which validation was the best, and when a run has stopped improving."""

import math

from tfloop.errors import log
from tfloop.loop.config import TrainerConfig
from tfloop.loop.monitor import Monitor
from tfloop.run_dir.position import Progress


class BestChoice:
    """Judges each validation by the monitored metric.

    Any gain makes a new best. But patience is renewed only by a gain of more than `min_delta` over
    the *mark*, which is the value that last renewed it. All that must be remembered is kept in
    `progress`, so it goes into checkpoints.

    Args:
        progress: Where the run stands.
        config: Gives `monitor`, `best_from_epoch`, `min_delta` and `patience`.
        warns: Whether this worker is the one that logs warnings.
    """

    def __init__(self, progress: Progress, config: TrainerConfig, *, warns: bool) -> None:
        self._progress = progress
        self._config = config
        self._warns = warns
        self._monitor = Monitor.parse(config.monitor)

    @property
    def out_of_patience(self) -> bool:
        """Whether `patience` validations in a row, and at least one, have brought no gain."""
        patience = self._config.patience
        return patience is not None and self._progress.stale >= max(patience, 1)

    @property
    def is_at_this_step(self) -> bool:
        """Whether the best validation is that of the step at which the run stands."""
        best = self._progress.best
        return best is not None and best["step"] == self._progress.step

    def judge(self, metrics: dict[str, float]) -> bool:
        """Records this step's validation in `progress`, and returns whether it is a new best."""
        progress = self._progress
        monitor = self._monitor
        monitor.require_among(metrics)
        value = metrics[monitor.name]
        progress.validated_step = progress.step
        progress.validation = metrics
        progress.stale += 1  # The validations since patience was last renewed.
        if not math.isfinite(value) and progress.stale == 1 and self._warns:
            log.warning(f"{monitor.name} is {value}, so these weights cannot be the best.")

        best_value = self._value_to_beat()
        # The mark is the value that last renewed patience. An older checkpoint may have none, and
        # it is dropped if there is no best to beat.
        if progress.mark is None or best_value is None:
            progress.mark = best_value
        if monitor.improves(value, progress.mark, by=self._config.min_delta):
            progress.mark = value
            progress.stale = 0

        if not monitor.improves(value, best_value):
            return False
        progress.best = {
            "monitor": monitor.name,
            "value": value,
            "step": progress.step,
            "epoch": progress.epoch,
        }
        return True

    def _value_to_beat(self) -> float | None:
        """Returns the best value so far, or None if there is none from `best_from_epoch` on."""
        best = self._progress.best
        if not best or best["epoch"] < self._config.best_from_epoch:
            return None
        return best["value"]

    def forget(self) -> None:
        """Clears the best validation, whose weights are lost, so that the next becomes the best."""
        if self._warns:
            step = self._progress.step
            log.warning(f"The best weights are lost. The best from step {step} on replace them.")
        self._progress.best = None
