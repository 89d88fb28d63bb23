"""A run's checkpoints: one archive each, whole or absent."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfloop.errors import InputError, log
from tfloop.run import files


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Checkpoints:
    """`step-N.npz` files, of which the newest few stay, and `epoch-N.npz` files, which all do."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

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

    def newest(self, *, warn: bool = True) -> Checkpoint | None:
        """The newest checkpoint that is whole; None if none was ever written."""
        candidates = self.paths()
        for path in candidates:
            try:
                return Checkpoint(path, *files.read_archive(path))
            except files.Damaged as damage:
                if warn:
                    log.warning(f"The checkpoint {damage}. Falling back to the one before.")
        if candidates:
            raise InputError(
                f"Every checkpoint in {self.directory} is damaged. Restore one from a backup, or "
                "start again in another model_dir."
            )
        return None

    def at(self, step: int) -> Checkpoint | None:
        """A whole checkpoint of that step, if there is one."""
        named = [path for number, path in self._numbered("step") if number == step]
        for path in named + [path for _, path in self._numbered("epoch")]:
            with contextlib.suppress(files.Damaged):
                checkpoint = Checkpoint(path, *files.read_archive(path))
                if checkpoint.header["progress"]["step"] == step:
                    return checkpoint
        return None

    def paths(self) -> list[Path]:
        """Newest first."""
        return [path for kind in ("step", "epoch") for _, path in self._numbered(kind)]

    def _numbered(self, kind: str) -> list[tuple[int, Path]]:
        matches = (re.fullmatch(rf"{kind}-(\d+)\.npz", p.name) for p in self.directory.glob("*"))
        return sorted(((int(m[1]), self.directory / m[0]) for m in matches if m), reverse=True)
