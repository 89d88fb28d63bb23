"""The host side of training: between blocks it logs, validates, saves and looks for a stop."""

import math
import threading
from collections.abc import Mapping, Sequence

from tfloop.cluster import signals
from tfloop.errors import InputError, Interrupted, RunError
from tfloop.loop.best_choice import BestChoice
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.hooks import Hooks
from tfloop.loop.job import Job
from tfloop.loop.saving.checkpointer import Checkpointer
from tfloop.loop.state.train_state import MOST_SKIPS, Status, TrainState
from tfloop.loop.steps import blocks
from tfloop.loop.timing.time_sheet import TimeSheet
from tfloop.loop.training_log import TrainingLog
from tfloop.loop.validation import Validator
from tfloop.run_dir.history import TIMINGS
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.display import Display


class _StopSignal(Exception):
    """Is raised after a stop signal, and caught in `Controller.run`, which then saves the run."""


class Controller:
    """Runs one job, eagerly and on every worker.

    It cuts each block of steps to end on the next log, validation or save. What is due follows
    from `Progress` alone, so a resumed run picks up where it was, even between the last step of an
    epoch and its validation.

    Args:
        job: What to do.
        began: When the work for it began, by `time.monotonic`.
        state: The model, optimizer, metrics and progress.
        evaluator: Makes the passes over the validation data.
        checkpointer: Saves the run.
        display: Shows the progress.
        trainer: The trainer, which is passed to the callbacks.
        callbacks: The callbacks.
        stop_wanted: Is set when `Trainer.stop` is called on this worker.
    """

    def __init__(
        self,
        job: Job,
        *,
        began: float,
        state: TrainState,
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
        self._checkpointer = checkpointer
        self._display = display
        self._stop_wanted = stop_wanted
        self._hooks = Hooks(trainer, callbacks, state.group.exchange, self._wait_for_disk)
        self._time = TimeSheet(state.group.exchange, began)
        self._training_log = TrainingLog(state)
        self._best = BestChoice(state.progress, state.config, warns=state.group.is_chief)
        self._validator: Validator | None = None
        if job.valid:
            self._validator = Validator(
                job.valid,
                state=state,
                evaluator=evaluator,
                best=self._best,
                hooks=self._hooks,
                checkpointer=checkpointer,
                display=display,
                time_sheet=self._time,
                between_blocks=self._between_validation_blocks,
            )
        self._block = job.block_at(state.progress.step)
        self._status = state.resume()

        # An epoch's length, or None if only the end of the data will tell.
        self._batches_per_epoch = job.train.batches
        if job.steps_per_epoch:
            self._batches_per_epoch = job.steps_per_epoch * state.config.accum_steps
        self._expected_epoch_steps: int | None = None  # For the display.
        if self._batches_per_epoch:
            self._expected_epoch_steps = self._steps_for(self._batches_per_epoch)

        # The decisions that all workers share, as of the last call of `_agree`.
        self._block_steps = 1
        self._save_due = False
        self._stopping = False
        self._signal = 0  # The number of a stop signal that any worker received, or 0.

    def run(self) -> None:
        """Trains until the job is done or stopped, and returns once the run is saved.

        Raises:
            Interrupted: If any worker received a stop signal, such as SIGTERM.
        """
        first_step = self._progress.step
        self._time.switch_to("other")
        try:
            self._train()
        except _StopSignal:
            self._save_due = True
        if self._save_due:
            self._save()
        with self._time.during("saving"):
            self._checkpointer.wait_for_bucket()
        self._agree()

        best = self._progress.best
        if best and self._best.out_of_patience:
            self._display.say(f"Stopped early: {best['monitor']} was best at step {best['step']}.")
        if self._progress.step != first_step:
            self._report_time()
        if self._signal:
            raise self._interruption()

    # The course of a job.

    def _train(self) -> None:
        """Runs epochs until the last is done, or until a stop or early stopping ends the job."""
        if self._progress.best and not self._checkpointer.recover_best():
            self._replace_lost_best()
        epochs = self._job.epochs
        while True:
            self._agree()
            has_all_epochs = epochs is not None and self._progress.epoch > epochs
            if has_all_epochs or self._should_stop():
                return
            self._raise_if_signalled()
            self._run_epoch()

    def _run_epoch(self) -> None:
        """Trains to the end of the current epoch, or returns early if the job must stop."""
        progress = self._progress
        self._display.begin_epoch(progress.epoch, self._job.epochs, self._expected_epoch_steps)
        if progress.epoch_steps == 0:
            self._hooks.before_epoch()
        self._training_log.begin_epoch()

        data_has_more = True
        while data_has_more and progress.epoch_batches != self._batches_per_epoch:
            valid_interval = self._config.valid_interval
            if self._validator and self._is_due(valid_interval, progress.validated_step):
                self._record("valid", self._validate(self._validator))
                self._agree()
            if self._save_due:
                self._save()
            if self._should_stop():
                self._save_due = True  # A later `fit` may finish the epoch.
                return
            self._raise_if_signalled()

            data_has_more = self._run_block()
            if self._is_due(self._config.log_interval, progress.logged_step):
                self._log()
            else:
                seconds_per_step = self._block.steps_per_loop.seconds_per_step
                self._display.advance(progress.epoch_steps, seconds_per_step)
        self._end_epoch()

    def _end_epoch(self) -> None:
        """Validates, records the epoch, moves on to the next, and saves the run."""
        progress = self._progress
        if progress.epoch_steps == 0:
            raise InputError(
                f"The training data gave no batch in epoch {progress.epoch}. Is it empty, smaller "
                "than a batch with drop_remainder, or a generator that can be read only once?"
            )
        row = self._training_log.epoch_row(self._status)
        self._display.show_training(row, progress.epoch_steps, last=True)
        self._training_log.advise(row, self._display)
        if self._validator:
            row.update(self._validate(self._validator))
        row["seconds"] = self._training_log.epoch_seconds
        untimed = {name: value for name, value in row.items() if name not in TIMINGS}
        progress.history.append({"step": progress.step, "epoch": progress.epoch, **untimed})
        self._record("epoch", row)

        # Where the length is unknown, this epoch's is the best guess for the next.
        self._expected_epoch_steps = progress.epoch_steps
        self._job.train.last_length = progress.epoch_batches
        self._state.metrics.reset()
        progress.next_epoch()
        self._agree()
        self._save(ended_epoch=progress.epoch - 1)

    def _is_due(self, interval: int | None, last_done_at: int) -> bool:
        """Tells whether work that is done every `interval` steps is still to do at this step."""
        step = self._progress.step
        return interval is not None and step % interval == 0 and last_done_at < step

    def _should_stop(self) -> bool:
        return self._stopping or self._best.out_of_patience

    # Blocks of steps.

    def _run_block(self) -> bool:
        """Trains one block of steps, and returns False if the data ran out during it."""
        progress = self._progress
        feed = self._job.train
        limit = self._batches_for_block()
        self._state.require_unchanged()
        with self._time.during("input"):
            iterator = feed.at(progress.position)
        with self._time.during("steps"):
            report = blocks.run(self._group, feed, self._block.run, iterator, limit)
        reducing_seconds, *status = report.extras
        self._status = Status(*status)

        steps = self._steps_for(report.batches)
        data_ended = report.batches < limit
        had_last_batch = data_ended or report.batches >= self._batches_left_in_pass()
        progress.advance(steps, report.batches)
        feed.reached(progress.position)
        if report.batches:
            own_shard = feed.shards is not None and feed.shards > 1
            self._state.variables.values.count_batches(report.local_batches, own_shard=own_shard)
        self._record_block_time(report, reducing_seconds, had_last_batch)

        self._block = self._job.block_at(progress.step)
        self._agree(report.checksum)
        if self._is_due(self._config.checkpoint_interval, last_done_at=progress.step - steps):
            self._save_due = True
        self._require_finite_steps()
        return not data_ended

    def _batches_for_block(self) -> int:
        """Calls the callbacks' `before_steps`, and returns the most batches for the next block.

        The block must not run past the next log, validation, checkpoint, change in which layers
        train, or end of an epoch.
        """
        progress = self._progress
        config = self._config
        feed = self._job.train
        step_limits = [self._block_steps, *self._hooks.before_steps()]
        for interval in (config.log_interval, config.valid_interval, config.checkpoint_interval):
            if interval:
                step_limits.append(interval - progress.step % interval)
        left_in_stage = self._state.stages.steps_left(progress.step)
        if left_in_stage:
            step_limits.append(left_in_stage)
        if feed.batches and not self._block.steps_per_loop.saw_last_batch:
            # The last batch may be smaller, which recompiles the step, so it gets its own block.
            batches_before_last = int(self._batches_left_in_pass()) - 1
            step_limits.append(max(batches_before_last // config.accum_steps, 1))
        feeds_limit = feed.most_batches(progress.epoch_batches)
        if feeds_limit < math.inf:
            step_limits.append(self._steps_for(feeds_limit))

        batches = min(step_limits) * config.accum_steps
        if self._batches_per_epoch:
            return min(batches, self._batches_per_epoch - progress.epoch_batches)
        return batches

    def _steps_for(self, batches: float) -> int:
        """Returns how many steps `batches` batches make, at `accum_steps` each, rounded up."""
        return math.ceil(batches / self._config.accum_steps)

    def _batches_left_in_pass(self) -> float:
        """Returns how many batches the data has until it starts again; infinity if unknown."""
        length = self._job.train.batches
        if not length:
            return math.inf
        return length - self._progress.batches % length

    def _record_block_time(
        self, report: blocks.BlockReport, reducing_seconds: float, had_last_batch: bool
    ) -> None:
        """Uses a block's duration to size the next block, and adds it to the timing statistics."""
        steps = self._steps_for(report.batches)
        pace = self._block.steps_per_loop
        expected_seconds = steps * pace.seconds_per_step
        warm = pace.note(steps, report.seconds, had_last_batch=had_last_batch)
        self._training_log.note_block(steps, report.seconds, report.input_seconds, warm=warm)
        if warm:  # Nothing was traced or compiled in the block.
            self._time.note_block(report.input_seconds, reducing_seconds)
        else:
            self._time.note_compilation(max(report.seconds - expected_seconds, 0))

    def _require_finite_steps(self) -> None:
        if self._status.skipped_in_a_row >= MOST_SKIPS:
            raise RunError(
                f"Training diverged: by step {self._progress.step}, {MOST_SKIPS} steps in a row "
                "had a loss or gradient that was not finite. The last good checkpoint is kept. "
                "Look for NaN in the data, or lower the learning rate."
            )

    # Synchronization between workers.

    def _agree(self, checksum: float = 0) -> None:
        """Synchronizes the workers on the next block's length, and on whether to save or stop.

        Every worker must call it. The shortest proposed block is used, and a save, a stop or a
        signal on any worker applies to all. If every worker reads the whole data set, `checksum` is
        a hash of the last block's labels, and otherwise 0. InputError is raised if it differs.
        """
        self._checkpointer.check()
        requests = [
            -self._block.steps_per_loop.block_steps,  # Negated, so that the shortest block wins.
            self._checkpointer.overdue(),
            self._stop_wanted.is_set(),
            signals.received(),
        ]
        negated_steps, overdue, stop, signal = blocks.agree(self._group, requests, checksum)
        self._block_steps = -int(negated_steps)
        self._save_due |= bool(overdue)
        self._stopping = bool(stop)
        self._signal = int(signal)

    def _raise_if_signalled(self) -> None:
        """Raises `_StopSignal` if any worker has received a stop signal, such as SIGTERM.

        It looks only at the result of the last synchronization (`_agree`), so all workers raise at
        the same step. `run` catches the exception and saves a checkpoint.
        """
        if self._signal:
            raise _StopSignal

    def _interruption(self) -> Interrupted:
        """Returns the error for a stop signal. Only the chief's has a message."""
        if not self._group.is_chief:
            return Interrupted()
        when = f"at step {self._progress.step}."
        if self._checkpointer.saves:
            when += " Saved; the same command continues the run."
        return signals.interruption(self._signal, when)

    # Validation.

    def _validate(self, validator: Validator) -> dict[str, float]:
        """Validates, and returns the metrics. New best weights also make a checkpoint due."""
        validation = validator.validate()
        self._save_due |= validation.saved_best
        return validation.metrics

    def _between_validation_blocks(self) -> None:
        self._agree()
        self._raise_if_signalled()

    def _replace_lost_best(self) -> None:
        """Makes the current weights the best, after the file of the best weights has been lost.

        Without validation data, the run is left with no best weights.
        """
        self._best.forget()
        if self._validator:
            self._validator.validate_anew()
        self._save()

    # Saving and reporting.

    def _save(self, ended_epoch: int | None = None) -> None:
        self._save_due = False
        with self._time.during("saving"):
            self._checkpointer.save(ended_epoch)

    def _wait_for_disk(self) -> None:
        with self._time.during("saving"):
            self._checkpointer.wait_for_disk()

    def _log(self) -> None:
        """Records the training metrics at the end of a log interval."""
        self._record("train", self._training_log.end_interval(self._status))
        # A callback may have called `stop`. Several workers must first synchronize on that.
        if self._group.workers == 1:
            self._stopping = self._stop_wanted.is_set()

    def _record(self, event: str, metrics: Mapping[str, float]) -> None:
        """Adds a row to metrics.jsonl, shows it, and passes it to the callbacks.

        `event` is "train" (the end of a log interval), "valid" or "epoch".
        """
        progress = self._progress
        record = {"event": event, "step": progress.step, "epoch": progress.epoch, **metrics}
        progress.rows += 1
        self._checkpointer.add_row(record)
        if event == "train":
            self._display.show_training(record, progress.epoch_steps)
        else:
            is_best = self._validator is not None and self._best.is_at_this_step
            self._display.summary(record, is_best=is_best)
        self._hooks.on_record(record)

    def _report_time(self) -> None:
        """Shows and stores the job's seconds by activity. Every worker must call it."""
        time_use = self._time.close()
        if time_use:
            self._display.time_use(time_use)
            self._checkpointer.add_time_use(time_use)
        self._checkpointer.wait_for_disk()
