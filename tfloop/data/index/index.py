"""A set of TFRecords by number: where each record is, and what it holds."""

import bisect
import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.data import cache
from tfloop.data.index import building, label_columns, prepared, record_columns, scan
from tfloop.data.index.columns import Columns, take
from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.records import compression, schema_inference
from tfloop.data.records.container import Damage, RecordFile
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import InputError, RunError, listing, log
from tfloop.settings import limits

_OFFSET_BITS = 44  # Enough for the offsets in a file of 16 TiB.


class RecordPlace(NamedTuple):
    """A record's file, and its number in that file, from 0. Skipped records count too."""

    path: str
    number: int


class Index:
    """The usable records of some files, numbered from 0 in the order in which they lie.

    Making one builds the index, or reads it from the cache.

    Args:
        paths: The files' paths or URLs.
        settings: The limit on a record's size, and whether damage is skipped or refused.
        schema: What the records hold. Without it, only their locations are indexed.
        quiet: Whether to leave out the warning about skipped damage.

    Attributes:
        file_versions: The version that each file had when it was indexed.
        columns: What is known of each record. `columns.py` lists them.
        damage: The damage that was skipped.
        unpacked_paths: The path of each compressed file's unpacked copy, by the file's number.
        checksum_untested: For each record, whether a reader has yet to test its checksum.
        remote: Whether any records are read from a bucket.
    """

    def __init__(
        self,
        paths: Sequence[str],
        settings: ReadSettings,
        schema: Schema | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        self.paths = list(paths)
        self.file_versions = storage.file_versions(paths)
        self._settings = settings
        self._schema = schema
        self._max_record_bytes = settings.max_record_mb << 20

        built = building.build_index(self.paths, self.file_versions, settings, schema)
        self.columns = built.columns
        self.damage = [
            Damage(paths[file], offset, problem) for file, offset, problem in built.damage
        ]
        self._skipped_offsets: dict[str, list[int]] = {}  # By path, in ascending order.
        # Asking for these paths marks the copies as in use, so that `trim` spares them.
        self.unpacked_paths = {
            file: compression.unpacked_path(self.file_versions[file], self._max_record_bytes)
            for file in built.compressed
        }
        cache.trim()
        if schema and self.columns:
            self._skip_or_refuse_records(
                label_columns.type_conflicts(schema.label_key, self.columns)
            )
            self._add_rates_and_lengths(schema)

        for path, offset in sorted({(damage.path, damage.offset) for damage in self.damage}):
            self._skipped_offsets.setdefault(path, []).append(offset)
        damage_lines = scan.describe_damage(self.damage)
        if self.damage and not quiet:
            log.warning(f"Skipped {len(self.damage):,} damaged record(s) or file(s):{damage_lines}")
        if not self.columns or not len(self):
            raise InputError(f"There is no usable record in {listing(paths, 3)}.{damage_lines}")
        self.checksum_untested = built.checksum_untested[self.columns["file"]]
        # A compressed file is read from its unpacked copy.
        read_in_place = [path for file, path in enumerate(paths) if file not in self.unpacked_paths]
        self.remote = any(storage.is_url(path) for path in read_in_place)

    def __len__(self) -> int:
        return len(self.columns["file"])

    def resampled_to(self, rate: int) -> "Index":
        """Returns an index of the same records, with their lengths at another sample rate."""
        assert self._schema
        return Index(self.paths, self._settings, self._schema.resampled_to(rate), quiet=True)

    def of_files(self, files: slice) -> "Index":
        """Returns the index of some consecutive files, for reading their labels and features."""
        if files == slice(0, len(self.paths)):
            return self
        first, stop = np.searchsorted(self.columns["file"], [files.start, files.stop])
        part = copy.copy(self)
        part.paths = self.paths[files]
        part.file_versions = self.file_versions[files]
        part.columns = take(self.columns, np.arange(first, stop))
        part.columns["file"] -= files.start
        return part

    def of_records(self, records: np.ndarray) -> "Index":
        """Returns the index of some of the records, for reading their labels and features."""
        if len(records) == len(self):
            return self
        part = copy.copy(self)
        part.columns = take(self.columns, records)
        return part

    def has_feature(self, key: str) -> bool:
        """Tells whether any of a sample of the records has a feature of this name."""
        sample = scan.sample(self.paths, self._settings)
        return key in schema_inference.survey(sample).features

    def chosen_key(self, given: str | None, usual: str) -> str | None:
        """Returns the feature that a flag such as --group_key stands for, or None for no feature.

        Args:
            given: The flag's value: a feature, "none", or None for the default.
            usual: The feature that is the default if the records have it.
        """
        if given == "none":
            return None
        if not given and not self.has_feature(usual):
            return None
        return given or usual

    def feature(self, key: str, flag: str) -> StoredLabels:
        """Returns another small feature of each record, such as its mask or its group.

        It builds a second index, with this feature as the labels. Raises InputError if a record
        lacks the feature.

        Args:
            key: The feature's name.
            flag: The flag that names the feature, for messages.
        """
        assert self._schema
        schema = dataclasses.replace(self._schema, label_key=key)
        return StoredLabels.of(self._columns_under(schema, key, flag))

    def exact_values(self, key: str, flag: str) -> list[list[str]]:
        """Returns each record's values of a feature as text, with every digit of an integer.

        A record that lacks the feature has no values. The arguments are those of `feature`.
        """
        assert self._schema
        fields = dataclasses.asdict(dataclasses.replace(self._schema, id_key=key, label_key=None))
        schema = record_columns.ExactValuesSchema(**fields)
        return record_columns.exact_values_in(self._columns_under(schema, key, flag))

    def _columns_under(self, schema: Schema, key: str, flag: str) -> Columns:
        """Returns these records' columns under another schema, which reads the feature `key`."""
        if not self.has_feature(key):
            raise InputError(f"--{flag}: the records have no feature {key!r}.")
        other = Index(self.paths, self._settings, schema, quiet=True)
        # The two may have skipped different records, so they are matched by where they lie.
        addresses = _addresses(self.columns)
        other_addresses = _addresses(other.columns)
        lacking = ~np.isin(addresses, other_addresses)
        if lacking.any():
            raise InputError(f"{self.where(int(lacking.argmax()))}: it lacks {key!r} (--{flag}).")
        if len(other) == len(self):  # A mask is too large to copy without need.
            return other.columns
        same_records = np.searchsorted(other_addresses, addresses)
        return take(other.columns, same_records)

    def verify(self) -> None:
        """Raises InputError unless the records that only `prepare`'s index vouches for are there.

        Readers test each such record when they first read it. This is for a caller that relies on
        the records without reading them. It scans the files, unless that scan is in the cache.
        """
        if not self.checksum_untested.any():
            return
        always_scanning = dataclasses.replace(self._settings, skip_damaged=True)
        scanned = Index(self.paths, always_scanning, quiet=True).columns
        addresses = _addresses(self.columns)
        scanned_addresses = _addresses(scanned)
        nearest = np.searchsorted(scanned_addresses, addresses).clip(max=len(scanned_addresses) - 1)
        differs = scanned_addresses[nearest] != addresses
        differs |= scanned["checksum"][nearest] != self.columns["checksum"]
        if differs.any():
            raise self.outdated_error(int(differs.argmax()))
        self.checksum_untested[:] = False

    def plain_path(self, file: int) -> str:
        """Returns the path of the file with this number, or of its unpacked copy if compressed.

        A copy that has gone from the cache is unpacked again.
        """
        version = self.file_versions[file]
        unpacked = self.unpacked_paths.get(file)
        if unpacked is None:
            return version.path
        if not unpacked.exists():
            if storage.file_versions([version.path]) != [version]:
                raise RunError(f"{self.paths[file]}: the file has changed during the run.")
            RecordFile(version.path, version, self._max_record_bytes)  # Opening it unpacks it.
        return str(unpacked)

    def place(self, record: int) -> RecordPlace:
        """Returns the path of a record's file, and the record's number within that file."""
        files = self.columns["file"]
        file = files[record]
        first_of_file = np.searchsorted(files, file)
        path = self.paths[file]
        skipped_before = bisect.bisect_left(
            self._skipped_offsets.get(path, ()), self.columns["offset"][record]
        )
        return RecordPlace(path, int(record - first_of_file) + skipped_before)

    def where(self, record: int) -> str:
        """Returns a record's location for a message, such as "a.tfrecord, record 3 (offset 96)"."""
        path, number = self.place(record)
        return scan.describe_place(path, number, int(self.columns["offset"][record]))

    def damage_at(self, record: int, problem: str) -> Damage:
        """Returns a `Damage` with this problem, at the record's file and offset."""
        return Damage(self.place(record).path, int(self.columns["offset"][record]), problem)

    def changed_error(self, record: int) -> RunError:
        """Returns the error for a record that is no longer what was indexed."""
        return RunError(f"{self.where(record)}: the file has changed during the run.")

    def outdated_error(self, record: int) -> InputError:
        """Returns the error for a record that is not the one in the index that `prepare` wrote."""
        return InputError(
            f"{self.where(record)} is not the record that {prepared.NAME} describes. If the "
            "shard was changed on purpose, delete that file beside it."
        )

    def _skip_or_refuse_records(self, faults: dict[int, str]) -> None:
        """Removes faulty records from the index, or raises InputError without --skip_damaged.

        `faults` maps each such record's number to what is wrong with it.
        """
        if not faults:
            return
        for record, problem in faults.items():
            if not self._settings.skip_damaged:
                raise InputError(f"{self.where(record)}: {problem}")
            self.damage.append(self.damage_at(record, problem))
        usable = np.delete(np.arange(len(self)), list(faults))
        self.columns = take(self.columns, usable)

    def _add_rates_and_lengths(self, schema: Schema) -> None:
        """Fills in the rate of records that state none, and adds their lengths after resampling."""
        if schema.stored_rate:
            stated = self.columns["rate"]
            self.columns["rate"] = np.where(stated, stated, schema.stored_rate)
        self._skip_or_refuse_records(self._rate_faults(schema))
        self.columns["length"] = schema.lengths(self.columns["frames"], self.columns["rate"])

    def _rate_faults(self, schema: Schema) -> dict[int, str]:
        """Returns why a record cannot be resampled to the schema's rate, by the record's number."""
        rates = self.columns["rate"]
        stated = rates[rates > 0]
        if not stated.size:
            return {}
        extremes = (int(stated.min()), int(stated.max()))
        if not any(limits.rate_fault(rate, schema.sample_rate) for rate in extremes):
            return {}
        faults = {}
        for record, rate in enumerate(rates.tolist()):
            fault = limits.rate_fault(rate, schema.sample_rate)
            if rate and fault:
                faults[record] = f"{fault}."
        return faults


def _addresses(columns: Columns) -> np.ndarray:
    """Packs each record's file number and offset into one integer. The result is ascending."""
    return (columns["file"].astype(np.int64) << _OFFSET_BITS) | columns["offset"]
