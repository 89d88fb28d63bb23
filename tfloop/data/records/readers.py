"""Reads records, or parts of them, by their numbers in an index."""

import abc
import functools
import itertools
import os
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from tfloop.data.records import container, scan, shard_index
from tfloop.data.records.container import FOOTER, HEADER, Damage
from tfloop.data.records.index import Index
from tfloop.errors import InputError, RunError

Item = TypeVar("Item")

# A read is late if it takes longer than memory could: this, and a nanosecond for each byte.
_LATE_NANOSECONDS = 300_000
_READS_JUDGED = 32
_PARTS, _MOST_THREADS = 8, 256  # For reads that wait: of one batch, and in all.
_MOST_OPEN = 4096
_pool = ThreadPoolExecutor(_MOST_THREADS, "tfloop-read")


class Reader(abc.ABC):
    """Any thread may call these methods."""

    waits = False  # Whether reads spend their time waiting, so that many should be under way.

    @abc.abstractmethod
    def read(self, record: int) -> bytes:
        """A whole record."""

    def read_part(self, record: int, start: int, view: memoryview) -> None:
        """Fills the view from that place in the record on."""
        view[:] = memoryview(self.read(record))[start : start + len(view)]

    def read_parts(self, records: np.ndarray, starts: np.ndarray, views: list[memoryview]) -> None:
        """`read_part` for many."""

        def copy(parts: Sequence[tuple[int, int, memoryview]]) -> None:
            for part in parts:
                self.read_part(*part)

        self.share_out(copy, list(zip(records.tolist(), starts.tolist(), views)))

    def expect(self, number: int, ahead: int) -> None:  # noqa: B027
        """Tells that the batches before `number` are read, and that some from it on will be."""

    def share_out(self, work: Callable[[Sequence[Item]], Any], items: Sequence[Item]) -> None:
        """Calls `work` on all items: at once or, while reads wait, on parts side by side."""
        if not self.waits or len(items) < 2:
            work(items)
            return
        size = -(-len(items) // _PARTS)
        parts = [_pool.submit(work, items[at : at + size]) for at in range(0, len(items), size)]
        wait(parts)
        for part in parts:
            part.result()


class KeepingReader(Reader):
    """Keeps all that another reader has read. For small sets."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._kept, self._known = reader, dict[int, bytes](), 0

    def read(self, record: int) -> bytes:
        if record not in self._kept:
            self._kept[record] = self._reader.read(record)
        return self._kept[record]

    def share_out(self, work: Callable[[Sequence[Item]], Any], items: Sequence[Item]) -> None:
        self.waits = self._reader.waits and len(self._kept) > self._known
        self._known = len(self._kept)
        super().share_out(work, items)


class _OpenFile:
    """Closed when the last thread lets go of it."""

    def __init__(self, index: Index, file: int) -> None:
        self._stamp = None if file in index.packed else tuple(index.stamps[file][1:])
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
            index.notes[k] for k in ("file", "offset", "size")
        )
        room = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**32 // 16, _MOST_OPEN)
        self._open = functools.lru_cache(room)(functools.partial(_OpenFile, index))

    def read(self, record: int) -> bytes:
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
        offset = int(self._offsets[record]) + HEADER + start
        if self._index.untested[record] or not self._filled(record, [view], [offset]):
            super().read_part(record, start, view)  # A whole record can be checked.

    def read_parts(self, records: np.ndarray, starts: np.ndarray, views: list[memoryview]) -> None:
        if self._index.untested[records].any() or not views:
            super().read_parts(records, starts, views)
            return
        order = np.argsort(records)
        records, starts, views = records[order], starts[order], [views[i] for i in order.tolist()]
        offsets = (self._offsets[records] + starts + HEADER).tolist()
        new = np.diff(self._files[records], prepend=-1) != 0
        new[:: -(-len(views) // _PARTS)] |= self.waits

        def fill(stretches: Sequence[tuple[int, int]]) -> None:
            for a, b in stretches:
                if not self._filled(records[a], views[a:b], offsets[a:b]):
                    for record, start, view in zip(records[a:b], starts[a:b], views[a:b]):
                        Reader.read_part(self, record, start, view)

        self.share_out(fill, list(itertools.pairwise([*new.nonzero()[0].tolist(), len(views)])))

    def _filled(self, record: int, views: list[memoryview], offsets: list[int]) -> bool:
        """Reads from a record's file. False unless that is still the one that was indexed."""
        size, began = sum(map(len, views)), time.perf_counter_ns()
        try:
            opened = self._open(int(self._files[record]))
            got = sum(map(os.preadv, itertools.repeat(opened.descriptor), zip(views), offsets))
            self._judge(len(offsets), time.perf_counter_ns() - began - size)
            return got == size and opened.unchanged()
        except OSError as error:
            raise self._failure(record, error) from error

    def _judge(self, reads: int, nanoseconds: int) -> None:
        late = reads * (nanoseconds > reads * _LATE_NANOSECONDS)
        self._reads, self._late = self._reads + reads, self._late + late
        if self._reads >= _READS_JUDGED:
            self.waits, self._reads, self._late = 3 * self._late > self._reads, 0, 0

    def _failure(self, record: int, error: OSError) -> RunError:
        return RunError(f"Cannot read {self._index.where(record)}: {error.strerror}.")


def unframed(index: Index, record: int, framed: bytes | memoryview) -> bytes:
    """A record without its header and footer, once it is known to be the one in the index."""
    whole = len(framed) == HEADER + index.notes["size"][record] + FOOTER
    same = whole and int.from_bytes(framed[-FOOTER:], "little") == index.notes["checksum"][record]
    if index.untested[record]:
        place = index.place(record)[0], int(index.notes["offset"][record])
        if whole and not container.sound_records(framed, 1):
            raise scan.refusal(Damage(*place, container.BAD_CHECKSUM))
        if not same:
            raise InputError(
                f"{index.where(record)} is not the record that {shard_index.NAME} describes. If "
                "the shard was changed on purpose, delete that file beside it."
            )
        index.untested[record] = False
    if not same:
        raise index.changed(record)
    return bytes(framed[HEADER:-FOOTER])
