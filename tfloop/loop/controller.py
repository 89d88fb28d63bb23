"""The host side of training: between blocks it logs, validates, saves and looks for a stop."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfloop.cluster import signals
from tfloop.data.feeds import Feed
from tfloop.errors import InputError, Interrupted, RunError, log
from tfloop.loop import blocks
from tfloop.loop.checkpointer import Checkpointer
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.monitor import Monitor
from tfloop.loop.timing import Speed
from tfloop.loop.train_state import MOST_SKIPS, Status, TrainState
from tfloop.loop.train_step import TrainBlock
from tfloop.run.history import TIMINGS
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.display import Display

# A run that waits this share of its time for input, over this many seconds, is told so.
_INPUT_BOUND, _INPUT_BOUND_SECONDS = 0.25, 2.0


class _Signalled(Exception):
    """Unwinds to where the run can be saved."""


@dataclasses.dataclass
class Controller:
    """One call of `Trainer.fit`.

    What is due next follows from `Progress` alone, so a resumed run picks up where it was, even
    between the last step of an epoch and its validation.
    """

    _trainer: TrainerView
    _callbacks: Sequence[Callback]
    _stop_wanted: threading.Event
    _display: Display
    _checkpointer: Checkpointer
    _block_at: Callable[[int], TrainBlock]  # For the stage that holds a step.
    _state: TrainState
    _train: Feed
    _evaluator: Evaluator
    _valid: Feed | None
    _epochs: int | None
    _steps_per_epoch: int | None

    def __post_init__(self) -> None:
        state = self._state
        self._group, self._config, self._progress = state.group, state.config, state.progress
        self._monitor = Monitor.parse(state.config.monitor)
        self._block = self._block_at(state.progress.step)
        steps, accum = self._steps_per_epoch, state.config.accum_steps
        self._epoch_batches = steps * accum if steps else self._train.batches
        self._epoch_steps = self._epoch_batches and math.ceil(self._epoch_batches / accum)
        self._status = state.resume()
        self._block_steps, self._stopping, self._save_due, self._signal = 1, False, False, 0
        self._figures: tuple[int, dict[str, float]] = (-1, {})
        self._advised = False

    def run(self) -> None:
        try:
            if self._progress.best and not self._checkpointer.has_best():
                self._replace_lost_best()
            while not self._finished():
                self._run_epoch()
            if self._save_due:
                self._checkpointer.save()
            self._checkpointer.await_uploads()
            self._agree()
            self._check_signal()
        except _Signalled:
            self._checkpointer.save()
            self._checkpointer.await_uploads()
            saved = " Saved; the same command continues the run." if self._trainer.model_dir else ""
            stop = signals.interruption(self._signal, f"at step {self._progress.step}.{saved}")
            raise stop if self._trainer.is_chief else Interrupted() from None
        if self._out_of_patience() and self._progress.best:
            best = self._progress.best
            self._display.say(f"Stopped early: {best['monitor']} was best at step {best['step']}.")

    def _replace_lost_best(self) -> None:
        progress, stale = self._progress, self._progress.stale
        if self._trainer.is_chief:
            log.warning(
                f"The best weights are lost. The best from step {progress.step} on replace them."
            )
        progress.best, self._save_due = None, True
        if self._valid:
            progress.validated_step = 0
            self._validate(self._valid)
            progress.stale = stale

    def _finished(self) -> bool:
        self._agree()
        over = self._epochs is not None and self._progress.epoch > self._epochs
        if over or self._should_stop():
            return True
        self._check_signal()
        return False

    def _should_stop(self) -> bool:
        return self._stopping or self._out_of_patience()

    def _out_of_patience(self) -> bool:
        patience = self._config.patience
        return patience is not None and self._progress.stale >= max(patience, 1)

    def _run_epoch(self) -> None:
        progress = self._progress
        self._display.begin_epoch(progress.epoch, self._epochs, self._epoch_steps)
        for callback in self._callbacks if not progress.epoch_steps else ():
            callback.before_epoch(self._trainer)
        so_far = self._running_figures() if progress.epoch_steps else None
        self._interval, self._whole = Speed(so_far), Speed(so_far)
        more = True
        while more := more and progress.epoch_batches != self._epoch_batches:
            if self._due(self._config.valid_interval, progress.validated_step) and self._valid:
                self._record("valid", *self._validate(self._valid))
                self._agree()
            if self._save_due:
                self._save()
            if self._should_stop():
                break
            self._check_signal()
            more = self._run_block()
            if self._due(self._config.log_interval, progress.logged_step):
                self._log()
        self._end_epoch(complete=not more)

    def _due(self, interval: int | None, done_at: int) -> bool:
        step = self._progress.step
        return interval is not None and step % interval == 0 and done_at < step

    def _run_block(self) -> bool:
        """Trains up to the next event; returns whether the data has more."""
        progress, config, feed = self._progress, self._config, self._train
        intervals = (config.log_interval, config.valid_interval, config.checkpoint_interval)
        ahead = [interval - progress.step % interval for interval in intervals if interval]
        asked = [callback.before_steps(self._trainer) for callback in self._callbacks]
        left_in_stage, pace = (
            self._state.stages.steps_left(progress.step),
            self._block.steps_per_loop,
        )
        steps = min([self._block_steps, *ahead, *filter(None, [*asked, left_in_stage])])
        self._state.require_unchanged()
        to_end = feed.batches - progress.batches % feed.batches if feed.batches else math.inf
        if feed.batches and not pace.saw_last_batch:  # It gets a block of its own.
            steps = min(steps, max(int(to_end - 1) // config.accum_steps, 1))
        left = (self._epoch_batches or math.inf) - progress.epoch_batches
        limit = min(steps * config.accum_steps, left)
        iterator = feed.at(progress.position)
        start = time.perf_counter()
        report = blocks.call(self._group, feed, self._block.run, iterator, np.int32(limit)).tolist()
        seconds = time.perf_counter() - start
        taken, waited, checksum = int(report[0]), report[1], report[2]
        steps, self._status = math.ceil(taken / config.accum_steps), Status(*report[3:])
        progress.advance(steps, taken)
        feed.reached(progress.position)
        warm = pace.note(steps, seconds, last_batch=taken >= to_end or taken < limit)
        for speed in (self._interval, self._whole):
            speed.note(steps, seconds, waited, warm)
        self._block = self._block_at(progress.step)
        self._agree(checksum)
        if steps and self._due(config.checkpoint_interval, -1):
            self._save_due = True
        if self._status.skipped_in_a_row >= MOST_SKIPS:
            raise RunError(
                f"Training diverged: by step {progress.step}, {MOST_SKIPS} steps in a row had a "
                "loss or gradient that was not finite. The last good checkpoint is kept. Look for "
                "NaN in the data, or lower the learning rate."
            )
        return taken == limit

    def _agree(self, checksum: float = 0) -> None:
        """Settles with all workers on the next block's length, a save and a stop."""
        self._checkpointer.check_uploads()
        wishes = [
            -self._block.steps_per_loop.block,
            self._checkpointer.overdue(),
            self._stop_wanted.is_set(),
            signals.received(),
        ]
        length, overdue, stop, self._signal = map(
            int, blocks.agree(self._group, wishes, checksum).max(0)
        )
        self._block_steps, self._save_due = -length, self._save_due or bool(overdue)
        self._stopping = bool(stop)

    def _check_signal(self) -> None:
        if self._signal:
            raise _Signalled

    def _running_figures(self) -> dict[str, float]:
        if self._figures[0] != self._progress.step:
            self._figures = self._progress.step, self._state.metrics.read()
        return self._figures[1]

    def _training_record(self, speed: Speed) -> dict[str, float]:
        figures, status = self._running_figures(), self._status
        return {
            **figures,
            "learning_rate": float(f"{status.learning_rate:.7g}"),
            "grad_norm": status.grad_norm,
            "skipped_steps": int(status.skipped),
            **({"loss_scale": status.loss_scale} if self._state.scales_loss else {}),
            **speed.timings(figures),
        }

    def _log(self) -> None:
        self._progress.logged_step = self._progress.step
        record, since = self._training_record(self._interval), self._sums_since_log()
        self._progress.logged_sums = self._state.metrics.sums.tolist()
        self._record("train", {**record, "recent_loss": self._state.metrics.mean_loss(since)})
        self._interval = Speed(self._running_figures())
        # A lone worker can act at once; several hear of a stop after their next block.
        if self._group.workers == 1:
            self._stopping = self._stop_wanted.is_set()

    def _sums_since_log(self) -> np.ndarray:
        return self._state.metrics.sums - (self._progress.logged_sums or 0)

    def _record(self, event: str, figures: Mapping[str, float], note: str = "") -> None:
        progress = self._progress
        record = {"event": event, "step": progress.step, "epoch": progress.epoch, **figures}
        progress.rows += 1
        self._checkpointer.write(record)
        if event == "train":
            self._display.training(record, progress.epoch_steps)
        else:
            self._display.summary(record, note)
        for callback in self._callbacks:
            callback.on_record(self._trainer, dict(record))

    def _validate(self, valid: Feed) -> tuple[dict[str, float], str]:
        """The `val_` figures at this step, and a note for the log."""
        progress, monitor = self._progress, self._monitor

        def between_blocks() -> None:
            self._agree()
            self._check_signal()

        if progress.validated_step < progress.step:
            self._display.end_bar()
            with self._state.variables.for_inference():
                figures = self._evaluator.evaluate(valid, self._display, "val_", between_blocks)
                figures.update(self._callback_figures())
                value = monitor.value(figures)
                progress.validated_step, progress.validation = progress.step, figures
                progress.stale += 1
                if not math.isfinite(value) and progress.stale == 1 and self._trainer.is_chief:
                    log.warning(f"{monitor.name} is {value}, so these weights cannot be the best.")
                best = progress.best["value"] if progress.best else None
                mark = best if progress.mark is None or best is None else progress.mark
                if monitor.improves(value, mark, self._config.min_delta):
                    progress.mark, progress.stale = value, 0
                else:
                    progress.mark = mark
                if monitor.improves(value, best):
                    place = {"step": progress.step, "epoch": progress.epoch}
                    progress.best = {"monitor": monitor.name, "value": value, **place}
                    self._checkpointer.save_best(progress.best)
                    self._save_due = True
        is_best = progress.best is not None and progress.best["step"] == progress.step
        return progress.validation, "  (best)" * is_best

    def _callback_figures(self) -> dict[str, float]:
        figures = {
            f"val_{name.removeprefix('val_')}": float(value)
            for callback in self._callbacks
            for name, value in (callback.on_validation(self._trainer) or {}).items()
        }
        # The chief's figures count, so that all workers choose the same best and the same stop.
        return self._group.gather_json(figures)[0]

    def _end_epoch(self, complete: bool) -> None:
        progress = self._progress
        if not complete:  # Stopped inside the epoch, which a later `fit` may finish.
            self._save_due = True
            return
        if not progress.epoch_steps:
            raise InputError(
                f"The training data gave no batch in epoch {progress.epoch}. Is it empty, smaller "
                "than a batch with drop_remainder, or a generator that can be read only once?"
            )
        figures = self._training_record(self._whole)
        self._display.training(figures, progress.epoch_steps, last=True)
        self._advise(figures)
        validation, note = self._validate(self._valid) if self._valid else ({}, "")
        figures.update(validation, seconds=time.monotonic() - self._whole.started)
        steady = {name: value for name, value in figures.items() if name not in TIMINGS}
        progress.history.append({"step": progress.step, "epoch": progress.epoch, **steady})
        self._record("epoch", figures, note)
        self._epoch_steps = progress.epoch_steps  # The best guess where the length is unknown.
        progress.logged_sums = (-self._sums_since_log()).tolist()
        self._state.metrics.reset()
        progress.next_epoch()
        self._agree()
        self._save(ended_epoch=progress.epoch - 1)

    def _save(self, ended_epoch: int | None = None) -> None:
        self._save_due = False
        self._checkpointer.save(ended_epoch)

    def _advise(self, figures: Mapping[str, Any]) -> None:
        if self._advised or not self._trainer.is_chief:
            return
        seconds = self._whole.steps * figures["ms_per_step"] / 1e3
        if not figures["examples"]:
            self._advised = True
            log.warning(
                "Every step of this epoch was skipped: a loss or gradient was not finite. If NaN "
                "stands for unknown labels, give it as ignore_label."
            )
        elif figures.get("input_wait", 0) > _INPUT_BOUND and seconds > _INPUT_BOUND_SECONDS:
            self._advised = True
            self._display.say(
                f"This run is input-bound: it waited for data {figures['input_wait']:.0%} of the "
                "time. Try a local disk, more CPU cores, or audio stored at the training rate; in "
                "your own pipeline, num_parallel_calls, cache() and prefetch()."
            )
