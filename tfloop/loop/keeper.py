"""What a run writes to its folder, and takes back from it on resuming."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfloop.data.feeds import Feed
from tfloop.data.fingerprints import same_data
from tfloop.errors import InputError, RunError
from tfloop.loop import description, layer_state
from tfloop.loop.engine import Engine
from tfloop.loop.progress import Options, Progress
from tfloop.loop.state import require_shapes
from tfloop.run import files, history
from tfloop.run.folder import LostBest, RunFolder, Weights, members
from tfloop.tracking.callback import Callback

# Nothing is known of a user's own data set, and validation may begin or end.
_DATA = {
    "train_data": "the training data (train_files)",
    "valid_data": "the validation data (valid_files)",
}


class Keeper:
    """Every worker calls these methods; the chief alone writes. Without a folder they do nothing.

    `fixed` are the settings that give a position in the data its meaning.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        engine: Engine,
        options: Options,
        callbacks: Sequence[Callback],
        fixed: Mapping[str, Any],
    ) -> None:
        self._folder, self._engine, self._options = folder, engine, options
        self._callbacks, self._fixed = callbacks, fixed
        self._writes = folder if engine.team.is_chief else None
        self._rows: history.Writer | None = None
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def opened(self, live: Progress, feed: Feed) -> Iterator[Progress]:
        """Claims the folder, and gives the progress: a checkpoint's, if `live` is new."""
        with contextlib.ExitStack() as stack:
            if self._writes:
                stack.enter_context(self._writes.claimed())
            progress = live if live.step else self._restore(feed) or live
            if self._writes:
                if not progress.step:
                    self._writes.clear_for_new_run()
                if progress is live or not self._writes.model.exists():
                    description.write(self._writes, self._engine, feed)
                self._rows = history.Writer(self._writes.metrics, progress.rows, progress.step)
                stack.callback(self._rows.close)
            yield progress

    def write(self, record: Mapping[str, Any]) -> None:
        if self._rows:
            self._rows.write(record)

    def overdue(self) -> bool:
        minutes = self._options.checkpoint_minutes
        return bool(self._folder and minutes and time.monotonic() - self._saved_at > 60 * minutes)

    def save_best(self, best: Mapping[str, Any]) -> None:
        """Stores the weights that the model holds now."""
        model = self._engine.model
        own = layer_state.capture(model) if self._folder else {}
        if self._writes:
            self._writes.save_best(
                Weights(dict(best), self._engine.state.first(model.weights), own)
            )

    def has_best(self) -> bool:
        """For a run that had best weights: whether it still does, from a checkpoint if need be."""
        whole = True
        if self._writes and not files.is_whole(self._writes.best):
            try:
                self._writes.save_best(self._writes.weights("best"))
            except LostBest:
                self._writes.best.unlink(missing_ok=True)
                whole = False
        return self._engine.team.gather_json(whole)[0]

    def save(self, progress: Progress, ended_epoch: int | None = None) -> None:
        if not self._folder:
            return
        engine, every = self._engine, self._options.keep_every_epochs
        arrays = engine.state.capture(self._shared(), engine.train_meters.variables)
        if self._writes and self._rows:
            header = {
                "progress": dataclasses.asdict(progress),
                "fixed": self._fixed,
                "averaged": self._trained(),
                "callbacks": [[c._state_name(), _state_of(c)] for c in self._callbacks],
            }
            self._rows.sync()
            self._writes.checkpoints.save(
                progress.step,
                header,
                arrays,
                keep=self._options.keep_checkpoints,
                lasting_epoch=ended_epoch
                if every and ended_epoch and not ended_epoch % every
                else None,
            )
        engine.team.meet()  # Nobody goes on, or reports success, before the files are there.
        self._saved_at = time.monotonic()

    def _trained(self) -> list[int]:
        """The places of the trainable weights among all."""
        places = {id(weight): i for i, weight in enumerate(self._engine.model.weights)}
        return [places[id(weight)] for weight in self._engine.rule.weights]

    def _shared(self) -> dict[str, Sequence[Any]]:
        rule = self._engine.rule
        optimizer = self._engine.optimizer.variables
        return {"optimizer": optimizer, "averages": rule.averages, "status": [rule.status]}

    def _restore(self, feed: Feed) -> Progress | None:
        if not self._folder:
            return None
        engine = self._engine
        checkpoint = self._folder.checkpoints.newest(warn=engine.team.is_chief)
        progress = Progress(**checkpoint.header["progress"]) if checkpoint else None
        if len(set(engine.team.exchange([progress.step if progress else -1])[:, 0])) > 1:
            raise RunError(
                f"The workers see different checkpoints. All must share {self._folder.path}."
            )
        if not checkpoint or not progress:
            return None
        for name, was in {"replica_invariant": False, **checkpoint.header["fixed"]}.items():
            now = self._fixed.get(name, was)
            if now != was and not (name in _DATA and (None in (now, was) or same_data(was, now))):
                change = f"{_DATA.get(name, name)} was {was} and is now {now}"
                raise description.refusal(self._folder, change)
        if self._folder.model.exists():
            description.require_same(self._folder, engine, feed)
        weights = engine.model.weights
        require_shapes("weights", [a.shape for a in members("weights", checkpoint.arrays)], weights)
        for place in sorted(set(checkpoint.header["averaged"]) ^ set(self._trained())):
            was, now = ("frozen", "trained") if weights[place].trainable else ("trained", "frozen")
            raise description.refusal(
                self._folder, f"{weights[place].path} was {was} and is now {now}"
            )
        engine.state.restore(checkpoint.arrays, self._shared(), engine.train_meters.variables)
        engine.forget_inference()
        states = list(checkpoint.header["callbacks"])
        for callback in self._callbacks:  # By class, so that callbacks may come and go.
            if stored := next((s for s in states if s[0] == callback._state_name()), None):
                states.remove(stored)
                if stored[1] is not None:
                    callback.set_state(stored[1])
        feed.catch_up(progress.position)
        return progress


def _state_of(callback: Callback) -> Any:
    state = callback.get_state()
    try:
        json.dumps(state)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{type(callback).__name__}.get_state must return JSON: {error}."
        ) from None
    return state
