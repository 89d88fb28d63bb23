"""Builds the index of a set of files: from `prepare`'s index, from the cache, or by scanning.

Files are scanned and cached in groups of neighbours, which threads and workers share out. A group
is a slice of the list of files.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.data import cache
from tfloop.data.index import prepared
from tfloop.data.index.columns import Columns, concatenate
from tfloop.data.index.scan import ScanResult, Skipped, scan_files
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import RunError
from tfloop.storage import FileVersion, stored_files
from tfloop.util.cores import available_cores
from tfloop.util.pools import Pool
from tfloop.util.progress import progress_bar

# Files are cut into about this many groups, unless those would have fewer bytes than this.
_GROUPS = 128
_LEAST_BYTES = 16 << 20
_OPENING_COST = 64 << 10  # Opening a file counts as reading so many bytes.
_MOST_THREADS = 32
_LEAST_THREADS_FOR_BUCKETS = 8


class BuiltIndex(NamedTuple):
    """What is known of a set of files, which are numbered from 0 as they were given.

    Attributes:
        columns: The columns of all usable records.
        damage: The damage that was skipped.
        compressed: The numbers of the files that are compressed.
        checksum_untested: For each file, whether it was not scanned, which tests its checksums.
    """

    columns: Columns
    damage: list[Skipped]
    compressed: list[int]
    checksum_untested: np.ndarray


def build_index(
    paths: Sequence[str],
    versions: Sequence[FileVersion],
    settings: ReadSettings,
    schema: Schema | None,
) -> BuiltIndex:
    """Indexes a set of files, and scans only those that no stored index describes."""
    parts: dict[int, ScanResult] = {}
    groups: list[slice] = []
    checksum_untested = np.zeros(len(paths), bool)
    for stretch in _stretches(paths):
        columns = None
        if prepared.is_shard(paths[stretch.start]):
            columns = prepared.read(versions[stretch], settings, schema)
        if columns:
            parts[stretch.start] = ScanResult(columns, damage=[], compressed=[])
            checksum_untested[stretch] = True
        else:
            groups += _cut_into_groups(stretch, versions)
    parts.update(_scan_in_parallel(_FileGroupScanner(paths, versions, settings, schema), groups))
    whole = _joined(parts)
    return BuiltIndex(whole.columns, whole.damage, whole.compressed, checksum_untested)


def index_shards(folder: Path) -> None:
    """Scans the shards that `prepare` has written to a folder, and puts their index beside them."""
    paths = sorted(str(path) for path in folder.iterdir() if prepared.is_shard(str(path)))
    versions = storage.file_versions(paths)
    scanner = _FileGroupScanner(paths, versions, ReadSettings(), prepared.SCHEMA, cached=False)
    groups = _cut_into_groups(slice(0, len(paths)), versions)
    parts = _scan_in_parallel(scanner, groups)
    prepared.write(folder, versions, _joined(parts).columns)


def _stretches(paths: Sequence[str]) -> Iterator[slice]:
    """Yields slices of consecutive paths: `prepare`'s shards of one folder, or other files."""
    start = 0
    for _, neighbours in itertools.groupby(paths, key=_shard_folder):
        stop = start + len(list(neighbours))
        yield slice(start, stop)
        start = stop


def _shard_folder(path: str) -> str | None:
    """Returns the folder of a prepared shard, and None for any other file."""
    return os.path.dirname(path) if prepared.is_shard(path) else None


def _cut_into_groups(stretch: slice, versions: Sequence[FileVersion]) -> list[slice]:
    """Splits a slice of the files into smaller slices that take about equally long to scan."""
    costs = [version.size + _OPENING_COST for version in versions[stretch]]
    enough = max(sum(costs) / _GROUPS, _LEAST_BYTES)
    groups = []
    start = stretch.start
    group_cost = 0
    for stop, cost in enumerate(costs, stretch.start + 1):
        group_cost += cost
        if group_cost >= enough or stop == stretch.stop:
            groups.append(slice(start, stop))
            start = stop
            group_cost = 0
    return groups


@dataclasses.dataclass(frozen=True)
class _FileGroupScanner:
    """Scans any group of a list of files. With `cached`, the results are kept in the cache."""

    paths: Sequence[str]
    versions: Sequence[FileVersion]
    settings: ReadSettings
    schema: Schema | None
    cached: bool = True

    def size(self, group: slice) -> int:
        """Counts the bytes in a group's files."""
        return sum(version.size for version in self.versions[group])

    def scan(self, group: slice, advance: Callable[[int], None], *, wait: bool) -> ScanResult:
        """Returns what a group's files hold, from the cache if it is there.

        Args:
            group: A slice of `paths`.
            advance: A progress callback. It gets the number of bytes done since its last call.
            wait: Whether to wait if another process is scanning the group, or else to raise
                BlockingIOError.
        """
        paths = self.paths[group]
        versions = self.versions[group]
        if not self.cached:
            return scan_files(paths, versions, self.settings, self.schema, advance)
        entry = cache.entry(versions, self._cache_key_settings(), ".npz")
        with cache.locking(entry, wait=wait):
            result = _read_cached(entry)
            if result is not None:
                advance(self.size(group))
                return result
            result = scan_files(paths, versions, self.settings, self.schema, advance)
            _write_cached(entry, result)
            return result

    def _cache_key_settings(self) -> list[object]:
        """Returns the settings that a scan's result depends on, which go into its cache key."""
        schema_fields = None
        if self.schema:
            # The index stores each record's original rate, so another --sample_rate needs no scan.
            schema_fields = dataclasses.asdict(self.schema.without_resampling())
        return [self.settings.max_record_mb, self.settings.skip_damaged, schema_fields]


def _read_cached(entry: Path) -> ScanResult | None:
    """Reads a scan's result from the cache. Returns None if it is not there, or is damaged."""
    try:
        header, columns = stored_files.read_archive(entry)
    except stored_files.Damaged:
        return None
    damage = [Skipped(*fields) for fields in header["damage"]]
    return ScanResult(columns, damage, header["compressed"])


def _write_cached(entry: Path, result: ScanResult) -> None:
    header = {"damage": result.damage, "compressed": result.compressed}
    with contextlib.suppress(RunError):  # A full disk only costs another scan.
        stored_files.write_archive(entry, header, result.columns)


def _scan_in_parallel(scanner: _FileGroupScanner, groups: Sequence[slice]) -> dict[int, ScanResult]:
    """Scans groups in threads. Returns each one's result, by the number of its first file.

    Groups that another process is scanning are left until last, when they may be in the cache.
    """
    results: dict[int, ScanResult] = {}
    threads = min(available_cores(), _MOST_THREADS)
    if any(storage.is_url(version.path) for version in scanner.versions):
        threads = max(threads, _LEAST_THREADS_FOR_BUCKETS)
    total_bytes = sum(scanner.size(group) for group in groups)
    ended = threading.Event()
    with progress_bar(total_bytes, "MB indexed", scale=1e-6) as advance_bar, Pool(threads) as pool:

        def advance(size: int) -> None:
            if ended.is_set():  # After an error or Ctrl-C, this stops the scans that still run.
                raise CancelledError
            advance_bar(size)

        def attempt(group: slice, *, wait: bool) -> None:
            with contextlib.suppress(BlockingIOError):
                results[group.start] = scanner.scan(group, advance, wait=wait)

        try:
            for wait in (False, True):
                remaining = [group for group in groups if group.start not in results]
                list(pool.map(functools.partial(attempt, wait=wait), remaining))
        finally:
            ended.set()
    return results


def _joined(parts: dict[int, ScanResult]) -> ScanResult:
    """Joins scan results, keyed by their first file's number, and makes file numbers global."""
    columns = []
    damage = []
    compressed = []
    for first_file, part in sorted(parts.items()):
        if part.columns:
            part.columns["file"] = part.columns["file"] + first_file
        columns.append(part.columns)
        damage += [skipped._replace(file=first_file + skipped.file) for skipped in part.damage]
        compressed += [first_file + file for file in part.compressed]
    return ScanResult(concatenate(columns), damage, compressed)
