"""The host side of training: between blocks it logs, validates, saves and looks for a stop."""

import dataclasses
import math
import threading
from collections.abc import Callable, Mapping, Sequence

from tfloop.cluster import signals
from tfloop.data.feeds.feed import Feed
from tfloop.errors import InputError, Interrupted, RunError, log
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.hooks import Hooks
from tfloop.loop.monitor import Monitor
from tfloop.loop.saving.checkpointer import Checkpointer
from tfloop.loop.state.train_state import MOST_SKIPS, Status, TrainState
from tfloop.loop.steps import blocks
from tfloop.loop.steps.train_step import TrainBlock
from tfloop.loop.timing.time_sheet import TimeSheet
from tfloop.loop.training_log import TrainingFigures
from tfloop.run_dir.history import TIMINGS
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.display import Display

# A run that waits this share of its time for input, over this many seconds, is told so.
_INPUT_BOUND_SHARE = 0.25
_INPUT_BOUND_SECONDS = 2.0


class _Signalled(Exception):
    """Unwinds to where the run can be saved."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What one call of `fit` is to do.

    Attributes:
        train: The training data.
        valid: The validation data, if there is any.
        epochs: The run's total, or None to train until it is stopped.
        steps_per_epoch: The length of an epoch, or None for one pass over the data.
        began: When the work for it began, by `time.monotonic`.
    """

    train: Feed
    valid: Feed | None
    epochs: int | None
    steps_per_epoch: int | None
    began: float


class Controller:
    """Runs one job, on every worker.

    What is due next follows from `Progress` alone, so a resumed run picks up where it was, even
    between the last step of an epoch and its validation.

    Args:
        job: What to do.
        state: The model, optimizer, metrics and progress.
        block_at: Gives the compiled block for the stage of the run that holds a step.
        evaluator: Runs the validations.
        checkpointer: Saves the run.
        display: Shows the progress.
        trainer: What the callbacks are given.
        callbacks: The callbacks.
        stop_wanted: Is set when this worker wants the job to end.
    """

    def __init__(
        self,
        job: Job,
        *,
        state: TrainState,
        block_at: Callable[[int], TrainBlock],
        evaluator: Evaluator,
        checkpointer: Checkpointer,
        display: Display,
        trainer: TrainerView,
        callbacks: Sequence[Callback],
        stop_wanted: threading.Event,
    ) -> None:
        self._job = job
        self._state = state
        self._group = state.group
        self._config = state.config
        self._progress = state.progress
        self._block_at = block_at
        self._evaluator = evaluator
        self._checkpointer = checkpointer
        self._display = display
        self._stop_wanted = stop_wanted
        self._hooks = Hooks(trainer, callbacks, state.group.exchange, self._wait_for_disk)
        self._time = TimeSheet(state.group.exchange, job.began)
        self._figures = TrainingFigures(state)
        self._monitor = Monitor.parse(state.config.monitor)
        self._block = block_at(state.progress.step)
        self._status = state.resume()
        self._first_step = state.progress.step
        self._advised = False

        accum_steps = state.config.accum_steps
        self._epoch_batches = job.train.batches
        if job.steps_per_epoch:
            self._epoch_batches = job.steps_per_epoch * accum_steps
        self._epoch_steps = self._epoch_batches and math.ceil(self._epoch_batches / accum_steps)

        # What the workers last agreed on.
        self._block_steps = 1
        self._save_due = False
        self._stopping = False
        self._signal = 0

    def run(self) -> None:
        """Trains until the job is done or stopped, and returns once the run is saved.

        Raises:
            Interrupted: If a stop signal came.
        """
        self._time.switch_to("other")
        try:
            if self._progress.best and not self._checkpointer.has_best():
                self._replace_lost_best()
            while not self._finished():
                self._run_epoch()
        except _Signalled:
            self._save_due = True
        if self._save_due:
            self._save()
        with self._time.during("saving"):
            self._checkpointer.wait_for_bucket()
        self._agree()
        best = self._progress.best
        if best and self._out_of_patience():
            self._display.say(f"Stopped early: {best['monitor']} was best at step {best['step']}.")
        self._report_time()
        if self._signal:
            raise self._interruption()

    # The course of a job.

    def _finished(self) -> bool:
        self._agree()
        epochs = self._job.epochs
        if (epochs is not None and self._progress.epoch > epochs) or self._should_stop():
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
        self._display.begin_epoch(progress.epoch, self._job.epochs, self._epoch_steps)
        if not progress.epoch_steps:
            self._hooks.before_epoch()
        self._figures.begin_epoch()
        has_more = True
        while has_more and progress.epoch_batches != self._epoch_batches:
            if self._job.valid and self._due(self._config.valid_interval, progress.validated_step):
                self._record("valid", self._validate(self._job.valid))
                self._agree()
            if self._save_due:
                self._save()
            if self._should_stop():
                self._save_due = True  # A later `fit` may finish the epoch.
                return
            self._check_signal()
            has_more = self._run_block()
            if self._due(self._config.log_interval, progress.logged_step):
                self._log()
            else:
                pace = self._block.steps_per_loop.seconds_per_step
                self._display.advance(progress.epoch_steps, pace)
        self._end_epoch()

    def _due(self, interval: int | None, done_at: int) -> bool:
        """Tells whether something that was last done at step `done_at` is to be done now."""
        step = self._progress.step
        return interval is not None and step % interval == 0 and done_at < step

    def _end_epoch(self) -> None:
        progress = self._progress
        if not progress.epoch_steps:
            raise InputError(
                f"The training data gave no batch in epoch {progress.epoch}. Is it empty, smaller "
                "than a batch with drop_remainder, or a generator that can be read only once?"
            )
        figures = self._figures.for_epoch(self._status)
        self._display.training(figures, progress.epoch_steps, last=True)
        self._advise(figures)
        if self._job.valid:
            figures.update(self._validate(self._job.valid))
        figures["seconds"] = self._figures.epoch_seconds
        untimed = {name: value for name, value in figures.items() if name not in TIMINGS}
        progress.history.append({"step": progress.step, "epoch": progress.epoch, **untimed})
        self._record("epoch", figures)
        # Where the length is unknown, this epoch's is the best guess for the next.
        self._epoch_steps = progress.epoch_steps
        self._job.train.last_length = progress.epoch_batches
        self._state.metrics.reset()
        progress.next_epoch()
        self._agree()
        self._save(ended_epoch=progress.epoch - 1)

    # Blocks of steps.

    def _run_block(self) -> bool:
        """Trains up to the next event, and returns whether the data has more."""
        progress = self._progress
        feed = self._job.train
        limit = self._batches_for_block()
        self._state.require_unchanged()
        with self._time.during("input"):
            iterator = feed.at(progress.position)
        with self._time.during("steps"):
            report = blocks.run(self._group, feed, self._block.run, iterator, limit)
        reducing_seconds, *status = report.rest
        self._status = Status(*status)
        steps = math.ceil(report.batches / self._config.accum_steps)
        data_ended = report.batches < limit
        had_last_batch = data_ended or report.batches >= self._batches_left_in_pass()
        progress.advance(steps, report.batches)
        feed.reached(progress.position)
        if report.batches:
            own_shard = (feed.shards or 1) > 1
            self._state.variables.note_batches(report.own_batches, own_shard=own_shard)

        pace = self._block.steps_per_loop
        expected_seconds = steps * pace.seconds_per_step
        warm = pace.note(steps, report.seconds, had_last_batch)
        self._figures.note_block(steps, report.seconds, report.input_seconds, warm)
        if warm:
            self._time.note_block(report.input_seconds, reducing_seconds)
        else:
            self._time.note_compilation(max(report.seconds - expected_seconds, 0))

        self._block = self._block_at(progress.step)
        self._agree(report.checksum)
        if steps and self._due(self._config.checkpoint_interval, -1):
            self._save_due = True
        self._require_finite_steps()
        return not data_ended

    def _batches_for_block(self) -> int:
        """Returns how many batches the next block may take, so that it ends on the next event."""
        progress = self._progress
        config = self._config
        feed = self._job.train
        limits = [self._block_steps, *self._hooks.before_steps()]
        for interval in (config.log_interval, config.valid_interval, config.checkpoint_interval):
            if interval:
                limits.append(interval - progress.step % interval)
        left_in_stage = self._state.stages.steps_left(progress.step)
        if left_in_stage:
            limits.append(left_in_stage)
        if feed.batches and not self._block.steps_per_loop.saw_last_batch:
            # The last batch is compiled again for its size, so it gets a block of its own.
            limits.append(max(int(self._batches_left_in_pass() - 1) // config.accum_steps, 1))
        advised = feed.most_batches(progress.epoch_batches)
        if advised < math.inf:
            limits.append(math.ceil(advised / config.accum_steps))
        batches = min(limits) * config.accum_steps
        if self._epoch_batches:
            return min(batches, self._epoch_batches - progress.epoch_batches)
        return batches

    def _batches_left_in_pass(self) -> float:
        length = self._job.train.batches
        return length - self._progress.batches % length if length else math.inf

    def _require_finite_steps(self) -> None:
        if self._status.skipped_in_a_row >= MOST_SKIPS:
            raise RunError(
                f"Training diverged: by step {self._progress.step}, {MOST_SKIPS} steps in a row "
                "had a loss or gradient that was not finite. The last good checkpoint is kept. "
                "Look for NaN in the data, or lower the learning rate."
            )

    # What the workers settle together.

    def _agree(self, checksum: float = 0) -> None:
        """Settles with all workers on the next block's length, a save and a stop."""
        self._checkpointer.check()
        wishes = [
            -self._block.steps_per_loop.block,  # Negated, so that the shortest block wins.
            self._checkpointer.overdue(),
            self._stop_wanted.is_set(),
            signals.received(),
        ]
        negated_steps, overdue, stop, signal = blocks.agree(self._group, wishes, checksum)
        self._block_steps = -int(negated_steps)
        self._save_due |= bool(overdue)
        self._stopping = bool(stop)
        self._signal = int(signal)

    def _check_signal(self) -> None:
        if self._signal:
            raise _Signalled

    def _interruption(self) -> Interrupted:
        if not self._group.is_chief:
            return Interrupted()
        when = f"at step {self._progress.step}."
        if self._checkpointer.saves:
            when += " Saved; the same command continues the run."
        return signals.interruption(self._signal, when)

    # Validation.

    def _validate(self, valid: Feed) -> dict[str, float]:
        """Returns the `val_` figures at this step, and saves the weights if they are the best."""
        progress = self._progress
        if progress.validated_step >= progress.step:
            return progress.validation

        def between_blocks() -> None:
            self._agree()
            self._check_signal()

        self._display.end_bar()
        with self._time.during("validation"), self._state.variables.for_inference():
            figures = self._evaluator.evaluate(
                valid, self._display, "val_", between_blocks, again=True
            )
            figures.update(self._hooks.on_validation())
            # All workers use the chief's figures, so that they choose the same best and stop alike.
            figures = self._group.exchange.json_from(0, figures)
            if self._judge(figures):
                self._save_best()
        return figures

    def _judge(self, figures: dict[str, float]) -> bool:
        """Columns a validation in the progress, and tells whether it is a new best."""
        progress = self._progress
        monitor = self._monitor
        value = monitor.value(figures)
        progress.validated_step = progress.step
        progress.validation = figures
        progress.stale += 1
        if not math.isfinite(value) and progress.stale == 1 and self._group.is_chief:
            log.warning(f"{monitor.name} is {value}, so these weights cannot be the best.")
        best = progress.best["value"] if progress.best else None
        if progress.mark is None or best is None:
            progress.mark = best
        if monitor.improves(value, progress.mark, self._config.min_delta):
            progress.mark = value
            progress.stale = 0
        if not monitor.improves(value, best):
            return False
        progress.best = {
            "monitor": monitor.name,
            "value": value,
            "step": progress.step,
            "epoch": progress.epoch,
        }
        return True

    def _replace_lost_best(self) -> None:
        progress = self._progress
        if self._group.is_chief:
            log.warning(
                f"The best weights are lost. The best from step {progress.step} on replace them."
            )
        progress.best = None
        if self._job.valid:
            stale = progress.stale
            progress.validated_step = 0
            self._validate(self._job.valid)
            progress.stale = stale
        self._save()

    # Saving and telling.

    def _save_best(self) -> None:
        assert self._progress.best
        with self._time.during("saving"):
            share = not self._hooks.may_change_weights
            self._checkpointer.save_best(self._progress.best, share=share)
        self._save_due = True

    def _save(self, ended_epoch: int | None = None) -> None:
        self._save_due = False
        with self._time.during("saving"):
            self._checkpointer.save(ended_epoch)

    def _wait_for_disk(self) -> None:
        with self._time.during("saving"):
            self._checkpointer.wait_for_disk()

    def _log(self) -> None:
        self._record("train", self._figures.for_log(self._status))
        # A lone worker can act at once; several hear of a stop after their next block.
        if self._group.workers == 1:
            self._stopping = self._stop_wanted.is_set()

    def _record(self, event: str, figures: Mapping[str, float]) -> None:
        """Writes a row of the history, shows it and gives it to the callbacks."""
        progress = self._progress
        record = {"event": event, "step": progress.step, "epoch": progress.epoch, **figures}
        progress.rows += 1
        self._checkpointer.add_row(record)
        if event == "train":
            self._display.training(record, progress.epoch_steps)
        else:
            is_best = progress.best is not None and progress.best["step"] == progress.step
            self._display.summary(record, is_best=is_best and self._job.valid is not None)
        self._hooks.on_record(record)

    def _report_time(self) -> None:
        if self._progress.step == self._first_step:
            return
        time_use = self._time.close()
        if time_use:
            self._display.time_use(time_use)
            self._checkpointer.add_time_use(time_use)
        self._checkpointer.wait_for_disk()

    def _advise(self, figures: Mapping[str, float]) -> None:
        """Says, once in a job, if an epoch's figures show that something is amiss."""
        if self._advised or not self._group.is_chief:
            return
        seconds = self._figures.epoch_steps * figures["ms_per_step"] / 1e3
        input_share = figures.get("input_wait", 0)
        if not figures["examples"]:
            self._advised = True
            log.warning(
                "Every step of this epoch was skipped: a loss or gradient was not finite. If NaN "
                "stands for unknown labels, give it as ignore_label."
            )
        elif input_share > _INPUT_BOUND_SHARE and seconds > _INPUT_BOUND_SECONDS:
            self._advised = True
            self._display.say(
                f"This run is input-bound: it waited for data {input_share:.0%} of the time. Try "
                "a local disk, more CPU cores, or audio stored at the training rate; in your own "
                "pipeline, num_parallel_calls, cache() and prefetch(), and on several workers "
                "tfloop.data.PerWorker."
            )
