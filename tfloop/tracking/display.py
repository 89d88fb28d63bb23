"""Progress: Keras's bar in a terminal, plain lines anywhere else."""

import contextlib
import math
import shutil
import sys
from collections.abc import Mapping
from typing import Any

import keras

from tfloop.cluster import signals
from tfloop.run.history import TIMINGS

_PLACE = ("event", "step", "epoch")
_DETAILS = ("learning_rate", "grad_norm", "skipped_steps", "loss_scale", "examples", "tokens")
# A bar's count, line, ETA and time per step take up to this many columns.
_BAR_COLUMNS = 48


class _Bar(keras.utils.Progbar):
    """A Progbar whose ETA comes from measured steps, not from tracing time or from step 0."""

    seconds_per_step = 0.0

    def _estimate_step_duration(self, current: int, now: float) -> float:
        return self.seconds_per_step


class Display:
    """Shows records. The bar is only ever given figures as they stand in `metrics.jsonl`."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: _Bar | None = None
        self._epoch, self._steps = "", None

    @property
    def _terminal(self) -> bool:
        return self._enabled and (sys.stdout.isatty() or "ipykernel" in sys.modules)

    def say(self, text: str) -> None:
        if self._enabled:
            self.end_bar()
            with _unless_hung_up():
                print(text, flush=True)

    def begin_epoch(self, epoch: int, epochs: int | None, steps: int | None) -> None:
        self._epoch, self._steps = f"epoch {_out_of(epoch, epochs)}", steps  # type: ignore[assignment]
        if self._terminal:
            self.say(self._epoch.capitalize())

    def training(self, record: Mapping[str, Any], step: int, *, last: bool = False) -> None:
        """Shows the running figures after `step` steps of the epoch."""
        if self._terminal:
            total = step if last else self._steps
            self._move_bar(step, total, record["ms_per_step"] / 1e3, _figures(record), last)
        elif self._enabled and not last:
            self.say(f"{self._epoch}  step {_out_of(step, self._steps)}  {_line(record)}")

    def validating(self, batch: int, total: int | None, seconds_per_batch: float) -> None:
        if self._terminal:
            self._move_bar(batch, total, seconds_per_batch, {}, False)

    def validated(self, batches: int, seconds_per_batch: float, figures: Mapping[str, Any]) -> None:
        if self._terminal:
            self._move_bar(batches, batches, seconds_per_batch, _figures(figures), True)

    def summary(self, record: Mapping[str, Any], note: str) -> None:
        """Shows a "valid" or "epoch" record in full."""
        what = "done" if record["event"] == "epoch" else "validation"
        self.say(f"{self._epoch} {what}  step {record['step']}  {_line(record)}{note}")

    def end_bar(self) -> None:
        if self._bar:
            self._bar = None
            with _unless_hung_up():
                print(flush=True)

    def _move_bar(
        self, done: int, total: int | None, pace: float, figures: Mapping[str, float], last: bool
    ) -> None:
        # A line that wraps cannot be redrawn, so show the figures that fit.
        room = shutil.get_terminal_size((200, 24)).columns - _BAR_COLUMNS
        shown = []
        for name, value in figures.items():
            room -= len(name) + (11 if abs(value) > 1e-3 else 15)
            if room >= 0:
                shown.append((name, float(value)))
        if self._bar is None:
            self._bar = _Bar(total, stateful_metrics=())
        self._bar.stateful_metrics.update(figures)
        self._bar.target = total if total and done <= total else None
        self._bar.seconds_per_step = pace
        with _unless_hung_up():
            self._bar.update(done, shown, finalize=last)
        if last:
            self._bar = None


def _unless_hung_up() -> contextlib.AbstractContextManager[None]:
    """A terminal that was closed must not end the run before it is saved."""
    return contextlib.suppress(*[OSError] * bool(signals.received()))


def _out_of(number: int, total: int | None) -> str:
    return f"{number}/{total}" if total else str(number)


def _figures(record: Mapping[str, Any]) -> dict[str, float]:
    hidden = {*TIMINGS, *_PLACE, *_DETAILS}
    counts = ("_examples", "_tokens")  # Of a head.
    shown = (k for k in record if k.removeprefix("val_") not in hidden and not k.endswith(counts))
    return {k: record[k] for k in shown}


def _line(record: Mapping[str, Any]) -> str:
    parts = []
    if "ms_per_step" in record:
        parts += [f"lr {record['learning_rate']:.3g}", f"{record['ms_per_step']:.1f} ms/step"]
        parts.append(f"{record['examples_per_second']:.0f} examples/s")
        if "tokens_per_second" in record:
            parts.append(f"{record['tokens_per_second']:.0f} tokens/s")
        if "input_wait" in record:
            parts.append(f"input wait {record['input_wait']:.0%}")
    for name, value in _figures(record).items():
        plain = value == 0 or not math.isfinite(value) or 1e-3 < abs(value) < 1e6
        parts.append(f"{name} {value:.4f}" if plain else f"{name} {value:.3e}")
    counts = ["skipped_steps"] + ["examples", "val_examples"] * (record["event"] != "train")
    return "  ".join(parts + [f"{name} {record[name]}" for name in counts if record.get(name)])
