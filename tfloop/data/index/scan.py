"""Reads TFRecord files: all of them to fill an index's columns, or a sample of their records."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.data.index import record_columns
from tfloop.data.index.columns import Columns, concatenate
from tfloop.data.records import ragged
from tfloop.data.records.container import CHUNK_BYTES, IS_AUDIO, Chunk, Damage, RecordFile
from tfloop.data.records.framing import HEADER
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import InputError, listing

# Chunks wait until they hold this many bytes, so that small files are indexed together.
_BYTES_TO_INDEX_AT_ONCE = CHUNK_BYTES // 2
_CHECKSUM = np.dtype("<u4")

_SAMPLED_FILES = 8
# A sample takes no more records and bytes than this of one file, and reads in such chunks.
_SAMPLED_RECORDS = 16
_SAMPLED_BYTES = 4 << 20
_SAMPLED_CHUNK_BYTES = 256 << 10


class Skipped(NamedTuple):
    """Damage that a scan passed over. It names its file by number, so that it can be cached."""

    file: int
    offset: int
    problem: str


class ScanResult(NamedTuple):
    """What a scan finds in some files, which are numbered from 0 as they were given."""

    columns: Columns
    damage: list[Skipped]
    compressed: list[int]  # The numbers of the files that are compressed.


def scan_files(
    paths: Sequence[str],
    versions: Sequence[storage.FileVersion],
    settings: ReadSettings,
    schema: Schema | None,
    advance: Callable[[int], None],
) -> ScanResult:
    """Reads every record of some files, and fills the index's columns for them.

    Args:
        paths: The files.
        versions: The version of each.
        settings: The limit on a record's size, and whether damage is skipped or refused.
        schema: What the records hold. Without it, only their locations are indexed.
        advance: A progress callback. It gets the number of bytes done since its last call.
    """
    scanner = _Scanner(paths, settings, schema)
    for file, version in enumerate(versions):
        scanner.read_file(file, version, _FileProgress(version.size, advance))
    return scanner.finish()


class _FileProgress:
    """Reports the progress in one file, and never more bytes than the file has.

    A compressed file holds more bytes of records than its size.
    """

    def __init__(self, size: int, advance: Callable[[int], None]) -> None:
        self._bytes_left = size
        self._advance = advance

    def advance(self, size: int) -> None:
        size = min(size, self._bytes_left)
        self._advance(size)
        self._bytes_left -= size

    def finish(self) -> None:
        self.advance(self._bytes_left)


class _WaitingChunk(NamedTuple):
    """A chunk that has been read, but not yet indexed."""

    chunk: Chunk
    file: int
    first_record: int  # The number of its first record in the file.


class _JoinedChunks(NamedTuple):
    """The records of several chunks in one buffer. Each array has a value for each record."""

    data: bytes
    starts: np.ndarray  # In `data`.
    sizes: np.ndarray
    files: np.ndarray
    numbers: np.ndarray  # In its file.
    offsets: np.ndarray  # Of its header, in its file.

    @classmethod
    def of(cls, waiting: Sequence[_WaitingChunk]) -> "_JoinedChunks":
        chunks = [item.chunk for item in waiting]
        record_counts = np.array([len(chunk.starts) for chunk in chunks])
        starts_in_chunk = np.concatenate([chunk.starts for chunk in chunks])
        chunk_starts = ragged.list_starts(np.array([len(chunk.data) for chunk in chunks]))
        chunk_offsets = np.array([chunk.offset for chunk in chunks])
        files = np.array([item.file for item in waiting], np.int32)
        first_records = np.array([item.first_record for item in waiting])
        return cls(
            data=b"".join(chunk.data for chunk in chunks),
            starts=starts_in_chunk + np.repeat(chunk_starts, record_counts),
            sizes=np.concatenate([chunk.sizes for chunk in chunks]),
            files=np.repeat(files, record_counts),
            numbers=ragged.ranges(first_records, record_counts),
            offsets=starts_in_chunk - HEADER + np.repeat(chunk_offsets, record_counts),
        )

    def place_columns(self) -> Columns:
        """Returns the index columns with each record's file, offset, size and checksum."""
        checksums = ragged.value_at_each_byte(self.data, _CHECKSUM)[self.starts + self.sizes]
        return {
            "file": self.files,
            "offset": self.offsets,
            "size": self.sizes,
            "checksum": checksums,
        }


class _Scanner:
    """Collects the columns and the damage of files that are read one after another."""

    def __init__(self, paths: Sequence[str], settings: ReadSettings, schema: Schema | None) -> None:
        self._paths = paths
        self._settings = settings
        self._schema = schema
        self._parts: list[Columns] = []
        self._damage: list[Skipped] = []
        self._compressed: list[int] = []
        self._waiting: list[_WaitingChunk] = []
        self._waiting_bytes = 0

    def read_file(self, file: int, version: storage.FileVersion, progress: _FileProgress) -> None:
        """Reads the file with the number `file`, and queues its records for indexing.

        Some of them may stay in the queue until the next file is read, or until `finish`.
        """
        max_record_bytes = self._settings.max_record_mb << 20
        record_file = RecordFile(
            self._paths[file], version, max_record_bytes, on_unpacked=progress.advance
        )
        if record_file.compression:
            self._compressed.append(file)
        records_read = 0
        for item in record_file:
            if isinstance(item, Damage):
                self._index_waiting()  # A fault in an earlier record is named first.
                if not self._settings.skip_damaged:
                    raise refusal(item)
                self._damage.append(Skipped(file, item.offset, item.problem))
                continue
            self._waiting.append(_WaitingChunk(item, file, records_read))
            self._waiting_bytes += len(item.data)
            records_read += len(item.starts)
            # A compressed file was counted as it was unpacked, and `progress` stops at its size.
            progress.advance(int(item.sizes.sum()))
            if self._waiting_bytes >= _BYTES_TO_INDEX_AT_ONCE:
                self._index_waiting()
        progress.finish()

    def finish(self) -> ScanResult:
        """Indexes the records that are still buffered, and returns the result of the whole scan."""
        self._index_waiting()
        return ScanResult(concatenate(self._parts), self._damage, self._compressed)

    def _index_waiting(self) -> None:
        """Adds the index columns of the buffered chunks to `_parts`, and frees the chunks."""
        if not self._waiting:
            return
        records = _JoinedChunks.of(self._waiting)
        self._waiting = []
        self._waiting_bytes = 0
        content: Columns = {}
        faults: dict[int, str] = {}
        if self._schema:
            content, faults = record_columns.index_records(
                self._schema, records.data, records.starts, records.sizes
            )
        for position, problem in faults.items():
            self._skip_or_refuse(records, position, problem)
        if len(faults) < len(records.starts):
            locations = records.place_columns()
            usable = {name: np.delete(column, list(faults)) for name, column in locations.items()}
            self._parts.append(usable | content)

    def _skip_or_refuse(self, records: _JoinedChunks, position: int, problem: str) -> None:
        """Skips a record that does not fit the schema, or raises without --skip_damaged."""
        file = int(records.files[position])
        offset = int(records.offsets[position])
        if not self._settings.skip_damaged:
            where = describe_place(self._paths[file], int(records.numbers[position]), offset)
            raise InputError(f"{where}: {problem}")
        self._damage.append(Skipped(file, offset, problem))


def sample(paths: Sequence[str], settings: ReadSettings) -> Iterator[tuple[str, bytes]]:
    """Yields (location as text, bytes) for the first records of a few files spread over `paths`.

    If those files have none and damage may be skipped, it takes the first file that has any.
    Raises InputError if it finds no record.
    """
    damage: list[Damage] = []
    has_records = False
    spread = paths[:: math.ceil(len(paths) / _SAMPLED_FILES)]
    for attempt, path in enumerate([*spread, *paths]):
        spread_is_done = attempt >= len(spread)
        if spread_is_done and (has_records or not settings.skip_damaged):
            break
        for item in _sample_file(path, settings):
            if isinstance(item, Damage):
                damage.append(item)
            else:
                has_records = True
                yield item
    if has_records:
        return
    if damage and damage[0].problem == IS_AUDIO:
        raise refusal(damage[0])
    distinct_damage = list(dict.fromkeys(damage))
    raise InputError(f"Found no record to read:{describe_damage(distinct_damage)}")


def _sample_file(path: str, settings: ReadSettings) -> Iterator[tuple[str, bytes] | Damage]:
    """Yields (location as text, bytes) for a file's first records, and any damage among them."""
    bytes_left = _SAMPLED_BYTES
    first_items = itertools.islice(_single_records(path, settings), _SAMPLED_RECORDS)
    for number, item in enumerate(first_items):
        if isinstance(item, Damage):
            yield item
            continue
        offset, record = item
        yield describe_place(path, number, offset), record
        bytes_left -= len(record)
        if bytes_left <= 0:
            return


def _single_records(path: str, settings: ReadSettings) -> Iterator[tuple[int, bytes] | Damage]:
    """Yields the offset and the content of each of a file's records, and any damage between."""
    (version,) = storage.file_versions([path])
    for item in RecordFile(path, version, settings.max_record_mb << 20, _SAMPLED_CHUNK_BYTES):
        if isinstance(item, Damage):
            yield item
            continue
        for start, size in zip(item.starts.tolist(), item.sizes.tolist()):
            yield item.offset + start - HEADER, item.data[start : start + size]


def refusal(damage: Damage) -> InputError:
    """Returns the error for damage that may not be skipped, with advice on what to do."""
    if damage.problem == IS_AUDIO:
        advice = "python -m tfloop.prepare turns labelled recordings into records."
    else:
        advice = "Replace the file, or pass --skip_damaged to go on without."
    return InputError(f"{damage}. {advice}")


def describe_place(path: str, number: int, offset: int) -> str:
    """Returns a record's location as text for a message."""
    return f"{path}, record {number} (offset {offset})"


def describe_damage(damage: Sequence[Damage]) -> str:
    """Lists the first few of `damage` for the end of a message, each on a new line."""
    if not damage:
        return ""
    return "\n  " + listing(damage, 10, "\n  ")
