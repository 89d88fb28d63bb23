"""Reads records, or parts of them, from mounted files and from memory."""

import bisect
import functools
import itertools
import os
import resource
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfloop.data.index.index import Index
from tfloop.data.readers.base import Item, Reader, checked_content, matches_index
from tfloop.data.records.framing import FOOTER, HEADER
from tfloop.errors import RunError

# A read is slow if it takes longer than memory could: this, and a nanosecond for each byte.
_SLOW_NANOSECONDS = 300_000
# How many timed reads decide `waits`: few if all are slow or all are fast, and otherwise many.
_FEW_READS = 64
_MANY_READS = 1024
# A reader keeps at most 1/16 of the process's limit of files open, and never more than 4096.
_OPEN_FILES_SHARE = 16
_MOST_OPEN_FILES = 4096


class KeepingReader(Reader):
    """Caches in memory, in one array, each record of a small set that another reader has read.

    Args:
        reader: The reader from which each record comes the first time.
        index: The index of the records.
        records: The numbers of all records that may be asked for.
        margin: How many bytes `gather` may reach before or beyond a record.
    """

    def __init__(self, reader: Reader, index: Index, records: np.ndarray, margin: int) -> None:
        self._reader = reader
        self._records = np.unique(records)
        sizes = index.columns["size"][self._records]
        # The nth of `_records` lies between the nth and the next of these bounds in `_memory`.
        self._bounds = np.cumsum([margin, *sizes.tolist()])
        self._memory = np.empty(self._bounds[-1] + margin, np.uint8)
        self._views: dict[int, memoryview] = {}
        self._is_kept = np.zeros(len(self._records), bool)
        self._has_read_lately = False

    def read(self, record: int) -> memoryview:
        if record not in self._views:
            position = self._records.searchsorted(record)
            view = self._memory.data[self._bounds[position] : self._bounds[position + 1]]
            view[:] = self._reader.read(record)
            self._views[record] = view
            self._is_kept[position] = True
            self._has_read_lately = True
        return self._views[record]

    def gather(self, records: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
        """Returns an array [records, size] with `size` bytes of each record, from its `starts` on.

        Once the records are cached, that takes no Python loop. Bytes outside a record are junk.
        """
        positions = self._records.searchsorted(records)
        missing = records[~self._is_kept[positions]].tolist()
        self.share_out(self._load_into_cache, missing)
        return sliding_window_view(self._memory, size)[self._bounds[positions] + starts]

    def share_out(self, work: Callable[[Sequence[Item]], object], items: Sequence[Item]) -> None:
        # Reads can block on I/O only while some still miss the cache.
        self.waits = self._reader.waits and self._has_read_lately
        self._has_read_lately = False
        super().share_out(work, items)

    def _load_into_cache(self, records: Sequence[int]) -> None:
        for record in records:
            self.read(record)


class _OpenFile:
    """An open descriptor of an indexed file, closed when this object is garbage-collected."""

    def __init__(self, index: Index, file: int) -> None:
        self._is_unpacked_copy = file in index.unpacked_paths
        self._indexed_version = index.file_versions[file][1:]  # All but the path.
        self.descriptor = os.open(index.plain_path(file), os.O_RDONLY)

    def is_unchanged(self) -> bool:
        """Tells whether the file's size, mtime and ctime are as they were when it was indexed.

        An unpacked copy of a compressed file always counts as unchanged.
        """
        status = os.fstat(self.descriptor)
        version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return self._is_unpacked_copy or version == self._indexed_version

    def read_into(self, views: list[memoryview], offsets: list[int]) -> int:
        """Fills each view from its offset in the file on. Returns the total of bytes read."""
        # With `map`, no Python code runs between the reads. `preadv` takes a sequence of buffers.
        single_buffers = zip(views)
        return sum(map(os.preadv, itertools.repeat(self.descriptor), single_buffers, offsets))

    # `close` is bound here because `os` may be gone when the interpreter shuts down.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "descriptor"):  # Opening may have failed.
            close(self.descriptor)


class FileReader(Reader):
    """Reads from a mounted file system. It keeps files open, and reads just the wanted bytes.

    It times its reads, and sets `waits` if they block on a disk or a network.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._files = index.columns["file"]
        self._offsets = index.columns["offset"]
        self._sizes = index.columns["size"]
        self._timed_reads = 0
        self._slow_reads = 0
        self._open = functools.lru_cache(_most_open_files())(functools.partial(_OpenFile, index))

    def read(self, record: int) -> memoryview:
        file = int(self._files[record])
        size = int(self._sizes[record])
        offset = int(self._offsets[record])
        began = time.perf_counter_ns()
        try:
            opened = self._open(file)
            if not opened.is_unchanged():
                opened = _OpenFile(self._index, file)  # It may only have been touched, or copied.
            framed = os.pread(opened.descriptor, HEADER + size + FOOTER, offset)
        except OSError as error:
            raise self._read_error(record, error) from error
        self._time_reads(1, size, began)
        return checked_content(self._index, record, framed)

    def read_part(self, record: int, start: int, view: memoryview) -> None:
        # A checksum can only be tested on the whole record.
        if self._index.checksum_untested[record]:
            super().read_part(record, start, view)
        else:
            offset = int(self._offsets[record]) + HEADER + start
            self._read_from_one_file([record], [view], [offset])

    def read_parts(self, records: np.ndarray, starts: np.ndarray, views: list[memoryview]) -> None:
        if self._index.checksum_untested[records].any() or not views:
            super().read_parts(records, starts, views)
            return
        # In the order of their numbers, the records of each file follow each other.
        order = np.argsort(records)
        records = records[order]
        views = [views[position] for position in order.tolist()]
        offsets = (self._offsets[records] + HEADER + starts[order]).tolist()
        files = self._files[records].tolist()

        def read_file_by_file(positions: Sequence[int]) -> None:
            first = positions[0]
            end = positions[-1] + 1
            while first < end:
                stop = bisect.bisect_right(files, files[first], first, end)
                self._read_from_one_file(
                    records[first:stop], views[first:stop], offsets[first:stop]
                )
                first = stop

        self.share_out(read_file_by_file, range(len(views)))

    def _read_from_one_file(
        self, records: list[int] | np.ndarray, views: list[memoryview], offsets: list[int]
    ) -> None:
        """Fills each view from its offset in the one file that holds all these records.

        A part of a record cannot be checksummed. So if the file's size or times have changed since
        indexing, it is reopened and read again, and RunError is raised if a footer has changed.
        """
        file = int(self._files[records[0]])
        wanted_bytes = sum(map(len, views))
        began = time.perf_counter_ns()
        try:
            opened = self._open(file)
            read_bytes = opened.read_into(views, offsets)
            self._time_reads(len(views), wanted_bytes, began)
            if not opened.is_unchanged():
                opened = _OpenFile(self._index, file)
                read_bytes = opened.read_into(views, offsets)
                for record in records:
                    self._check_footer(opened, record)
        except OSError as error:
            raise self._read_error(records[0], error) from error
        if read_bytes != wanted_bytes:
            raise self._index.changed_error(records[0])

    def _check_footer(self, opened: _OpenFile, record: int) -> None:
        """Raises RunError unless the record's footer still holds the checksum in the index."""
        footer_offset = int(self._offsets[record] + self._sizes[record]) + HEADER
        footer = os.pread(opened.descriptor, FOOTER, footer_offset)
        if not matches_index(self._index, record, footer):
            raise self._index.changed_error(record)

    def _time_reads(self, reads: int, size: int, began: int) -> None:
        """Records how long some reads took, and updates `waits` once enough have been timed.

        `waits` becomes true if over a third of them were slower than a read from memory can be.

        Args:
            reads: How many reads have just ended.
            size: How many bytes they read in all.
            began: `time.perf_counter_ns()` before the first of them.
        """
        nanoseconds = time.perf_counter_ns() - began
        self._timed_reads += reads
        if nanoseconds > reads * _SLOW_NANOSECONDS + size:
            self._slow_reads += reads
        # A preempted thread makes some reads slow too, so mixed timings need a larger sample.
        all_slow_or_all_fast = self._slow_reads in (0, self._timed_reads)
        enough = _FEW_READS if all_slow_or_all_fast else _MANY_READS
        if self._timed_reads >= enough:
            self.waits = 3 * self._slow_reads > self._timed_reads
            self._timed_reads = 0
            self._slow_reads = 0

    def _read_error(self, record: int, error: OSError) -> RunError:
        return RunError(f"Cannot read {self._index.where(record)}: {error.strerror}.")


def _most_open_files() -> int:
    """Returns how many files one reader may keep open."""
    process_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if process_limit == resource.RLIM_INFINITY:
        return _MOST_OPEN_FILES
    return min(process_limit // _OPEN_FILES_SHARE, _MOST_OPEN_FILES)
