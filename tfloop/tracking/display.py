"""Shows a run's progress: with Keras's bar in a terminal or notebook, and else as plain lines."""

import contextlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

from tfloop.cluster import signals
from tfloop.errors import log
from tfloop.keras_internals.progbar import MeasuredProgbar
from tfloop.run_dir.time_use import TimeUse
from tfloop.tracking import formatting
from tfloop.util import terminal


class Display:
    """Prints a run's progress and its records. Metrics appear just as `metrics.jsonl` has them.

    Args:
        enabled: Whether to show anything.
        monitor: The name of the validation metric that is shown first. The training metric of the
            same name follows it.
    """

    def __init__(self, enabled: bool, monitor: str = "val_loss") -> None:
        self._enabled = enabled
        self._monitor = monitor
        self._bar: MeasuredProgbar | None = None
        self._epoch_title = ""
        self._epoch_steps: int | None = None
        self._last_metrics: Mapping[str, float] = {}

    @property
    def _in_terminal(self) -> bool:
        return self._enabled and sys.stdout.isatty()

    @property
    def _uses_bar(self) -> bool:
        in_notebook = "ipykernel" in sys.modules
        return self._in_terminal or (self._enabled and in_notebook)

    def say(self, text: str) -> None:
        """Ends any progress bar and prints a message, wrapped to the terminal's width."""
        self._print(terminal.wrapped(text, indent=2))

    def begin_epoch(self, epoch: int, epochs: int | None, steps: int | None) -> None:
        """Begins the display of an epoch.

        Args:
            epoch: The epoch's number, from 1.
            epochs: How many epochs the run has, if that is known.
            steps: How many steps the epoch is expected to have, if that is known.
        """
        self._epoch_title = f"epoch {formatting.out_of(epoch, epochs)}"
        self._epoch_steps = steps
        self._last_metrics = {}
        if self._uses_bar:
            self.say(self._epoch_title.capitalize())

    def advance(self, step: int, seconds_per_step: float) -> None:
        """Redraws the progress bar at the epoch's `step`, with the last logged metrics."""
        self._move_bar(step, self._epoch_steps, seconds_per_step, self._last_metrics)

    def show_training(self, record: Mapping[str, Any], step: int, *, last: bool = False) -> None:
        """Shows the running metrics of training, in the bar or else as a line.

        Args:
            record: The metrics, with the timings.
            step: How many steps of the epoch are done.
            last: Whether the epoch's steps are over. That ends the bar. It prints no line, since
                the epoch's summary follows.
        """
        if self._uses_bar:
            self._last_metrics = self._metrics_to_show(record)
            total = step if last else self._epoch_steps
            seconds_per_step = record["ms_per_step"] / 1000
            self._move_bar(step, total, seconds_per_step, self._last_metrics, last=last)
        elif not last:
            position = [self._epoch_title, f"step {formatting.out_of(step, self._epoch_steps)}"]
            self._print(formatting.SEPARATOR.join(position + formatting.all_fields(record)))

    def validating(self, batch: int, total: int | None, seconds_per_batch: float) -> None:
        """Moves the bar of a validation to `batch` of its `total` batches."""
        self._move_bar(batch, total, seconds_per_batch, metrics={})

    def end_validation(
        self, batches: int, seconds_per_batch: float, metrics: Mapping[str, Any]
    ) -> None:
        """Draws a validation's bar for the last time, with the metrics on its line."""
        shown = self._metrics_to_show(metrics)
        self._move_bar(batches, batches, seconds_per_batch, shown, last=True)

    def summary(self, record: Mapping[str, Any], *, is_best: bool) -> None:
        """Prints the whole record of a validation or of an epoch's end.

        In a terminal, the monitored metric, the other validation metrics, the training metrics and
        the speed are on separate lines. Elsewhere it is all one line. `is_best` adds "(best)".
        """
        occasion = "done" if record["event"] == "epoch" else "validation"
        position = [f"{self._epoch_title} {occasion}", f"step {record['step']}"]
        best = ["(best)"] if is_best else []
        if not self._in_terminal:
            self._print(formatting.SEPARATOR.join(position + formatting.all_fields(record) + best))
            return
        monitored = {}
        validation = {}
        training = {}
        for name, value in self._metrics_to_show(record).items():
            if name == self._monitor:
                monitored[name] = value
            elif name.startswith("val_"):
                validation[name] = value
            else:
                training[name] = value
        headline = position + formatting.metric_fields(monitored) + best
        details = formatting.speed_fields(record) + formatting.count_fields(record)
        lines = formatting.fill_lines(headline, first_indent="")
        lines += formatting.fill_lines(formatting.metric_fields(validation))
        lines += formatting.fill_lines(formatting.metric_fields(training))
        lines += formatting.fill_lines(details)
        self._print("\n".join(lines))

    def time_use(self, job: TimeUse) -> None:
        """Prints where a job's time went, and which worker held up the others if one did."""
        shares = [f"{activity} {share:.0%}" for activity, share in job.shares().items()]
        fields = [f"Time: {job.total:.1f} s", *shares]
        if self._in_terminal:
            self._print("\n".join(formatting.fill_lines(fields, first_indent="")))
        else:
            self._print(formatting.SEPARATOR.join(fields))
        if job.straggler:
            self.say(job.straggler)

    def end_bar(self) -> None:
        """Leaves the bar as it stands, and goes to a new line. Without a bar it does nothing."""
        if self._bar:
            self._forget_bar()
            with _ignoring_closed_terminal():
                print(flush=True)

    def _move_bar(
        self,
        done: int,
        total: int | None,
        seconds_per_step: float,
        metrics: Mapping[str, float],
        *,
        last: bool = False,
    ) -> None:
        """Draws the bar, if this display uses one, and begins a new bar if none is open."""
        if not self._uses_bar:
            return
        bar = self._bar or MeasuredProgbar()
        self._bar = bar
        log.addFilter(self._end_bar_before_message)
        with _ignoring_closed_terminal():
            fitting = formatting.metrics_that_fit_bar(metrics, total, seconds_per_step)
            if not total or done > total:  # A total that was only expected may prove too low.
                total = None
            bar.draw(done, total, seconds_per_step, fitting, last=last)
        if last:
            self._forget_bar()

    def _forget_bar(self) -> None:
        self._bar = None
        log.removeFilter(self._end_bar_before_message)

    def _end_bar_before_message(self, message: logging.LogRecord) -> bool:
        """Ends the progress bar's line before a log message. As a logging filter, it passes all."""
        self.end_bar()
        return True

    def _print(self, text: str) -> None:
        """Prints text below the bar, if the display is enabled."""
        if self._enabled:
            self.end_bar()
            with _ignoring_closed_terminal():
                print(text, flush=True)

    def _metrics_to_show(self, record: Mapping[str, Any]) -> dict[str, float]:
        """Returns a record's metrics, ordered for display.

        The monitored metric, such as `val_loss`, comes first, and then its training counterpart,
        such as `loss`.
        """
        metrics = formatting.metrics_of(record)
        first_names = (self._monitor, self._monitor.removeprefix("val_"))
        ordered = {name: metrics[name] for name in first_names if name in metrics}
        ordered.update(metrics)
        return ordered


def _ignoring_closed_terminal() -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that suppresses OSError if a stop signal has already arrived.

    Closing a terminal sends SIGHUP and makes printing fail, which must not end the run before it is
    saved.
    """
    if signals.received():
        return contextlib.suppress(OSError)
    return contextlib.nullcontext()
