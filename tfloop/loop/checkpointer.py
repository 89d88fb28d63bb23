"""Writes a run's checkpoints, best weights and history, and restores them on resuming."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfloop.errors import InputError, RunError, log
from tfloop.loop import layer_state
from tfloop.loop.train_state import TrainState
from tfloop.run import files, history, resuming
from tfloop.run.folder import LostBest, RunFolder, Weights
from tfloop.run.frozen import LostFrozen
from tfloop.tracking.callback import Callback


class Checkpointer:
    """Every worker calls these methods; the chief alone writes. Without a folder they do nothing.

    `described` is what `run_description.describe` gives.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        state: TrainState,
        callbacks: Sequence[Callback],
        described: Mapping[str, Any],
    ) -> None:
        self._folder, self._state, self._group = folder, state, state.group
        self._callbacks, self._described = callbacks, described
        self._writes = folder if state.group.is_chief else None
        self._rows: history.Writer | None = None
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def opened(self) -> Iterator[bool]:
        """Claims the folder and, if no step was taken, restores. Tells whether it did."""
        progress, folder = self._state.progress, self._writes
        with contextlib.ExitStack() as stack:
            if folder:
                stack.enter_context(folder.claimed())
            self._catch_up()
            restored = bool(self._folder and not progress.step and self._restore(self._folder))
            if folder:
                if not progress.step:
                    folder.clear_for_new_run()
                elif not restored:
                    _require_history(folder, progress.rows)
                if not restored or not folder.model.exists():
                    files.write_json(folder.model, self._described["model"])
                    if self._described["data"]:
                        files.write_json(folder.data_spec, self._described["data"])
                folder.frozen.keep(self._state.frozen_arrays())
                self._rows = history.Writer(folder.metrics, progress.rows, progress.step)
                stack.callback(self._rows.close)
            yield restored

    def write(self, record: Mapping[str, Any]) -> None:
        if self._rows:
            self._rows.write(record)

    def overdue(self) -> bool:
        minutes = self._state.config.checkpoint_minutes
        return bool(self._folder and minutes and time.monotonic() - self._saved_at > 60 * minutes)

    def save_best(self, best: dict[str, Any]) -> None:
        """Stores the weights that the model holds now."""
        model = self._state.model
        own = layer_state.capture(model) if self._folder else {}
        if self._writes:
            weights = Weights(best, self._state.variables.first(model.weights), own)
            self._writes.save_best(weights, self._state.frozen())

    def has_best(self) -> bool:
        """For a run that had best weights: whether it still does, from a checkpoint if need be."""
        whole = True
        if self._writes:
            try:
                weights = self._writes.weights("best")
                if not files.is_whole(self._writes.best):
                    self._writes.save_best(weights, self._state.frozen())
            except (LostBest, LostFrozen):
                self._writes.remove(self._writes.best)
                whole = False
        return self._group.gather_json(whole)[0]

    def save(self, ended_epoch: int | None = None) -> None:
        if not self._folder:
            return
        (header, arrays), config = self._state.capture(), self._state.config
        if self._writes and self._rows:
            header["fixed"] = self._described["fixed"]
            header["callbacks"] = [[c.state_key(), _state_of(c)] for c in self._callbacks]
            every, step = config.keep_every_epochs, self._state.progress.step
            lasting = ended_epoch if every and ended_epoch and not ended_epoch % every else None
            self._rows.sync()
            archive = self._writes.without_frozen(header, arrays, self._state.frozen())
            self._writes.checkpoints.save(step, *archive, config.keep_checkpoints, lasting)
            self._writes.upload()
        self._group.meet()  # Nobody goes on, or reports success, before the files are there.
        self._saved_at = time.monotonic()

    def check_uploads(self) -> None:
        """Raises if one has given up, or another job has the run."""
        if self._writes:
            self._writes.uploaded(0)

    def await_uploads(self) -> None:
        """Returns, on all workers, once the bucket has what was saved."""
        if not self._folder:
            return
        # A short wait at a time, or the other workers would take the chief for lost.
        while not self._group.exchange([not self._writes or self._writes.uploaded(1)]).all():
            pass
        self._folder.refresh()

    def _catch_up(self) -> None:
        """Gives the other workers the folder as the chief found it when it had the lock."""
        if self._folder:
            self._group.meet()
            self._folder.refresh()

    def _restore(self, folder: RunFolder) -> bool:
        checkpoint = folder.checkpoints.newest(warn=self._group.is_chief)
        step = checkpoint.header["progress"]["step"] if checkpoint else -1
        if len(set(self._group.exchange([step])[:, 0])) > 1:
            raise RunError(f"The workers see different checkpoints. All must share {folder.place}.")
        if not checkpoint:
            return False
        spare = self._state.frozen_arrays() if "frozen" in checkpoint.header else {}
        folder.frozen.fill(checkpoint.header, checkpoint.arrays, spare)
        resuming.require_same(folder, checkpoint, self._described, self._state.model.weights)
        for doubt in resuming.doubts(folder, self._described["model"]) if self._writes else ():
            log.warning(doubt)
        self._state.restore(checkpoint)
        states = list(checkpoint.header["callbacks"])
        for callback in self._callbacks:  # By class, so that callbacks may come and go.
            if stored := next((s for s in states if s[0] == callback.state_key()), None):
                states.remove(stored)
                if stored[1] is not None:
                    callback.set_state(stored[1])
        return True


def _require_history(folder: RunFolder, rows: int) -> None:
    if folder.in_bucket and len(history.read(folder.metrics)) < rows:
        raise InputError(
            f"{folder.place} lacks this Trainer's last steps, as after a failed upload. Make a new "
            "Trainer, which resumes from what is there."
        )


def _state_of(callback: Callback) -> Any:
    state = callback.get_state()
    try:
        json.dumps(state)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{type(callback).__name__}.get_state must return JSON: {error}."
        ) from None
    return state
