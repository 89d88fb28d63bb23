"""A run's folder: where its files are, who may write them, and how its weights are read."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfloop import storage
from tfloop.errors import InputError, log
from tfloop.run_dir import background, history
from tfloop.run_dir.checkpoints import Checkpoint, Checkpoints
from tfloop.run_dir.frozen import FrozenArrays
from tfloop.run_dir.remote.mirror import mirror_of
from tfloop.storage import atomic, stored_files
from tfloop.util.lock import locked

T = TypeVar("T")

# The name prefix in an archive for what layers store besides their weights, such as a vocabulary.
LAYER_STATE = "layer_state"


class Weights(NamedTuple):
    """The weights of a run's model at one step.

    Attributes:
        header: Their `step`; for the best weights also the `monitor`, its `value` and the `epoch`.
        values: The arrays, in the order of `model.weights`.
        layer_state: What layers store besides weights, such as a vocabulary, by name in an archive.
    """

    header: dict[str, Any]
    values: list[np.ndarray]
    layer_state: Mapping[str, np.ndarray]


class LostBest(InputError):
    """A run's best weights are missing or damaged, and no checkpoint holds them."""


def numbered(group: str, arrays: Sequence[T]) -> dict[str, T]:
    """Returns a list as a dict with the keys "{group}/00000", "{group}/00001", and so on."""
    return {f"{group}/{index:05}": array for index, array in enumerate(arrays)}


def members(group: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Returns the arrays named "{group}/00000", "{group}/00001" and so on, as a list in order."""
    return [arrays[name] for name in sorted(arrays) if name.startswith(f"{group}/")]


class RunFolder:
    """The files of one run, on a disk or in a bucket.

    All its paths are local. For a run in a bucket they lie in this process's copy of the folder,
    which is brought up to date when a `RunFolder` is made.

    Attributes:
        path: The local folder.
        place: The folder as the user knows it: a path, or the URL.
        flags: The flags of `train`, as a flagfile.
        metrics: The history, with a row for each log, validation and epoch.
        model: The description of the model, the task and the optimizer.
        data_spec: How records become examples, and the classes.
        report: The report's page.
        command: The file in which `train` records that it has begun, and last that it has finished.
        identity: The run's identity in MLflow, so that a resumed job logs to the same run.
        time_use: Where the run's time went.
        augmented_examples: A few windows before and after augmentation, for the report.
        teacher_scores: The teacher's scores for the training clips, if the run has a teacher.
        best: The best weights.
        thresholds: The decision thresholds for the best weights.
        frozen: The untrained arrays, which are stored once and not in every checkpoint.
        checkpoints: The checkpoints.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._mirror = mirror_of(storage.checked(path))
        self.place: Path | str
        if self._mirror:
            self.path = self._mirror.path
            self.place = self._mirror.url
        else:
            self.path = Path(path).expanduser()
            self.place = self.path
        self.flags = self.path / "flags.cfg"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model.json"
        self.data_spec = self.path / "data.json"
        self.report = self.path / "report.html"
        self.command = self.path / "command.json"
        self.identity = self.path / "tracking.json"
        self.time_use = self.path / "time.json"
        self.augmented_examples = self.path / "augmented.npz"
        self.teacher_scores = self.path / "teacher.npz"
        self.best = self.path / "best" / "weights.npz"
        self.thresholds = self.path / "best" / "thresholds.json"
        self.frozen = FrozenArrays(self.path / "frozen.npz")
        self.checkpoints = Checkpoints(self.path / "checkpoints", self._mirror)
        self.refresh()

    @property
    def in_bucket(self) -> bool:
        """Whether the run lies in a bucket, so that `path` is only a copy."""
        return self._mirror is not None

    def exists(self) -> bool:
        """Tells whether the folder exists. In a bucket it does if the last refresh saw objects."""
        if self._mirror:
            return self._mirror.exists
        return self.path.exists()

    def refresh(self) -> None:
        """Waits for this process's queued writes, and fetches what others wrote to the bucket."""
        background.wait_for_writes(self.path)
        if self._mirror:
            self._mirror.refresh()

    def upload(self) -> None:
        """Queues the upload of the run's files, as they are now, to the bucket, without waiting.

        It does nothing for a local run, or outside a `with claimed()` block.
        """
        if self._mirror:
            self._mirror.push()

    def wait_for_uploads(self, seconds: float | None = None) -> bool:
        """Waits up to `seconds` for the uploads, and tells whether all have arrived.

        None waits without a limit. If an upload has failed despite retries, this raises its error.
        """
        uploads = self._mirror.uploads if self._mirror else None
        if uploads is None:
            return True
        return uploads.wait(seconds)

    def publishing(self, path: Path) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager in which to write `path`, so that it reaches the run's bucket.

        The run's lock need not be held, so a report can be written at any time. For a local run the
        context manager does nothing.
        """
        if self._mirror:
            return self._mirror.publishing(path)
        return contextlib.nullcontext()

    def remove(self, path: Path) -> None:
        """Deletes one of the run's files, if it exists. The next upload deletes it in a bucket."""
        path.unlink(missing_ok=True)
        if self._mirror:
            self._mirror.remove(path)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the run's lock, and in a bucket its lease, for the length of a `with` block.

        It creates the folder if need be, and deletes the half-written files of a killed job.

        Raises:
            InputError: If another job holds the lock or lease, or if it cannot be written.
        """
        with contextlib.ExitStack() as locks:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                has_file_locks = locks.enter_context(locked(self.path / ".lock", wait=False))
                if self._mirror:
                    locks.enter_context(self._mirror.claimed())
                elif not has_file_locks:
                    log.warning(f"{self.path} has no file locks; a second job is not noticed.")
            except BlockingIOError:
                raise InputError(
                    f"Another job is training in {self.place}. Stop it, or use another model_dir."
                ) from None
            except OSError as error:
                raise InputError(f"Cannot use model_dir {self.place}: {error.strerror}.") from error
            self._remove_partial_files()
            yield

    def _remove_partial_files(self) -> None:
        for directory in (self.path, self.best.parent, self.checkpoints.directory):
            for leftover in directory.glob(f".*{atomic.PARTIAL}"):
                leftover.unlink(missing_ok=True)

    def clear_for_new_run(self) -> None:
        """Removes what is left of a run that was killed before its first checkpoint.

        Raises:
            InputError: If the earlier run got further than that, and has lost its checkpoints.
        """
        epoch_count = sum(row.get("event") == "epoch" for row in history.read(self.metrics))
        # The first epoch's row is written before its checkpoint, so one row proves nothing.
        had_checkpoints = epoch_count > 1 or (self.best.exists() and self.report.exists())
        if had_checkpoints:
            raise InputError(
                f"{self.place} holds a run whose checkpoints are gone, so it cannot go on, and a "
                "new run would overwrite it. Use another model_dir."
            )
        self.remove(self.best)
        self.remove(self.frozen.path)
        self.remove(self.time_use)
        self.remove(self.teacher_scores)

    def require_run(self, flag: str) -> None:
        """Raises InputError, naming `flag`, if there are no best weights and no checkpoints."""
        if not self.best.exists() and not self.checkpoints.paths():
            cause = "holds no checkpoint" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{flag}: {self.place} {cause}. It must be the model_dir of a run.")

    def save_best(self, weights: Weights, frozen: Iterable[str] = ()) -> None:
        """Writes or replaces the file of the best weights.

        `frozen` names the untrained arrays, which are left out if frozen.npz holds the same values.
        """
        arrays = {**numbered("weights", weights.values), **weights.layer_state}
        archive = self.without_frozen(weights.header, arrays, frozen)
        stored_files.write_archive(self.best, archive.header, archive.arrays)

    def without_frozen(
        self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], frozen: Iterable[str]
    ) -> stored_files.Archive:
        """Returns an archive's header and arrays, less the arrays that frozen.npz holds too.

        `frozen` names the variables that have not been trained. The layers' state is compared as
        well, since it seldom changes.
        """
        likely_unchanged = [*frozen, *_layer_state_in(arrays)]
        return self.frozen.without(header, arrays, likely_unchanged)

    def weights(self, which: str) -> Weights:
        """Returns the model's "best" or "last" weights."""
        if which not in ("best", "last"):
            raise InputError(f"which must be 'best' or 'last', not {which!r}.")
        self.require_run("model_dir")
        if which == "best":
            return self._best_weights()
        return self._last_weights()

    def _last_weights(self) -> Weights:
        """Returns the newest checkpoint's trained weights, and not their moving averages."""
        checkpoint = self.checkpoints.newest()
        if checkpoint is None:
            raise InputError(f"{self.place} has no checkpoint.")
        self.frozen.fill(checkpoint.header, checkpoint.arrays, spare={})
        step = checkpoint.header["progress"]["step"]
        return _weights_in(checkpoint.arrays, header={"step": step})

    def _best_weights(self) -> Weights:
        """Returns the best weights from their file, or from a checkpoint if that is unreadable."""
        if not self.best.exists():
            return self._best_from_checkpoints(
                fault=f"{storage.display_name(self.best)} is missing"
            )
        try:
            header, arrays = stored_files.read_archive(self.best)
        except stored_files.Damaged as damage:
            return self._best_from_checkpoints(fault=str(damage))
        self.frozen.fill(header, arrays, spare={})
        return _weights_in(arrays, header)

    def _best_from_checkpoints(self, fault: str) -> Weights:
        """Recovers the best weights from the checkpoint that was written at their step.

        If no validation has chosen any, it returns the newest checkpoint's weights. It raises
        `LostBest` if the best step's checkpoint is gone. `fault` begins the messages, and says what
        is wrong with the best weights' own file, such as "best/weights.npz is missing".
        """
        newest = self.checkpoints.newest()
        if newest is None:
            raise InputError(f"{fault}.")
        self.frozen.fill(newest.header, newest.arrays, spare={})
        progress = newest.header["progress"]
        best = progress["best"]
        if not best:
            if progress["validated_step"]:
                log.warning(f"No validation of {self.place} was finite, so its last weights serve.")
            return _weights_as_validated(newest, header={"step": progress["step"]})

        checkpoint = self.checkpoints.at(best["step"])
        if checkpoint is None:
            raise LostBest(
                f"{fault}, and no checkpoint holds those best weights. --weights=last, or "
                "load_model(which='last'), gives the newest."
            )
        log.warning(
            f"{fault}. Taking the same best weights from {storage.display_name(checkpoint.path)}."
        )
        self.frozen.fill(checkpoint.header, checkpoint.arrays, spare={})
        return _weights_as_validated(checkpoint, header=best)


def _weights_in(arrays: Mapping[str, np.ndarray], header: dict[str, Any]) -> Weights:
    """Picks the model's weights out of an archive's arrays, and gives them this header."""
    return Weights(header, members("weights", arrays), _layer_state_in(arrays))


def _layer_state_in(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: array for name, array in arrays.items() if name.startswith(f"{LAYER_STATE}/")}


def _weights_as_validated(checkpoint: Checkpoint, header: dict[str, Any]) -> Weights:
    """Returns a checkpoint's weights, each replaced by its moving average if it has one."""
    weights = _weights_in(checkpoint.arrays, header)
    averaged_indices = checkpoint.header["averaged"]
    averages = members("averages", checkpoint.arrays)
    for index, average in zip(averaged_indices, averages):
        weights.values[index] = average
    return weights
