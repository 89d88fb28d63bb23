"""frozen.npz: arrays that are the same in many of a run's archives, and so are stored once.

Its header has the content hash of each array under "checksums". An archive that leaves some of
these arrays out has their hashes in its own header, under "frozen".
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfloop import storage
from tfloop.errors import InputError
from tfloop.storage import stored_files
from tfloop.util.content_hashes import content_hash

Arrays = Mapping[str, np.ndarray]
# Saving fewer bytes than this is not worth making a checkpoint depend on a second file.
_LEAST_BYTES = 256 << 10


class LostFrozen(InputError):
    """An archive needs arrays that frozen.npz no longer holds."""


class FrozenArrays:
    """Stores unchanging arrays once, in frozen.npz, and not in each checkpoint of a run.

    An array is left out only if it has the content hash of the one that is stored. So a weight that
    changes after all, as by a callback, is saved like any other.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stored_hashes: dict[str, str] = {}  # By the arrays' names. `keep` sets them.

    def keep(self, arrays: Arrays) -> None:
        """Loads the hashes in frozen.npz, or writes it with `arrays` if it is missing or damaged.

        It is not written if the arrays are small. The chief calls this before it saves anything;
        until then, `without` leaves no array out.
        """
        self._stored_hashes = {}
        try:
            self._stored_hashes = stored_files.read_archive(self.path).header["checksums"]
        except stored_files.Damaged:
            total_bytes = sum(array.nbytes for array in arrays.values())
            if total_bytes >= _LEAST_BYTES:
                hashes = {name: content_hash([array]) for name, array in arrays.items()}
                stored_files.write_archive(self.path, {"checksums": hashes}, arrays)
                self._stored_hashes = hashes

    def without(
        self, header: Mapping[str, Any], arrays: Arrays, frozen: Iterable[str]
    ) -> stored_files.Archive:
        """Returns an archive's header and arrays, less the arrays that frozen.npz holds too.

        `frozen` names the arrays that are expected to be unchanged. Only those are compared.
        """
        left_out = {}
        for name in frozen:
            if name not in arrays or name not in self._stored_hashes:
                continue
            if content_hash([arrays[name]]) == self._stored_hashes[name]:
                left_out[name] = self._stored_hashes[name]
        new_header = dict(header)
        if left_out:
            new_header["frozen"] = left_out
        remaining = {name: array for name, array in arrays.items() if name not in left_out}
        return stored_files.Archive(new_header, remaining)

    def fill(self, header: dict[str, Any], arrays: dict[str, np.ndarray], spare: Arrays) -> None:
        """Adds to `arrays`, in place, those that were left out because frozen.npz holds them.

        Args:
            header: The archive's header, whose entry "frozen" lists them, and is removed.
            arrays: The archive's arrays, to which the others are added.
            spare: Arrays already in memory. One with the right name and content hash replaces
                the stored one, so that a run can resume after frozen.npz was lost.

        Raises:
            LostFrozen: If an array is neither among the spare ones nor in frozen.npz.
        """
        wanted_hashes = header.pop("frozen", {})
        for name, array in spare.items():
            if name in wanted_hashes and content_hash([array]) == wanted_hashes[name]:
                arrays[name] = array
        lacking = {name: wanted_hashes[name] for name in wanted_hashes if name not in arrays}
        if lacking:
            arrays.update(self._read(lacking))

    def _read(self, hashes: Mapping[str, str]) -> dict[str, np.ndarray]:
        """Returns frozen.npz's arrays with these names and hashes, or raises `LostFrozen`."""
        try:
            stored = stored_files.read_archive(self.path)
        except stored_files.Damaged:
            fault = "is damaged" if self.path.exists() else "is missing"
            raise self._lost_error(fault) from None
        stored_hashes = stored.header["checksums"]
        if any(stored_hashes.get(name) != hashes[name] for name in hashes):
            raise self._lost_error("is not this run's")
        return {name: stored.arrays[name] for name in hashes}

    def _lost_error(self, fault: str) -> LostFrozen:
        return LostFrozen(
            f"{storage.display_name(self.path)} {fault}, and the run's frozen weights were in it. "
            "Continuing the run from the same pretrained weights writes it again."
        )
