"""A run's checkpoints. Each is one .npz archive, which is written atomically."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tfloop import storage
from tfloop.errors import InputError, log
from tfloop.run_dir.remote.mirror import Mirror
from tfloop.storage import stored_files


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read.

    Attributes:
        path: Its file.
        header: The state that is not arrays, such as the run's "progress".
        arrays: The variables' values by name. Those that are stored only once, in frozen.npz, are
            missing until `FrozenArrays.fill` adds them.
    """

    path: Path
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Reads a checkpoint's file, or raises `stored_files.Damaged`."""
        header, arrays = stored_files.read_archive(path)
        return cls(path, header, arrays)


class _NumberedFile(NamedTuple):
    """A checkpoint's file, and the step or epoch in its name."""

    number: int
    path: Path


class Checkpoints:
    """The folder of a run's checkpoints.

    It holds `step-N.npz` files, of which the newest few stay, and `epoch-N.npz` files, which all
    stay. If the run is in a bucket, `directory` lies in its local copy `mirror`, and the files are
    empty placeholders until `fetch` downloads them.
    """

    def __init__(self, directory: Path, mirror: Mirror | None = None) -> None:
        self.directory = directory
        self._mirror = mirror

    def save(
        self,
        step: int,
        header: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        keep: int,
        permanent_epoch: int | None,
    ) -> None:
        """Writes a checkpoint, and then removes those that are no longer needed.

        Args:
            step: The step that the run has reached.
            header: The state that is not arrays.
            arrays: The variables' values by name.
            keep: How many `step-N.npz` files stay, this one included.
            permanent_epoch: If given, the checkpoint is also written as `epoch-N.npz` with this N,
                which is never deleted.
        """
        if permanent_epoch is not None:
            stored_files.write_archive(
                self.directory / f"epoch-{permanent_epoch:05}.npz", header, arrays
            )
        stored_files.write_archive(self.directory / f"step-{step:09}.npz", header, arrays)
        self._prune(step, keep)

    def _prune(self, step: int, keep: int) -> None:
        """Removes all `step-N.npz` files but the newest `keep` of those up to `step`."""
        step_files = self._numbered_files("step")
        # Any later ones were skipped as damaged on resuming, and would crowd out the good ones.
        later = [file.path for file in step_files if file.number > step]
        up_to_step = [file.path for file in step_files if file.number <= step]
        for path in later + up_to_step[keep:]:
            path.unlink(missing_ok=True)
            if self._mirror:
                self._mirror.remove(path)

    def newest(self, *, warn: bool = True) -> Checkpoint | None:
        """Reads the newest undamaged checkpoint, or returns None if there is no checkpoint.

        With `warn`, each damaged one that is skipped is logged.

        Raises:
            InputError: If there are checkpoints, and all are damaged.
        """
        paths = self.paths()
        if not paths:
            return None
        for path in paths:
            if not self.fetch(path):  # A running job has pruned it, so there are newer ones.
                return self.newest(warn=warn)
            try:
                return Checkpoint.read(path)
            except stored_files.Damaged as damage:
                if warn:
                    log.warning(f"The checkpoint {damage}. Falling back to the one before.")
        raise InputError(
            f"Every checkpoint in {storage.display_name(self.directory)} is damaged. Restore one "
            "from a backup, or start again in another model_dir."
        )

    def at(self, step: int) -> Checkpoint | None:
        """Reads an undamaged checkpoint written at `step`, or returns None if there is none."""
        candidates = [file.path for file in self._numbered_files("step") if file.number == step]
        # Only its header tells at which step an epoch's file was written.
        candidates += [file.path for file in self._numbered_files("epoch")]
        for path in candidates:
            if not self.fetch(path):
                continue
            try:
                checkpoint = Checkpoint.read(path)
            except stored_files.Damaged:
                continue
            if checkpoint.header["progress"]["step"] == step:
                return checkpoint
        return None

    def paths(self) -> list[Path]:
        """Returns the `step-N.npz` paths and then the `epoch-N.npz` paths, each newest first.

        Call `fetch` before reading one, since for a run in a bucket it may be an empty placeholder.
        """
        numbered_files = self._numbered_files("step") + self._numbered_files("epoch")
        return [file.path for file in numbered_files]

    def fetch(self, path: Path) -> bool:
        """Makes a checkpoint's file readable, by downloading it if the run is in a bucket.

        Returns False if it has been pruned from the bucket since it was listed.
        """
        if self._mirror is None:
            return True
        return self._mirror.fetch(path)

    def fetch_newest(self) -> list[Path]:
        """Returns `[path]` for the newest checkpoint, downloaded if the run is in a bucket.

        The file is not checked for damage. The list is empty if there is no checkpoint, or if the
        newest has just been deleted from the bucket.
        """
        paths = self.paths()
        if paths and self.fetch(paths[0]):
            return [paths[0]]
        return []

    def _numbered_files(self, kind: Literal["step", "epoch"]) -> list[_NumberedFile]:
        """Returns the files named `{kind}-N.npz`, each with its N, highest first."""
        numbered_files = []
        for path in self.directory.glob("*"):
            match = re.fullmatch(rf"{kind}-(\d+)\.npz", path.name)
            if match:
                numbered_files.append(_NumberedFile(int(match[1]), path))
        return sorted(numbered_files, reverse=True)
