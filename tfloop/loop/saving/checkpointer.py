"""Saves a run's checkpoints, best weights and history behind the steps, and restores them."""

import contextlib
import functools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfloop.errors import InputError, RunError, log
from tfloop.loop.saving.run_writer import RunWriter, Unwritten
from tfloop.loop.state import layer_state
from tfloop.loop.state.train_state import TrainState
from tfloop.run_dir import history, resuming, time_use
from tfloop.run_dir.checkpoints import Checkpoint
from tfloop.run_dir.folder import LostBest, RunFolder, Weights
from tfloop.run_dir.frozen import LostFrozen
from tfloop.storage import files
from tfloop.tracking.callback import Callback


class Checkpointer:
    """Copies a run's state to the chief's host, where a thread writes it while training goes on.

    Every worker calls these methods, and the chief alone writes. Without a folder they do nothing.
    At most one copy of the state waits to be written: the next is not taken until it is on the
    disk.

    Args:
        folder: The run's folder, if it has one.
        state: What is saved.
        callbacks: Their state is saved too.
        described: What `run_description.describe` gives.
        unwritten: What an earlier `fit` of this trainer failed to write.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        state: TrainState,
        callbacks: Sequence[Callback],
        described: Mapping[str, Any],
        unwritten: Unwritten,
    ) -> None:
        self._unwritten = unwritten
        self._folder = folder
        self._state = state
        self._exchange = state.group.exchange
        self._callbacks = callbacks
        self._described = described
        self._output: RunWriter | None = None  # Only the chief has one.
        self._saved_at = time.monotonic()
        # The arrays of the best weights by their variables' ids, for the checkpoint of that step.
        self._copied: dict[int, np.ndarray] = {}

    @property
    def saves(self) -> bool:
        """Whether the run has a folder."""
        return self._folder is not None

    @contextlib.contextmanager
    def opened(self) -> Iterator[bool]:
        """Claims the folder and, if no step was taken, restores the run. Tells whether it did."""
        folder = self._folder
        if not folder:
            yield False
            return
        is_chief = self._state.group.is_chief
        with contextlib.ExitStack() as stack:
            if is_chief:
                stack.enter_context(folder.claimed())
            # The other workers must see the folder as the chief found it when it had the lock.
            self._exchange.meet()
            folder.refresh()
            restored = not self._state.progress.step and self._restore(folder)
            if is_chief:
                self._prepare(folder, restored)
                self._output = stack.enter_context(RunWriter(folder, self._state, self._unwritten))
            yield restored

    def add_row(self, record: Mapping[str, Any]) -> None:
        """Adds a row to metrics.jsonl, behind all that was saved before."""
        if self._output:
            self._output.add_row(record)

    def add_time_use(self, job: time_use.TimeUse) -> None:
        """Adds this job's time to that of the run."""
        if self._output:
            path = self._output.folder.time_use
            self._output.writer.submit(functools.partial(time_use.add, path, job))

    def overdue(self) -> bool:
        """Tells whether `checkpoint_minutes` have passed since the last checkpoint."""
        minutes = self._state.config.checkpoint_minutes
        return bool(self._folder and minutes and time.monotonic() - self._saved_at > 60 * minutes)

    def save_best(self, best: dict[str, Any], *, share: bool) -> None:
        """Saves the weights that the model holds for a validation as the best.

        Args:
            best: Their monitored value and their place in the run.
            share: Whether they stay as they are until the next checkpoint, which then needs no
                copy of its own.
        """
        if not self._folder:
            return
        self._wait_for_last_checkpoint()
        variables = self._state.variables
        layers_own = layer_state.capture(variables.model)
        if not self._output:
            return
        values = variables.first(variables.model.weights)
        self._output.add_best(Weights(dict(best), values, layers_own))
        if share:
            # In validation, a weight that has a moving average holds that.
            averages = {id(weight): average for weight, average in variables.averages}
            for weight, value in zip(variables.model.weights, values):
                self._copied[id(averages.get(id(weight), weight))] = value

    def save(self, ended_epoch: int | None = None) -> None:
        """Saves a checkpoint. `ended_epoch` is the epoch that it ends, if it ends one."""
        if not self._folder:
            return
        self._wait_for_last_checkpoint()
        header, arrays = self._state.capture(self._copied)
        self._copied = {}
        if self._output:
            header["fixed"] = self._described["fixed"]
            header["shards"] = self._described["shards"]
            header["callbacks"] = [[c.state_key(), _state_of(c)] for c in self._callbacks]
            self._output.add_checkpoint(header, arrays, ended_epoch)
        self._saved_at = time.monotonic()

    def has_best(self) -> bool:
        """Tells whether the run still has its best weights, from a checkpoint if need be."""
        whole = True
        self.wait_for_disk()
        if self._output:
            folder = self._output.folder
            try:
                weights = folder.weights("best")
                if not files.is_whole(folder.best):
                    folder.save_best(weights, self._state.frozen())
            except (LostBest, LostFrozen):
                folder.remove(folder.best)
                whole = False
        return self._exchange.all_true(whole)

    def check(self) -> None:
        """Raises if a write or an upload has failed, or another job has taken the run."""
        if self._output:
            self._output.writer.check()
            self._output.folder.uploaded(0)

    def wait_for_disk(self) -> None:
        """Returns, on all workers, once all that was saved is in the chief's folder."""
        if self._folder:
            self._wait_for_write(None)

    def wait_for_bucket(self) -> None:
        """Returns, on all workers, once all that was saved is on the disk and in any bucket."""
        if not self._folder:
            return
        self.wait_for_disk()
        output = self._output
        self._exchange.wait_for_all(lambda seconds: not output or output.folder.uploaded(seconds))
        self._folder.refresh()

    def _wait_for_last_checkpoint(self) -> None:
        self._wait_for_write(self._output.last_checkpoint if self._output else None)

    def _wait_for_write(self, number: int | None) -> None:
        def is_written(seconds: float) -> bool:
            if not self._output:
                return True
            over = self._output.writer.wait(seconds, number)
            self._output.writer.check()
            return over

        self._exchange.wait_for_all(is_written)

    def _prepare(self, folder: RunFolder, restored: bool) -> None:
        """Writes the files that do not change during a run."""
        progress = self._state.progress
        if not progress.step:
            folder.clear_for_new_run()
        elif not restored:
            _require_history(folder, progress.rows - len(self._unwritten.rows))
        if not restored or not folder.model.exists():
            files.write_json(folder.model, self._described["model"])
            if self._described["data"]:
                files.write_json(folder.data_spec, self._described["data"])
        folder.frozen.keep(self._state.frozen_arrays())

    def _restore(self, folder: RunFolder) -> bool:
        is_chief = self._state.group.is_chief
        checkpoint = folder.checkpoints.newest(warn=is_chief)
        step = checkpoint.header["progress"]["step"] if checkpoint else -1
        if self._exchange.smallest(step) != self._exchange.largest([step])[0]:
            raise RunError(f"The workers see different checkpoints. All must share {folder.place}.")
        if not checkpoint:
            return False
        spare = self._state.frozen_arrays() if "frozen" in checkpoint.header else {}
        folder.frozen.fill(checkpoint.header, checkpoint.arrays, spare)
        resuming.require_same(folder, checkpoint, self._described, self._state.model.weights)
        if is_chief:
            for doubt in resuming.doubts(folder, self._described["model"]):
                log.warning(doubt)
        self._state.restore(checkpoint)
        self._restore_callbacks(checkpoint)
        self._follow_new_shards(checkpoint)
        return True

    def _restore_callbacks(self, checkpoint: Checkpoint) -> None:
        """Matches states by the callbacks' keys, so that callbacks may come and go."""
        states = list(checkpoint.header["callbacks"])
        for callback in self._callbacks:
            stored = next((entry for entry in states if entry[0] == callback.state_key()), None)
            if stored:
                states.remove(stored)
                if stored[1] is not None:
                    callback.set_state(stored[1])

    def _follow_new_shards(self, checkpoint: Checkpoint) -> None:
        """A place in `PerWorker` data means nothing once that is divided in another way."""
        before = checkpoint.header.get("shards") or 1
        now = self._described["shards"] or 1
        if before == now:
            return
        progress = self._state.progress
        effect = "The batches from here on are not those of an unbroken run."
        if progress.epoch_steps:
            effect = (
                f"Epoch {progress.epoch} starts again from its first batch, with the weights of "
                f"step {progress.step}, so some examples count twice in it."
            )
            progress.restart_epoch()
            self._state.metrics.reset()
        if self._state.group.is_chief:
            log.warning(
                f"The training data was divided among {before} worker(s), and is now among {now}. "
                f"{effect} Unless each worker's batches change in size, the global batch does."
            )


def _require_history(folder: RunFolder, rows: int) -> None:
    if folder.in_bucket and len(history.read(folder.metrics)) < rows:
        raise InputError(
            f"{folder.place} lacks this Trainer's last steps, as after a failed upload. Make a new "
            "Trainer, which resumes from what is there."
        )


def _state_of(callback: Callback) -> Any:
    """Returns a copy of a callback's state, which the callback may change during the write."""
    state = callback.get_state()
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{type(callback).__name__}.get_state must return JSON: {error}."
        ) from None
