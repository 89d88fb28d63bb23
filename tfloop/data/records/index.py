"""One pass over a set of TFRecords: where each record is, and what a visitor notes of it."""

import contextlib
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfloop.data import cache
from tfloop.data.data_flags import ReadSettings
from tfloop.data.records.container import FOOTER, HEADER, IS_AUDIO, Damage, RecordFile, footer
from tfloop.errors import InputError, RunError, listing, log
from tfloop.progress import progress
from tfloop.run import files

_SAMPLED_FILES, _SAMPLED_RECORDS, _SAMPLED_BYTES = 8, 16, 4 << 20
_PREPARE = "python -m tfloop.prepare turns labelled recordings into records."


class Visitor:
    """Takes notes on records during the pass. This one takes none."""

    recipe: Any = None  # All that the notes depend on, as JSON.

    def visit(self, record: bytes) -> None:
        """Raises InputError, having noted nothing, if the record is of no use."""

    def notes(self) -> dict[str, np.ndarray]:
        return {}


class Index:
    """The records of some files, by number."""

    def __init__(
        self, paths: Sequence[str], settings: ReadSettings, visitor: Visitor, *, quiet: bool = False
    ) -> None:
        self.paths = list(paths)
        recipe = [settings.max_record_mb, settings.skip_damaged, visitor.recipe]
        with cache.entry(paths, recipe, ".npz") as place:
            try:
                header, self.notes = files.read_archive(place)
                if not all(map(os.path.exists, header["unpacked"].values())):
                    raise files.Damaged
            except files.Damaged:  # Or not there yet.
                header, self.notes = _scan(paths, settings, visitor)
                with contextlib.suppress(RunError):  # A full cache only costs another pass.
                    files.write_archive(place, header, self.notes)
        self._plain = [header["unpacked"].get(str(i), path) for i, path in enumerate(paths)]
        self._plain = [os.path.abspath(path) for path in self._plain]
        self.compressed = len(header["unpacked"])
        self.damage = [Damage(paths[i], *rest) for i, *rest in header["damage"]]
        self._file, self._offset, self.sizes = (self.notes[k] for k in ("file", "offset", "size"))
        if self.damage and not quiet:
            log.warning(
                f"Skipped {len(self.damage):,} damaged record(s) or file(s):{_lines(self.damage)}"
            )
        if not len(self):
            raise InputError(
                f"There is no usable record in {listing(paths, 3)}.{_lines(self.damage)}"
            )

    def __len__(self) -> int:
        return len(self._file)

    def read(self, number: int) -> bytes:
        size, start = int(self.sizes[number]), int(self._offset[number]) + HEADER
        try:
            file = os.open(self._plain[self._file[number]], os.O_RDONLY)
            try:
                data = os.pread(file, size, start)
                same = footer(file, start + size + FOOTER) == self.notes["checksum"][number]
            finally:
                os.close(file)
        except OSError as error:
            raise RunError(f"Cannot read {self.where(number)}: {error.strerror}.") from error
        if len(data) != size or not same:
            raise RunError(f"{self.where(number)}: the file has changed during the run.")
        return data

    def place(self, number: int) -> tuple[str, int]:
        """A record's file, and its number there, from 0."""
        file = self._file[number]
        return self.paths[file], int(number - np.searchsorted(self._file, file))

    def where(self, number: int) -> str:
        return _where(*self.place(number), int(self._offset[number]))


def sample(paths: Sequence[str], settings: ReadSettings) -> Iterator[tuple[str, bytes]]:
    """The first records of a few files, each with where it is."""
    damage, found = [], False
    spread = list(paths[:: -(-len(paths) // _SAMPLED_FILES)])
    for attempt, path in enumerate([*spread, *paths]):
        if attempt >= len(spread) and (found or not settings.skip_damaged):
            break
        room = _SAMPLED_BYTES
        for number, item in zip(
            range(_SAMPLED_RECORDS), RecordFile(path, settings.max_record_mb << 20)
        ):
            if isinstance(item, Damage):
                damage.append(item)
            elif room > 0:
                found, room = True, room - len(item[1])
                yield _where(path, number, item[0]), item[1]
    if not found and damage and damage[0].problem == IS_AUDIO:
        raise InputError(f"{damage[0]}. {_PREPARE}")
    if not found:
        raise InputError(f"Found no record to read:{_lines(list(dict.fromkeys(damage)))}")


def _scan(
    paths: Sequence[str], settings: ReadSettings, visitor: Visitor
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    columns = {"file": array("i"), "offset": array("q"), "size": array("q"), "checksum": array("q")}
    header: dict[str, Any] = {"unpacked": {}, "damage": []}
    tell = progress(len(paths), "files indexed")
    for i, path in enumerate(paths):
        tell(i)
        file = RecordFile(path, settings.max_record_mb << 20)
        if file.compression:
            header["unpacked"][str(i)] = file.plain_path
        for number, item in enumerate(file):
            if not isinstance(item, Damage):
                offset, record, checksum = item
                try:
                    visitor.visit(record)
                except InputError as error:
                    if not settings.skip_damaged:
                        raise InputError(f"{_where(path, number, offset)}: {error}") from error
                    item = Damage(path, offset, str(error))
                else:
                    for column, value in zip(columns.values(), (i, offset, len(record), checksum)):
                        column.append(value)
                    continue
            if not settings.skip_damaged:
                raise InputError(f"{item}. {_mend(item)}")
            header["damage"].append([i, item.offset, item.problem])
    return header, {**{k: np.asarray(v) for k, v in columns.items()}, **visitor.notes()}


def _mend(damage: Damage) -> str:
    if damage.problem == IS_AUDIO:
        return _PREPARE
    return "Replace the file, or pass --skip_damaged to go on without."


def _where(path: str, number: int, offset: int) -> str:
    return f"{path}, record {number} (offset {offset})"


def _lines(damage: Sequence[Damage]) -> str:
    return "\n  " + listing(damage, 10, "\n  ") if damage else ""
