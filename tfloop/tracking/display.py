"""Progress: Keras's bar in a terminal, plain lines anywhere else."""

import contextlib
import logging
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tfloop.cluster import signals
from tfloop.errors import log
from tfloop.run_dir.history import TIMINGS
from tfloop.run_dir.time_use import TimeUse
from tfloop.util import terminal

_PLACE = ("event", "step", "epoch")
_DETAILS = ("learning_rate", "grad_norm", "skipped_steps", "loss_scale", "examples", "tokens")
# Besides its count and its ETA, a bar's line and its time per step take up to this many columns.
_BAR_COLUMNS = 33
_SECONDS_IN_AN_HOUR = 3600


class _Bar(keras.utils.Progbar):
    """A Progbar whose ETA comes from measured steps, not from tracing time or from step 0."""

    def __init__(self) -> None:
        super().__init__(None, stateful_metrics=())
        self._seconds_per_step = 0.0

    def draw(
        self,
        done: int,
        total: int | None,
        seconds_per_step: float,
        figures: Mapping[str, float],
        last: bool,
    ) -> None:
        """Draws the bar with as many of `figures` as fit, since a line that wraps is not wiped."""
        self.target = total if total and done <= total else None
        self._seconds_per_step = seconds_per_step
        shows_hours = (total or 0) * seconds_per_step >= _SECONDS_IN_AN_HOUR
        longest_eta = "00:00:00" if shows_hours else "00:00"
        room = terminal.columns() - _BAR_COLUMNS - len(f"{total}/{total}") - len(longest_eta)
        shown = []
        for name, value in figures.items():
            room -= len(
                f" - {name}: {value:.4f}" if abs(value) > 1e-3 else f" - {name}: {value:.4e}"
            )
            if room >= 0:
                shown.append((name, float(value)))
        self.stateful_metrics.update(figures)
        self._values_order.clear()  # Or a figure that no longer fits would stay.
        self.update(done, shown, finalize=last)

    def _estimate_step_duration(self, current: int, now: float) -> float:
        return self._seconds_per_step


class Display:
    """Shows records. The bar is only ever given figures as they stand in `metrics.jsonl`.

    Args:
        enabled: Whether to show anything.
        monitor: The name of the validation figure that comes first, as does its training figure.
    """

    def __init__(self, enabled: bool, monitor: str = "val_loss") -> None:
        self._enabled = enabled
        self._monitor = monitor
        self._bar: _Bar | None = None
        self._epoch = ""
        self._epoch_steps: int | None = None
        self._last_figures: Mapping[str, float] = {}

    @property
    def _in_terminal(self) -> bool:
        return self._enabled and sys.stdout.isatty()

    @property
    def _has_bar(self) -> bool:
        return self._in_terminal or (self._enabled and "ipykernel" in sys.modules)

    def say(self, text: str) -> None:
        """Prints a message under the bar."""
        self._print(terminal.wrapped(text, indent=2))

    def begin_epoch(self, epoch: int, epochs: int | None, steps: int | None) -> None:
        """Begins an epoch that is expected to have `steps` steps."""
        self._epoch = f"epoch {_out_of(epoch, epochs)}"
        self._epoch_steps = steps
        self._last_figures = {}
        if self._has_bar:
            self.say(self._epoch.capitalize())

    def advance(self, step: int, seconds_per_step: float) -> None:
        """Moves the bar to `step` steps of the epoch. Its figures stay those of the last log."""
        self._move_bar(step, self._epoch_steps, seconds_per_step, self._last_figures)

    def training(self, record: Mapping[str, Any], step: int, *, last: bool = False) -> None:
        """Shows the running figures after `step` steps of the epoch."""
        if self._has_bar:
            self._last_figures = self._monitored_first(_figures(record))
            total = step if last else self._epoch_steps
            self._move_bar(step, total, record["ms_per_step"] / 1e3, self._last_figures, last)
        elif not last:
            place = [self._epoch, f"step {_out_of(step, self._epoch_steps)}"]
            self._print("  ".join(place + _fields(record)))

    def validating(self, batch: int, total: int | None, seconds_per_batch: float) -> None:
        """Moves the bar of a validation."""
        self._move_bar(batch, total, seconds_per_batch, {})

    def validated(self, batches: int, seconds_per_batch: float, figures: Mapping[str, Any]) -> None:
        """Ends the bar of a validation with its figures."""
        shown = self._monitored_first(_figures(figures))
        self._move_bar(batches, batches, seconds_per_batch, shown, last=True)

    def summary(self, record: Mapping[str, Any], *, is_best: bool) -> None:
        """Shows a "valid" or "epoch" record in full: in a terminal in groups, else as one line."""
        what = "done" if record["event"] == "epoch" else "validation"
        place = [f"{self._epoch} {what}", f"step {record['step']}"]
        best = ["(best)"] if is_best else []
        if not self._in_terminal:
            self._print("  ".join(place + _fields(record) + best))
            return
        figures = self._monitored_first(_figures(record))
        monitored = []
        if self._monitor in figures:
            monitored.append(_figure_field(self._monitor, figures.pop(self._monitor)))
        validation = [_figure_field(k, v) for k, v in figures.items() if k.startswith("val_")]
        training = [_figure_field(k, v) for k, v in figures.items() if not k.startswith("val_")]
        lines = _filled(place + monitored + best, first_indent="")
        for group in (validation, training, _speed_fields(record) + _count_fields(record)):
            lines += _filled(group)
        self._print("\n".join(lines))

    def time_use(self, job: TimeUse) -> None:
        """Tells where a job's time went."""
        shares = [f"{activity} {share:.0%}" for activity, share in job.shares().items()]
        fields = [f"Time: {job.total:.1f} s", *shares]
        if self._in_terminal:
            self._print("\n".join(_filled(fields, first_indent="")))
        else:
            self._print("  ".join(fields))
        if job.straggler:
            self.say(job.straggler)

    def end_bar(self) -> None:
        """Leaves the bar as it stands, and goes to a new line."""
        if self._bar:
            self._forget_bar()
            with _unless_hung_up():
                print(flush=True)

    def _forget_bar(self) -> None:
        self._bar = None
        log.removeFilter(self._make_room)

    def _make_room(self, message: logging.LogRecord) -> bool:
        """Runs before each warning while a bar is open, so that the warning gets its own line."""
        self.end_bar()
        return True

    def _print(self, text: str) -> None:
        if self._enabled:
            self.end_bar()
            with _unless_hung_up():
                print(text, flush=True)

    def _monitored_first(self, figures: Mapping[str, float]) -> dict[str, float]:
        names = (self._monitor, self._monitor.removeprefix("val_"))
        return {**{name: figures[name] for name in names if name in figures}, **figures}

    def _move_bar(
        self,
        done: int,
        total: int | None,
        seconds_per_step: float,
        figures: Mapping[str, float],
        last: bool = False,
    ) -> None:
        if not self._has_bar:
            return
        bar = self._bar or _Bar()
        self._bar = bar
        log.addFilter(self._make_room)
        with _unless_hung_up():
            bar.draw(done, total, seconds_per_step, figures, last)
        if last:
            self._forget_bar()


def _unless_hung_up() -> contextlib.AbstractContextManager[None]:
    """A terminal that was closed must not end the run before it is saved."""
    return contextlib.suppress(OSError) if signals.received() else contextlib.nullcontext()


def _out_of(number: int, total: int | None) -> str:
    return f"{number}/{total}" if total else str(number)


def _filled(fields: Sequence[str], first_indent: str = "  ") -> list[str]:
    """Returns lines that fit the terminal, none of which parts a name from its value."""
    lines: list[str] = []
    for field in fields:
        if not lines:
            lines.append(first_indent + field)
        elif len(f"{lines[-1]}  {field}") <= terminal.columns():
            lines[-1] += f"  {field}"
        else:
            lines.append(f"  {field}")
    return lines


def _figures(record: Mapping[str, Any]) -> dict[str, float]:
    """Returns a record's loss and metrics, without its timings and counts."""
    hidden = {*TIMINGS, *_PLACE, *_DETAILS}
    counts_of_heads = ("_examples", "_tokens")
    return {
        name: value
        for name, value in record.items()
        if name.removeprefix("val_") not in hidden and not name.endswith(counts_of_heads)
    }


def _fields(record: Mapping[str, Any]) -> list[str]:
    figures = [_figure_field(name, value) for name, value in _figures(record).items()]
    return _speed_fields(record) + figures + _count_fields(record)


def _figure_field(name: str, value: float) -> str:
    plain = value == 0 or not math.isfinite(value) or 1e-3 < abs(value) < 1e6
    return f"{name} {value:.4f}" if plain else f"{name} {value:.3e}"


def _speed_fields(record: Mapping[str, Any]) -> list[str]:
    if "ms_per_step" not in record:
        return []
    fields = [
        f"lr {record['learning_rate']:.3g}",
        f"{record['ms_per_step']:.1f} ms/step",
        f"{record['examples_per_second']:.0f} examples/s",
    ]
    if "tokens_per_second" in record:
        fields.append(f"{record['tokens_per_second']:.0f} tokens/s")
    if "input_wait" in record:
        fields.append(f"input wait {record['input_wait']:.0%}")
    return fields


def _count_fields(record: Mapping[str, Any]) -> list[str]:
    names = ["skipped_steps"]
    if record["event"] != "train":
        names += ["examples", "val_examples"]
    return [f"{name} {record[name]}" for name in names if record.get(name)]
