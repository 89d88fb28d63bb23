"""The figures of the records that training writes, at log intervals and at the ends of epochs."""

import time

import numpy as np

from tfloop.loop.state.train_state import Status, TrainState
from tfloop.loop.timing.speed import Speed


class TrainingFigures:
    """Reads the running metrics, at most once a step, and adds the status and the timings."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._read_at_step = -1
        self._metrics: dict[str, float] = {}
        self._since_log = Speed()
        self._in_epoch = Speed()

    @property
    def epoch_seconds(self) -> float:
        """How long this job has spent on the epoch under way."""
        return time.monotonic() - self._in_epoch.started

    @property
    def epoch_steps(self) -> int:
        """How many steps this job has taken in the epoch under way."""
        return self._in_epoch.steps

    def begin_epoch(self) -> None:
        """Starts the clocks, at an epoch's first step or wherever it is resumed."""
        so_far = self._running_metrics() if self._state.progress.epoch_steps else None
        self._since_log = Speed(so_far)
        self._in_epoch = Speed(so_far)

    def note_block(self, steps: int, seconds: float, input_seconds: float, warm: bool) -> None:
        """Takes note of a block, as `Speed.note` does."""
        self._since_log.note(steps, seconds, input_seconds, warm)
        self._in_epoch.note(steps, seconds, input_seconds, warm)

    def for_log(self, status: Status) -> dict[str, float]:
        """Returns the figures at a log interval, and begins the next interval."""
        progress = self._state.progress
        metrics = self._state.metrics
        figures = self._figures(status, self._since_log)
        recent_sums = metrics.sums
        if progress.logged_in_epoch:
            recent_sums = recent_sums - np.array(progress.logged_sums or 0)
        figures["recent_loss"] = metrics.mean_loss(recent_sums)
        progress.logged_step = progress.step
        progress.logged_sums = metrics.sums.tolist()
        self._since_log = Speed(self._running_metrics())
        return figures

    def for_epoch(self, status: Status) -> dict[str, float]:
        """Returns the figures of the whole epoch."""
        return self._figures(status, self._in_epoch)

    def _figures(self, status: Status, speed: Speed) -> dict[str, float]:
        metrics = self._running_metrics()
        figures = {
            **metrics,
            "learning_rate": float(f"{status.learning_rate:.7g}"),
            "grad_norm": status.grad_norm,
            "skipped_steps": int(status.skipped),
        }
        if self._state.scales_loss:
            figures["loss_scale"] = status.loss_scale
        return {**figures, **speed.timings(metrics)}

    def _running_metrics(self) -> dict[str, float]:
        step = self._state.progress.step
        if self._read_at_step != step:
            self._metrics = self._state.metrics.read()
            self._read_at_step = step
        return self._metrics
