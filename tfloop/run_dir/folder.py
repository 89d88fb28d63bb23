"""Where things are in a run's folder."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfloop import storage
from tfloop.errors import InputError, log
from tfloop.run_dir import background, history
from tfloop.run_dir.checkpoints import Checkpoint, Checkpoints
from tfloop.run_dir.frozen import FrozenArrays
from tfloop.run_dir.remote.mirror import mirror_of
from tfloop.storage import files
from tfloop.util.lock import locked

LAYER_STATE = "layer_state"


class Weights(NamedTuple):
    header: dict[str, Any]  # Their `step`; for the best, also its `monitor`, `value` and `epoch`.
    values: list[np.ndarray]  # In the order of `model.weights`.
    layer_state: Mapping[str, np.ndarray]


class LostBest(InputError):
    """A run had best weights, and has them no more."""


def numbered(group: str, arrays: Sequence[Any]) -> dict[str, Any]:
    """Names for storing a list of arrays in an archive."""
    return {f"{group}/{i:05}": array for i, array in enumerate(arrays)}


def members(group: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The list that `numbered` stored."""
    return [arrays[name] for name in sorted(arrays) if name.startswith(f"{group}/")]


class RunFolder:
    """Its paths are local. For a URL they lie in a copy, which is fresh when this is made.

    Attributes:
        place: The folder as the user knows it: a path, or the URL.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._mirror = mirror = mirror_of(storage.checked(path))
        self.path = mirror.path if mirror else Path(path).expanduser()
        self.place: Path | str = mirror.url if mirror else self.path
        self.flags = self.path / "flags.cfg"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model.json"
        self.data_spec = self.path / "data.json"
        self.report = self.path / "report.html"
        self.command = self.path / "command.json"
        self.identity = self.path / "tracking.json"
        self.time_use = self.path / "time.json"
        self.best = self.path / "best" / "weights.npz"
        self.thresholds = self.path / "best" / "thresholds.json"
        self.frozen = FrozenArrays(self.path / "frozen.npz")
        self.checkpoints = Checkpoints(self.path / "checkpoints", mirror)
        self.refresh()

    @property
    def in_bucket(self) -> bool:
        return self._mirror is not None

    def exists(self) -> bool:
        return self._mirror.exists if self._mirror else self.path.exists()

    def refresh(self) -> None:
        """Catches up with this process's own saves, and with what others wrote to the bucket."""
        background.wait_for_writes(self.path)
        if self._mirror:
            self._mirror.refresh()

    def upload(self) -> None:
        """During a claim: begins to send the files to the bucket, as they are now."""
        if self._mirror:
            self._mirror.push()

    def uploaded(self, seconds: float | None = None) -> bool:
        """Waits so long for the uploads, and tells whether they are done. Raises if one gave up."""
        uploads = self._mirror and self._mirror.uploads
        return uploads.wait(seconds) if uploads else True

    def publishing(self, path: Path) -> contextlib.AbstractContextManager[None]:
        """Wraps the writing of a file that needs no claim."""
        return self._mirror.publishing(path) if self._mirror else contextlib.nullcontext()

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        if self._mirror:
            self._mirror.remove(path)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes this process the folder's one writer, and clears what a killed one left."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held = stack.enter_context(locked(self.path / ".lock", wait=False))
                if self._mirror:
                    stack.enter_context(self._mirror.claimed())
                elif not held:
                    log.warning(f"{self.path} has no file locks; a second job is not noticed.")
            except BlockingIOError:
                raise InputError(
                    f"Another job is training in {self.place}. Stop it, or use another model_dir."
                ) from None
            except OSError as error:
                raise InputError(f"Cannot use model_dir {self.place}: {error.strerror}.") from error
            for directory in (self.path, self.best.parent, self.checkpoints.directory):
                for leftover in directory.glob(f".*{files.PARTIAL}"):
                    leftover.unlink(missing_ok=True)
            yield

    def clear_for_new_run(self) -> None:
        """Drops what a run left that was killed before its first checkpoint, and nothing more."""
        epochs = sum(row.get("event") == "epoch" for row in history.read(self.metrics))
        if epochs > 1 or (self.best.exists() and self.report.exists()):
            raise InputError(
                f"{self.place} holds a run whose checkpoints are gone, so it cannot go on, and a "
                "new run would overwrite it. Use another model_dir."
            )
        self.remove(self.best)
        self.remove(self.frozen.path)
        self.remove(self.time_use)

    def require_run(self, flag: str) -> None:
        if not self.best.exists() and not self.checkpoints.paths():
            cause = "holds no checkpoint" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{flag}: {self.place} {cause}. It must be the model_dir of a run.")

    def save_best(self, weights: Weights, frozen: Iterable[str] = ()) -> None:
        arrays = {**numbered("weights", weights.values), **weights.layer_state}
        files.write_archive(self.best, *self.without_frozen(weights.header, arrays, frozen))

    def without_frozen(
        self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], frozen: Iterable[str]
    ) -> tuple[dict[str, Any], Mapping[str, np.ndarray]]:
        """`frozen` names the variables that have not changed; layers' own state seldom does."""
        return self.frozen.without(header, arrays, [*frozen, *_layer_state(arrays)])

    def weights(self, which: str) -> Weights:
        """The model's "best" or "last" weights."""
        if which not in ("best", "last"):
            raise InputError(f"which must be 'best' or 'last', not {which!r}.")
        self.require_run("model_dir")
        loss = f"{storage.shown(self.best)} is missing"
        if which == "best" and self.best.exists():
            try:
                header, arrays = files.read_archive(self.best)
                self.frozen.fill(header, arrays, {})
                return _weights(header, arrays)
            except files.Damaged as damage:
                loss = str(damage)
        checkpoint = self.checkpoints.newest()
        if checkpoint is None:
            raise InputError(f"{loss}." if which == "best" else f"{self.place} has no checkpoint.")
        self.frozen.fill(checkpoint.header, checkpoint.arrays, {})
        progress = checkpoint.header["progress"]
        if which == "last":
            return _weights({"step": progress["step"]}, checkpoint.arrays)
        if not progress["best"]:
            if progress["validated_step"]:
                log.warning(f"No validation of {self.place} was finite, so its last weights serve.")
            return _as_validated({"step": progress["step"]}, checkpoint)
        if not (checkpoint := self.checkpoints.at(progress["best"]["step"])):
            raise LostBest(
                f"{loss}, and no checkpoint holds those best weights. --weights=last, or "
                "load_model(which='last'), gives the newest."
            )
        log.warning(f"{loss}. Taking the same best weights from {storage.shown(checkpoint.path)}.")
        self.frozen.fill(checkpoint.header, checkpoint.arrays, {})
        return _as_validated(progress["best"], checkpoint)


def _weights(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Weights:
    return Weights(header, members("weights", arrays), _layer_state(arrays))


def _layer_state(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: array for name, array in arrays.items() if name.startswith(f"{LAYER_STATE}/")}


def _as_validated(header: dict[str, Any], checkpoint: Checkpoint) -> Weights:
    """A checkpoint's weights, with the moving averages in their places."""
    weights = _weights(header, checkpoint.arrays)
    for place, average in zip(
        checkpoint.header["averaged"], members("averages", checkpoint.arrays)
    ):
        weights.values[place] = average
    return weights
