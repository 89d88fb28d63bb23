"""Gets the notes on a set of files: from `prepare`'s index, from the cache, or by scanning."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np

from tfloop import storage
from tfloop.data import cache
from tfloop.data.index import columns, prepared
from tfloop.data.index.scan import Scanned, scan
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import RunError
from tfloop.storage import files
from tfloop.util.cores import available_cores
from tfloop.util.pools import Pool
from tfloop.util.progress import progress_bar

# Files are scanned and cached in groups, which threads and workers share out.
_GROUPS, _LEAST_BYTES, _FILE_COST = 128, 16 << 20, 64 << 10
_MOST_THREADS, _REMOTE_THREADS = 32, 8


def gather(
    paths: Sequence[str], stamps: Sequence[tuple], settings: ReadSettings, schema: Schema | None
) -> tuple[Scanned, np.ndarray]:
    """What a scan of all files gives, and for each file whether its checksums are untested."""
    groups: list[slice] = []
    parts, untested = {}, np.zeros(len(paths), bool)
    for run in _runs(paths):
        if prepared.is_shard(paths[run.start]) and (
            noted := prepared.read(stamps[run], settings, schema)
        ):
            parts[run.start], untested[run] = Scanned(noted, [], []), True
        else:
            groups += _groups(run, stamps)
    work = functools.partial(_cached_scan, paths, stamps, settings, schema)
    parts.update(_in_parallel(work, groups, stamps))
    return _joined(parts), untested


def index_shards(folder: Path) -> None:
    """Writes the index of the shards that `prepare` has written there."""
    paths = sorted(filter(prepared.is_shard, map(str, folder.iterdir())))
    stamps = storage.file_versions(paths)

    def work(group: slice, tell: Callable[[int], None], wait: bool) -> Scanned:
        return scan(paths[group], stamps[group], ReadSettings(), prepared.SCHEMA, tell)

    parts = _in_parallel(work, list(_groups(slice(0, len(paths)), stamps)), stamps)
    prepared.write(folder, stamps, _joined(parts).columns)


def _runs(paths: Sequence[str]) -> Iterator[slice]:
    """Stretches of prepared shards of one folder, and stretches of other files."""
    start = 0
    for _, run in itertools.groupby(paths, lambda p: prepared.is_shard(p) and [os.path.dirname(p)]):
        yield slice(start, start := start + len(list(run)))


def _groups(run: slice, stamps: Sequence[tuple]) -> Iterator[slice]:
    costs = [stamp[1] + _FILE_COST for stamp in stamps[run]]
    enough, start, held = max(sum(costs) / _GROUPS, _LEAST_BYTES), run.start, 0
    for stop, cost in enumerate(costs, run.start + 1):
        held += cost
        if held >= enough or stop == run.stop:
            yield slice(start, stop)
            start, held = stop, 0


def _cached_scan(
    paths: Sequence[str],
    stamps: Sequence[tuple],
    settings: ReadSettings,
    schema: Schema | None,
    group: slice,
    tell: Callable[[int], None],
    wait: bool,
) -> Scanned:
    # The notes hold each record's own rate, so they serve any other.
    asked = schema and dataclasses.asdict(
        dataclasses.replace(schema, sample_rate=None, stored_rate=None)
    )
    recipe = [settings.max_record_mb, settings.skip_damaged, asked]
    with cache.locking(place := cache.entry(stamps[group], recipe, ".npz"), wait=wait):
        with contextlib.suppress(files.Damaged):  # Or not there yet.
            header, noted = files.read_archive(place)
            tell(sum(stamp[1] for stamp in stamps[group]))
            return Scanned(noted, header["damage"], header["compressed"])
        found = scan(paths[group], stamps[group], settings, schema, tell)
        with contextlib.suppress(RunError):  # A full disk only costs another pass.
            files.write_archive(
                place, {"damage": found.damage, "compressed": found.compressed}, found.columns
            )
        return found


def _in_parallel(
    work: Callable[[slice, Callable[[int], None], bool], Scanned],
    groups: Sequence[slice],
    stamps: Sequence[tuple],
) -> dict[int, Scanned]:
    """Each group's result, by its first file. Groups that another process has come last."""
    parts: dict[int, Scanned] = {}
    remote = any(storage.is_url(stamp[0]) for stamp in stamps)
    threads = max(min(available_cores(), _MOST_THREADS), _REMOTE_THREADS * remote)
    total, ended = sum(s[1] for group in groups for s in stamps[group]), threading.Event()
    with progress_bar(total, "MB indexed", scale=1e-6) as advance, Pool(threads) as pool:

        def tell(size: int) -> None:
            if ended.is_set():
                raise CancelledError
            advance(size)

        def attempt(wait: bool, group: slice) -> None:
            with contextlib.suppress(BlockingIOError):
                parts[group.start] = work(group, tell, wait)

        try:
            for wait in (False, True):
                left = [group for group in groups if group.start not in parts]
                list(pool.map(functools.partial(attempt, wait), left))
        finally:
            ended.set()
    return parts


def _joined(parts: dict[int, Scanned]) -> Scanned:
    ordered = sorted(parts.items())
    for first, part in ordered:
        if part.columns:
            part.columns["file"] = part.columns["file"] + first
    return Scanned(
        columns.joined([part.columns for _, part in ordered]),
        [(first + file, at, text) for first, part in ordered for file, at, text in part.damage],
        [first + file for first, part in ordered for file in part.compressed],
    )
