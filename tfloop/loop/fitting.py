"""The host side of training: between blocks it logs, validates, saves and looks for a stop."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfloop.cluster import signals
from tfloop.data.feeds import Feed
from tfloop.errors import InputError, Interrupted, RunError, log
from tfloop.loop import passes
from tfloop.loop.keeper import Keeper
from tfloop.loop.pace import Speed
from tfloop.loop.update import MOST_SKIPS, Status
from tfloop.tracking.display import TIMINGS

if TYPE_CHECKING:
    from tfloop.loop.trainer import Trainer

# A run that waits this share of its time for input, over this many seconds, is told so.
_INPUT_BOUND, _INPUT_BOUND_SECONDS = 0.25, 2.0


class _Signalled(Exception):
    """Unwinds to where the run can be saved."""


class Fitting:
    """One call of `Trainer.fit`.

    What is due next follows from `Progress` alone, so a resumed run picks up where it was, even
    between the last step of an epoch and its validation.
    """

    def __init__(
        self,
        trainer: "Trainer",
        keeper: Keeper,
        train: Feed,
        valid: Feed | None,
        epochs: int | None,
        steps_per_epoch: int | None,
    ) -> None:
        self._trainer, self._keeper, self._train, self._valid = trainer, keeper, train, valid
        self._engine, self._options = trainer._engine, trainer._options
        self._progress, self._display, self._epochs = trainer._progress, trainer._display, epochs
        self._block, self._pace = self._engine.training(train)
        accum = self._options.accum_steps
        self._epoch_batches = steps_per_epoch * accum if steps_per_epoch else train.batches
        self._epoch_steps = self._epoch_batches and math.ceil(self._epoch_batches / accum)
        self._status = self._engine.rule.resume()
        self._block_steps, self._stopping, self._save_due, self._signal = 1, False, False, 0
        self._figures: tuple[int, dict[str, float]] = (-1, {})
        self._advised = False

    def run(self) -> None:
        try:
            if self._progress.best and not self._keeper.has_best():
                self._replace_lost_best()
            while not self._finished():
                self._run_epoch()
            if self._save_due:
                self._keeper.save(self._progress)
            self._agree()
            self._check_signal()
        except _Signalled:
            self._keeper.save(self._progress)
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
        patience = self._options.patience
        return patience is not None and self._progress.stale >= max(patience, 1)

    def _run_epoch(self) -> None:
        progress = self._progress
        self._display.begin_epoch(progress.epoch, self._epochs, self._epoch_steps)
        for callback in self._trainer._callbacks if not progress.epoch_steps else ():
            callback._before_epoch(self._trainer)
        so_far = self._running_figures() if progress.epoch_steps else None
        self._interval, self._whole = Speed(so_far), Speed(so_far)
        more = True
        while more := more and progress.epoch_batches != self._epoch_batches:
            if self._due(self._options.valid_interval, progress.validated_step) and self._valid:
                self._record("valid", *self._validate(self._valid))
                self._agree()
            if self._save_due:
                self._save()
            if self._should_stop():
                break
            self._check_signal()
            more = self._run_block()
            if self._due(self._options.log_interval, progress.logged_step):
                self._log()
        self._end_epoch(complete=not more)

    def _due(self, interval: int | None, done_at: int) -> bool:
        step = self._progress.step
        return interval is not None and step % interval == 0 and done_at < step

    def _run_block(self) -> bool:
        """Trains up to the next event; returns whether the data has more."""
        progress, options, feed = self._progress, self._options, self._train
        intervals = (options.log_interval, options.valid_interval, options.checkpoint_interval)
        ahead = [interval - progress.step % interval for interval in intervals if interval]
        asked = [callback._before_block(self._trainer) for callback in self._trainer._callbacks]
        steps = min([self._block_steps, *ahead, *filter(None, asked)])
        self._engine.require_unchanged()
        to_end = feed.batches - progress.batches % feed.batches if feed.batches else math.inf
        if feed.batches and not self._pace.saw_last_batch:  # It gets a block of its own.
            steps = min(steps, max(int(to_end - 1) // options.accum_steps, 1))
        left = (self._epoch_batches or math.inf) - progress.epoch_batches
        limit = min(steps * options.accum_steps, left)
        iterator = feed.at(progress.position)
        start = time.perf_counter()
        report = self._engine.call(feed, self._block.run, iterator, np.int32(limit)).tolist()
        seconds = time.perf_counter() - start
        taken, waited, checksum = int(report[0]), report[1], report[2]
        steps, self._status = math.ceil(taken / options.accum_steps), Status(*report[3:])
        progress.advance(steps, taken)
        feed.reached(progress.position)
        warm = self._pace.note(steps, seconds, last_batch=taken >= to_end or taken < limit)
        for speed in (self._interval, self._whole):
            speed.note(steps, seconds, waited, warm)
        self._agree(checksum)
        if steps and self._due(options.checkpoint_interval, -1):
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
        wishes = [
            -self._pace.block,
            self._keeper.overdue(),
            self._trainer._stop_wanted,
            signals.received(),
        ]
        length, overdue, stop, self._signal = map(int, self._engine.agree(wishes, checksum).max(0))
        self._block_steps, self._save_due = -length, self._save_due or bool(overdue)
        self._stopping = bool(stop)

    def _check_signal(self) -> None:
        if self._signal:
            raise _Signalled

    def _running_figures(self) -> dict[str, float]:
        if self._figures[0] != self._progress.step:
            self._figures = self._progress.step, self._engine.train_meters.read()
        return self._figures[1]

    def _training_record(self, speed: Speed) -> dict[str, float]:
        figures, status = self._running_figures(), self._status
        return {
            **figures,
            "learning_rate": float(f"{status.learning_rate:.7g}"),
            "grad_norm": status.grad_norm,
            "skipped_steps": int(status.skipped),
            **({"loss_scale": status.loss_scale} if self._engine.rule.scales_loss else {}),
            **speed.timings(figures),
        }

    def _log(self) -> None:
        self._progress.logged_step = self._progress.step
        self._record("train", self._training_record(self._interval))
        self._interval = Speed(self._running_figures())
        # A lone worker can act at once; several hear of a stop after their next block.
        if self._engine.team.workers == 1:
            self._stopping = self._trainer._stop_wanted

    def _record(self, event: str, figures: Mapping[str, float], note: str = "") -> None:
        progress = self._progress
        record = {"event": event, "step": progress.step, "epoch": progress.epoch, **figures}
        progress.rows += 1
        self._keeper.write(record)
        if event == "train":
            self._display.training(record, progress.epoch_steps)
        else:
            self._display.summary(record, note)
        for callback in self._trainer._callbacks:
            callback.on_record(self._trainer, dict(record))

    def _validate(self, valid: Feed) -> tuple[dict[str, float], str]:
        """The `val_` figures at this step, and a note for the log."""
        progress, monitor = self._progress, self._trainer._monitor

        def between_blocks() -> None:
            self._agree()
            self._check_signal()

        if progress.validated_step < progress.step:
            self._display.end_bar()
            with self._engine.for_inference():
                figures = passes.evaluate(
                    self._engine, valid, self._display, "val_", between_blocks
                )
                figures.update(self._callback_figures())
                value = monitor.value(figures)
                progress.validated_step, progress.validation = progress.step, figures
                progress.stale += 1
                if not math.isfinite(value) and progress.stale == 1 and self._trainer.is_chief:
                    log.warning(f"{monitor.name} is {value}, so these weights cannot be the best.")
                if monitor.improves(value, progress.best["value"] if progress.best else None):
                    place = {"step": progress.step, "epoch": progress.epoch}
                    progress.best, progress.stale = (
                        {"monitor": monitor.name, "value": value, **place},
                        0,
                    )
                    self._keeper.save_best(progress.best)
                    self._save_due = True
        return progress.validation, "" if progress.stale else "  (best)"

    def _callback_figures(self) -> dict[str, float]:
        figures = {
            f"val_{name.removeprefix('val_')}": float(value)
            for callback in self._trainer._callbacks
            for name, value in (callback.on_validation(self._trainer) or {}).items()
        }
        # The chief's figures count, so that all workers choose the same best and the same stop.
        return self._engine.team.gather_json(figures)[0]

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
        self._engine.train_meters.reset()
        progress.next_epoch()
        self._agree()
        self._save(ended_epoch=progress.epoch - 1)

    def _save(self, ended_epoch: int | None = None) -> None:
        self._save_due = False
        self._keeper.save(self._progress, ended_epoch)

    def _advise(self, figures: Mapping[str, Any]) -> None:
        if self._advised or not self._trainer.is_chief:
            return
        seconds = self._whole.steps * figures["ms_per_step"] / 1e3
        if not figures["examples"]:
            self._advised = True
            log.warning("Every step of this epoch was skipped: a loss or gradient was not finite.")
        elif figures.get("input_wait", 0) > _INPUT_BOUND and seconds > _INPUT_BOUND_SECONDS:
            self._advised = True
            self._display.say(
                f"This run is input-bound: it waited for data {figures['input_wait']:.0%} of the "
                "time. Try a local disk, more CPU cores, or audio stored at the training rate; in "
                "your own pipeline, num_parallel_calls, cache() and prefetch()."
            )
