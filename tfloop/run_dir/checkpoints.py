"""A run's checkpoints: one archive each, whole or absent."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfloop import storage
from tfloop.errors import InputError, log
from tfloop.run_dir.remote.mirror import Mirror
from tfloop.storage import files


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Checkpoints:
    """`step-N.npz` files, of which the newest few stay, and `epoch-N.npz` files, which all do."""

    def __init__(self, directory: Path, mirror: Mirror | None = None) -> None:
        self.directory, self._mirror = directory, mirror

    def save(
        self,
        step: int,
        header: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        keep: int,
        lasting_epoch: int | None,
    ) -> None:
        if lasting_epoch is not None:
            files.write_archive(self.directory / f"epoch-{lasting_epoch:05}.npz", header, arrays)
        files.write_archive(self.directory / f"step-{step:09}.npz", header, arrays)
        stored = self._numbered("step")
        # Any later ones were passed over as damaged, and would crowd out the good ones.
        later = [path for number, path in stored if number > step]
        for path in later + [path for number, path in stored if number <= step][keep:]:
            path.unlink(missing_ok=True)
            if self._mirror:
                self._mirror.remove(path)

    def newest(self, *, warn: bool = True) -> Checkpoint | None:
        """The newest checkpoint that is whole; None if none was ever written."""
        candidates = self.paths()
        for path in candidates:
            if not self.fetch(path):
                return self.newest(warn=warn)
            try:
                return Checkpoint(path, *files.read_archive(path))
            except files.Damaged as damage:
                if warn:
                    log.warning(f"The checkpoint {damage}. Falling back to the one before.")
        if candidates:
            raise InputError(
                f"Every checkpoint in {storage.shown(self.directory)} is damaged. Restore one from "
                "a backup, or start again in another model_dir."
            )
        return None

    def at(self, step: int) -> Checkpoint | None:
        """A whole checkpoint of that step, if there is one."""
        named = [path for number, path in self._numbered("step") if number == step]
        for path in filter(self.fetch, named + [path for _, path in self._numbered("epoch")]):
            with contextlib.suppress(files.Damaged):
                checkpoint = Checkpoint(path, *files.read_archive(path))
                if checkpoint.header["progress"]["step"] == step:
                    return checkpoint
        return None

    def paths(self) -> list[Path]:
        """Newest first. Their files can be read after `fetch`."""
        return [path for kind in ("step", "epoch") for _, path in self._numbered(kind)]

    def fetch(self, path: Path) -> bool:
        """Downloads a checkpoint that is in a bucket. False if it has been pruned there."""
        return not self._mirror or self._mirror.fetch(path)

    def fetch_newest(self) -> list[Path]:
        """The newest one's file, whole or not, if there is one."""
        return list(filter(self.fetch, self.paths()[:1]))

    def _numbered(self, kind: str) -> list[tuple[int, Path]]:
        matches = (re.fullmatch(rf"{kind}-(\d+)\.npz", p.name) for p in self.directory.glob("*"))
        return sorted(((int(m[1]), self.directory / m[0]) for m in matches if m), reverse=True)
