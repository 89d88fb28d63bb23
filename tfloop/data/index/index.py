"""A set of TFRecords by number: where each record is, and what is noted of it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfloop import storage
from tfloop.data import cache
from tfloop.data.index import building, columns, record_columns, scan
from tfloop.data.records import schema_inference
from tfloop.data.records.container import Damage, RecordFile, unpacked_place
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import InputError, RunError, listing, log


class Index:
    """Without a schema, only the records' places are noted.

    Attributes:
        compressed: By the number of each compressed file, where it is unpacked.
        untested: For each record, whether its checksum has yet to be tested.
    """

    def __init__(
        self,
        paths: Sequence[str],
        settings: ReadSettings,
        schema: Schema | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        self.paths, self.stamps = list(paths), storage.file_versions(paths)
        self._settings, self._schema = settings, schema
        self._limit = settings.max_record_mb << 20
        found, untested = building.gather(self.paths, self.stamps, settings, schema)
        self.columns = found.columns
        self.compressed = {i: unpacked_place(self.stamps[i], self._limit) for i in found.compressed}
        cache.trim()
        self.damage = [Damage(paths[file], at, problem) for file, at, problem in found.damage]
        if schema and self.columns:
            self._drop(record_columns.misfits(schema, self.columns), settings.skip_damaged)
            if schema.stored_rate:
                rates = self.columns["rate"]
                self.columns["rate"] = np.where(rates, rates, schema.stored_rate)
            self.columns["length"] = schema.lengths(self.columns["frames"], self.columns["rate"])
        if self.damage and not quiet:
            count, lines = len(self.damage), scan.lines(self.damage)
            log.warning(f"Skipped {count:,} damaged record(s) or file(s):{lines}")
        if not self.columns:
            lines = scan.lines(self.damage)
            raise InputError(f"There is no usable record in {listing(paths, 3)}.{lines}")
        self.untested = untested[self.columns["file"]]
        # A compressed file is read from its unpacked copy.
        self.remote = any(
            storage.is_url(p) for i, p in enumerate(paths) if i not in self.compressed
        )

    def __len__(self) -> int:
        return len(self.columns["file"])

    def has_feature(self, key: str) -> bool:
        """Going by the first records."""
        return key in schema_inference.survey(scan.sample(self.paths, self._settings))[0]

    def feature(self, key: str, flag: str) -> record_columns.StoredLabels:
        """Another small feature of each record. It is indexed as labels are, in another pass."""
        assert self._schema
        if not self.has_feature(key):
            raise InputError(f"--{flag}: the records have no feature {key!r}.")
        other = Index(
            self.paths, self._settings, dataclasses.replace(self._schema, label_key=key), quiet=True
        )
        ours, theirs = (
            n["file"].astype(np.int64) << 44 | n["offset"] for n in (self.columns, other.columns)
        )
        if (lacking := ~np.isin(ours, theirs)).any():
            raise InputError(f"{self.where(int(lacking.argmax()))}: it lacks {key!r} (--{flag}).")
        return record_columns.StoredLabels.of(
            columns.taken(other.columns, np.searchsorted(theirs, ours))
        )

    def plain_path(self, file: int) -> str:
        """Where a file's records can be read by offset. It is unpacked again if need be."""
        stamp, copy = self.stamps[file], self.compressed.get(file)
        if copy and not copy.exists():
            if storage.file_versions(stamp[:1]) != [stamp]:
                raise RunError(f"{self.paths[file]}: the file has changed during the run.")
            RecordFile(stamp[0], stamp, self._limit)
        return str(copy or stamp[0])

    def place(self, number: int) -> tuple[str, int]:
        """A record's file, and its number there, from 0."""
        files = self.columns["file"]
        return self.paths[files[number]], int(number - np.searchsorted(files, files[number]))

    def where(self, number: int) -> str:
        return scan.where(*self.place(number), int(self.columns["offset"][number]))

    def changed(self, number: int) -> RunError:
        return RunError(f"{self.where(number)}: the file has changed during the run.")

    def _drop(self, faults: dict[int, str], allowed: bool) -> None:
        for number, fault in faults.items():
            if not allowed:
                raise InputError(f"{self.where(number)}: {fault}")
            offset = int(self.columns["offset"][number])
            self.damage.append(Damage(self.place(number)[0], offset, fault))
        if faults:
            self.columns = columns.taken(
                self.columns, np.delete(np.arange(len(self)), list(faults))
            )
