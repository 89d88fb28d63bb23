"""frozen.npz: arrays that are the same in many of a run's archives, and so are stored once."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfloop import storage
from tfloop.errors import InputError
from tfloop.storage import files
from tfloop.util.content_hashes import content_hash

Arrays = Mapping[str, np.ndarray]
# Less than this is not worth a checkpoint's needing a second file.
_LEAST_BYTES = 256 << 10


class FrozenArrays:
    """An archive leaves out an array only if it has the checksum of the one that is stored here.

    So a weight that changes after all, as by a callback, is saved like any other.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checksums: dict[str, str] = {}

    def keep(self, arrays: Arrays) -> None:
        """For the run's one writer, before it saves: stores these, unless the file is whole."""
        self._checksums = {}
        try:
            self._checksums = files.read_archive(self.path)[0]["checksums"]
        except files.Damaged:
            if sum(array.nbytes for array in arrays.values()) >= _LEAST_BYTES:
                checksums = {name: content_hash([array]) for name, array in arrays.items()}
                files.write_archive(self.path, {"checksums": checksums}, arrays)
                self._checksums = checksums

    def without(
        self, header: Mapping[str, Any], arrays: Arrays, frozen: Iterable[str]
    ) -> tuple[dict[str, Any], Arrays]:
        """An archive's header and arrays, less those of `frozen` that are stored here."""
        known = {name: self._checksums[name] for name in frozen if name in self._checksums}
        same = {n: c for n, c in known.items() if n in arrays and content_hash([arrays[n]]) == c}
        rest = {name: array for name, array in arrays.items() if name not in same}
        return {**header, "frozen": same} if same else dict(header), rest

    def fill(self, header: dict[str, Any], arrays: dict[str, np.ndarray], spare: Arrays) -> None:
        """The reverse, in place. `spare` arrays serve too, if they are the same."""
        wanted = header.pop("frozen", {})
        arrays.update(
            {n: a for n, a in spare.items() if n in wanted and content_hash([a]) == wanted[n]}
        )
        if not (lacking := wanted.keys() - arrays.keys()):
            return
        fault = "is not this run's"
        try:
            theirs, stored = files.read_archive(self.path)
            if all(theirs["checksums"].get(name) == wanted[name] for name in lacking):
                arrays.update({name: stored[name] for name in lacking})
                return
        except files.Damaged:
            fault = "is damaged" if self.path.exists() else "is missing"
        raise LostFrozen(
            f"{storage.shown(self.path)} {fault}, and the run's frozen weights were in it. "
            "Continuing the run from the same pretrained weights writes it again."
        )


class LostFrozen(InputError):
    """An archive needs arrays that frozen.npz no longer holds."""
