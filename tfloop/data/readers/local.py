"""Reads records, or parts of them, by their numbers in an index."""

import abc
import bisect
import functools
import itertools
import os
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfloop.data.index import prepared, scan
from tfloop.data.index.index import Index
from tfloop.data.records import container
from tfloop.data.records.container import FOOTER, HEADER, Damage
from tfloop.errors import InputError, RunError
from tfloop.util.pools import Pool

Item = TypeVar("Item")

# A read is late if it takes longer than memory could: this, and a nanosecond for each byte.
_LATE_NANOSECONDS = 300_000
_FEW_READS, _MANY_READS = 64, 1024
WAITING_BATCHES, _PARTS = 16, 8  # While reads wait: the batches under way, and the parts of each.
_MOST_BYTES = 256 << 20  # In the whole records that are being read.
_MOST_OPEN = 4096
_pool = Pool(2 * WAITING_BATCHES * _PARTS, "tfloop-read")


class Reader(abc.ABC):
    """Any thread may call these methods."""

    waits = False  # Whether reads spend their time waiting, so that many should be under way.
    at_once = WAITING_BATCHES * _PARTS  # How many, at most.

    @abc.abstractmethod
    def read(self, record: int) -> memoryview:
        """A whole record."""

    def read_part(self, record: int, start: int, view: memoryview) -> None:
        """Fills the view from that place in the record on."""
        view[:] = self.read(record)[start : start + len(view)]

    def read_parts(self, records: np.ndarray, starts: np.ndarray, views: list[memoryview]) -> None:
        """`read_part` for many."""

        def copy(parts: Sequence[tuple[int, int, memoryview]]) -> None:
            for part in parts:
                self.read_part(*part)

        self.share_out(copy, list(zip(records.tolist(), starts.tolist(), views)))

    def expect(self, number: int, ahead: int) -> None:  # noqa: B027
        """Tells that the batches before `number` are read, and that some from it on will be."""

    def allow_for(self, size: float) -> None:
        """Tells that each read holds so many bytes."""
        self.at_once = max(1, min(self.at_once, int(_MOST_BYTES / max(size, 1))))

    def share_out(self, work: Callable[[Sequence[Item]], Any], items: Sequence[Item]) -> None:
        """Calls `work` on all items: at once or, while reads wait, on parts side by side."""
        count = min(self.at_once // WAITING_BATCHES, len(items)) if self.waits else 1
        if count < 2:
            work(items)
            return
        size = -(-len(items) // count)
        parts = [_pool.submit(work, items[at : at + size]) for at in range(0, len(items), size)]
        wait(parts)
        for part in parts:
            part.result()


class KeepingReader(Reader):
    """Keeps all that another reader has read of a small set, in one array.

    `margin` is how far `gather` may reach beyond a record, in bytes.
    """

    def __init__(self, reader: Reader, index: Index, records: np.ndarray, margin: int) -> None:
        self._reader, self._records = reader, np.unique(records)
        self._bounds = np.cumsum([margin, *index.columns["size"][self._records].tolist()])
        self._space = np.empty(self._bounds[-1] + margin, np.uint8)
        self._kept, self._news = dict[int, memoryview](), False
        self._held = np.zeros(len(self._records), bool)

    def read(self, record: int) -> memoryview:
        if record not in self._kept:
            place = self._records.searchsorted(record)
            view = self._space.data[self._bounds[place] : self._bounds[place + 1]]
            view[:] = self._reader.read(record)
            self._kept[record], self._held[place], self._news = view, True, True
        return self._kept[record]

    def gather(self, records: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
        """[records, size] bytes, with no turn in Python for each. Any beyond a record are junk."""
        places = self._records.searchsorted(records)
        missing = records[~self._held[places]].tolist()
        self.share_out(lambda some: list(map(self.read, some)), missing)
        return sliding_window_view(self._space, size)[self._bounds[places] + starts]

    def share_out(self, work: Callable[[Sequence[Item]], Any], items: Sequence[Item]) -> None:
        self.waits, self._news = self._reader.waits and self._news, False
        super().share_out(work, items)


class _OpenFile:
    """Closed when the last thread lets go of it."""

    def __init__(self, index: Index, file: int) -> None:
        self._stamp = None if file in index.compressed else tuple(index.stamps[file][1:])
        self.descriptor = os.open(index.plain_path(file), os.O_RDONLY)

    def unchanged(self) -> bool:
        now = os.fstat(self.descriptor)
        return self._stamp in (None, (now.st_size, now.st_mtime_ns, now.st_ctime_ns))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "descriptor"):
            close(self.descriptor)


class FileReader(Reader):
    """From a mounted file system. It keeps files open, and reads just the bytes that are wanted."""

    def __init__(self, index: Index) -> None:
        self._index, self._late, self._reads = index, 0, 0
        self._files, self._offsets, self._sizes = (
            index.columns[k] for k in ("file", "offset", "size")
        )
        room = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**32 // 16, _MOST_OPEN)
        self._open = functools.lru_cache(room)(functools.partial(_OpenFile, index))

    def read(self, record: int) -> memoryview:
        file, size = int(self._files[record]), int(self._sizes[record])
        offset, began = int(self._offsets[record]), time.perf_counter_ns()
        try:
            if not (opened := self._open(file)).unchanged():
                opened = _OpenFile(self._index, file)  # It may only have been touched, or copied.
            framed = os.pread(opened.descriptor, HEADER + size + FOOTER, offset)
        except OSError as error:
            raise self._failure(record, error) from error
        self._judge(1, time.perf_counter_ns() - began - size)
        return unframed(self._index, record, framed)

    def read_part(self, record: int, start: int, view: memoryview) -> None:
        if self._index.untested[record]:
            super().read_part(record, start, view)
        else:
            self._fill([record], [view], [int(self._offsets[record]) + HEADER + start])

    def read_parts(self, records: np.ndarray, starts: np.ndarray, views: list[memoryview]) -> None:
        if self._index.untested[records].any() or not views:
            super().read_parts(records, starts, views)
            return
        order = np.argsort(records)
        records, views = records[order], [views[i] for i in order.tolist()]
        offsets = (self._offsets[records] + starts[order] + HEADER).tolist()
        files = self._files[records].tolist()

        def fill(rows: Sequence[int]) -> None:
            a, stop = rows[0], rows[-1] + 1
            while a < stop:
                b = bisect.bisect(files, files[a], a, stop)
                self._fill(records[a:b], views[a:b], offsets[a:b])
                a = b

        self.share_out(fill, range(len(views)))

    def _fill(self, records: Any, views: list[memoryview], offsets: list[int]) -> None:
        """Reads parts of records of one file."""

        def from_file(descriptor: int) -> int:
            return sum(map(os.preadv, itertools.repeat(descriptor), zip(views), offsets))

        file, size = int(self._files[records[0]]), sum(map(len, views))
        began = time.perf_counter_ns()
        try:
            opened = self._open(file)
            got = from_file(opened.descriptor)
            self._judge(len(views), time.perf_counter_ns() - began - size)
            if not opened.unchanged():
                opened = _OpenFile(self._index, file)
                got = from_file(opened.descriptor)
                for record in records:
                    end = int(self._offsets[record] + self._sizes[record]) + HEADER
                    if not _has_checksum(
                        self._index, record, os.pread(opened.descriptor, FOOTER, end)
                    ):
                        raise self._index.changed(record)
        except OSError as error:
            raise self._failure(records[0], error) from error
        if got != size:
            raise self._index.changed(records[0])

    def _judge(self, reads: int, nanoseconds: int) -> None:
        late = reads * (nanoseconds > reads * _LATE_NANOSECONDS)
        self._reads, self._late = self._reads + reads, self._late + late
        # A thread that loses its core makes some reads late too, so few count only if all agree.
        if self._reads >= (_FEW_READS if self._late in (0, self._reads) else _MANY_READS):
            self.waits, self._reads, self._late = 3 * self._late > self._reads, 0, 0

    def _failure(self, record: int, error: OSError) -> RunError:
        return RunError(f"Cannot read {self._index.where(record)}: {error.strerror}.")


def unframed(index: Index, record: int, framed: bytes | memoryview) -> memoryview:
    """A record without its header and footer, once it is known to be the one in the index."""
    whole = len(framed) == HEADER + index.columns["size"][record] + FOOTER
    same = whole and _has_checksum(index, record, framed[-FOOTER:])
    if index.untested[record]:
        place = index.place(record)[0], int(index.columns["offset"][record])
        if whole and not container.intact_records(framed, 1):
            raise scan.refusal(Damage(*place, container.BAD_CHECKSUM))
        if not same:
            raise InputError(
                f"{index.where(record)} is not the record that {prepared.NAME} describes. If "
                "the shard was changed on purpose, delete that file beside it."
            )
        index.untested[record] = False
    if not same:
        raise index.changed(record)
    return memoryview(framed)[HEADER:-FOOTER]


def _has_checksum(index: Index, record: int, footer: bytes | memoryview) -> bool:
    return int.from_bytes(footer, "little") == index.columns["checksum"][record]
