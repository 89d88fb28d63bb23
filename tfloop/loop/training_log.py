"""What training reports at log intervals and at the ends of epochs."""

import time
from collections.abc import Mapping

import numpy as np

from tfloop.errors import log
from tfloop.loop.state.train_state import Status, TrainState
from tfloop.loop.timing.speed import Speed
from tfloop.tracking.display import Display

# A run that waits this share of its time for input, over this many seconds, is told so.
_INPUT_BOUND_SHARE = 0.25
_INPUT_BOUND_SECONDS = 2.0


class TrainingLog:
    """Makes the training rows of metrics.jsonl: metrics, learning rate, gradient norm and speed.

    The running metrics cover the epoch so far. They are read at most once a step, by all workers
    together.
    """

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._read_at_step = -1
        self._metrics: dict[str, float] = {}
        self._since_log = Speed()
        self._in_epoch = Speed()
        self._has_advised = False

    @property
    def epoch_seconds(self) -> float:
        """How long this job has spent on the epoch under way."""
        return time.monotonic() - self._in_epoch.started

    def begin_epoch(self) -> None:
        """Starts measuring the speed, at an epoch's first step or wherever it is resumed."""
        metrics_so_far = None
        if self._state.progress.epoch_steps:
            metrics_so_far = self._running_metrics()
        self._since_log = Speed(metrics_so_far)
        self._in_epoch = Speed(metrics_so_far)

    def note_block(self, steps: int, seconds: float, input_seconds: float, *, warm: bool) -> None:
        """Adds a block's time to the speed of the log interval and to that of the epoch.

        `input_seconds` is the part of `seconds` spent waiting for data. `warm` is false if the
        block was traced or compiled, and its time then counts only if there is no warm block.
        """
        self._since_log.note(steps, seconds, input_seconds, warm=warm)
        self._in_epoch.note(steps, seconds, input_seconds, warm=warm)

    def end_interval(self, status: Status) -> dict[str, float]:
        """Returns the row for the end of a log interval, and begins the next interval."""
        progress = self._state.progress
        metrics = self._state.metrics
        row = self._row(status, self._since_log)
        recent_sums = metrics.sums
        if progress.logged_in_epoch and progress.logged_sums:
            recent_sums = recent_sums - np.array(progress.logged_sums)
        row["recent_loss"] = metrics.mean_loss(recent_sums)
        progress.logged_step = progress.step
        progress.logged_sums = metrics.sums.tolist()
        self._since_log = Speed(self._running_metrics())
        return row

    def epoch_row(self, status: Status) -> dict[str, float]:
        """Returns the row for the whole epoch."""
        return self._row(status, self._in_epoch)

    def advise(self, epoch_row: Mapping[str, float], display: Display) -> None:
        """Tells the user, once in a job, if an epoch learned nothing or waited long for data."""
        if self._has_advised or not self._state.group.is_chief:
            return
        seconds = self._in_epoch.steps * epoch_row["ms_per_step"] / 1e3
        input_share = epoch_row.get("input_wait", 0)
        if not epoch_row["examples"]:
            self._has_advised = True
            log.warning(
                "Every step of this epoch was skipped: a loss or gradient was not finite. If NaN "
                "stands for unknown labels, give it as ignore_label."
            )
        elif input_share > _INPUT_BOUND_SHARE and seconds > _INPUT_BOUND_SECONDS:
            self._has_advised = True
            display.say(
                f"This run is input-bound: it waited for data {input_share:.0%} of the time. Try "
                "a local disk, more CPU cores, or audio stored at the training rate; in your own "
                "pipeline, num_parallel_calls, cache() and prefetch(), and on several workers "
                "tfloop.data.PerWorker."
            )

    def _row(self, status: Status, speed: Speed) -> dict[str, float]:
        metrics = self._running_metrics()
        row = {
            **metrics,
            "learning_rate": float(f"{status.learning_rate:.7g}"),  # The digits of a float32.
            "grad_norm": status.grad_norm,
            "skipped_steps": int(status.skipped),
        }
        if self._state.scales_loss:
            row["loss_scale"] = status.loss_scale
        return {**row, **speed.timings(metrics)}

    def _running_metrics(self) -> dict[str, float]:
        """Returns the metrics of the epoch so far, which are read only once for each step."""
        step = self._state.progress.step
        if self._read_at_step != step:
            self._metrics = self._state.metrics.read()
            self._read_at_step = step
        return self._metrics
