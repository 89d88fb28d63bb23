"""What all readers share: their interface, their threads, and the check of what they have read."""

import abc
import concurrent.futures
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tfloop.data.index import prepared, scan
from tfloop.data.index.index import Index
from tfloop.data.records import container, framing
from tfloop.data.records.framing import FOOTER, HEADER
from tfloop.errors import InputError
from tfloop.util.pools import Pool

Item = TypeVar("Item")

# While reads wait, so many batches are under way, and each is read in so many parts side by side.
WAITING_BATCHES = 16
_PARTS_A_BATCH = 8
_MOST_BYTES_UNDER_WAY = 256 << 20
_pool = Pool(2 * WAITING_BATCHES * _PARTS_A_BATCH, "tfloop-read")


class Reader(abc.ABC):
    """Gives the bytes of records, by their numbers in an index. Any thread may call its methods.

    Attributes:
        waits: Whether reads spend their time waiting, so that many should be under way.
        at_once: The most reads that may be under way.
    """

    waits = False
    at_once = WAITING_BATCHES * _PARTS_A_BATCH

    @abc.abstractmethod
    def read(self, record: int) -> memoryview:
        """Returns a record's whole content."""

    def read_part(self, record: int, start: int, view: memoryview) -> None:
        """Fills `view` with a record's content from byte `start` on."""
        view[:] = self.read(record)[start : start + len(view)]

    def read_parts(self, records: np.ndarray, starts: np.ndarray, views: list[memoryview]) -> None:
        """Does as `read_part` for each record, with its start and its view."""

        def read_some(parts: Sequence[tuple[int, int, memoryview]]) -> None:
            for record, start, view in parts:
                self.read_part(record, start, view)

        self.share_out(read_some, list(zip(records.tolist(), starts.tolist(), views)))

    def expect(self, number: int, ahead: int) -> None:  # noqa: B027
        """Lets a reader fetch what is coming and drop what is past. By default it does nothing.

        Args:
            number: The batch that is read next. Those before it are done.
            ahead: How many batches from that one on will be read soon.
        """

    def allow_for(self, size: float) -> None:
        """Lowers `at_once`, so that reads which each hold `size` bytes fit in memory together."""
        fitting = int(_MOST_BYTES_UNDER_WAY / max(size, 1))
        self.at_once = max(1, min(self.at_once, fitting))

    def share_out(self, work: Callable[[Sequence[Item]], object], items: Sequence[Item]) -> None:
        """Calls `work` on all items at once or, while reads wait, on parts of them in threads."""
        part_count = 1
        if self.waits:
            part_count = min(self.at_once // WAITING_BATCHES, len(items))
        if part_count < 2:
            work(items)
            return
        size = math.ceil(len(items) / part_count)
        futures = []
        for start in range(0, len(items), size):
            futures.append(_pool.submit(work, items[start : start + size]))
        concurrent.futures.wait(futures)  # No part may still be running when an error is raised.
        for future in futures:
            future.result()


def checked_content(index: Index, record: int, framed: bytes | memoryview) -> memoryview:
    """Strips a record's header and footer, after checking that it is the one in the index.

    A record that no scan has seen also gets its checksum tested, the first time that it is read.
    """
    is_whole = len(framed) == HEADER + index.columns["size"][record] + FOOTER
    is_same = is_whole and matches_index(index, record, framed[-FOOTER:])
    if index.untested[record]:
        if is_whole and not framing.count_intact(framed, 1):
            raise scan.refusal(index.damage_at(record, container.BAD_CHECKSUM))
        if not is_same:
            raise InputError(
                f"{index.where(record)} is not the record that {prepared.NAME} describes. If "
                "the shard was changed on purpose, delete that file beside it."
            )
        index.untested[record] = False
    if not is_same:
        raise index.changed_error(record)
    return memoryview(framed)[HEADER:-FOOTER]


def matches_index(index: Index, record: int, footer: bytes | memoryview) -> bool:
    """Tells whether a footer holds the checksum that the index has for the record."""
    return int.from_bytes(footer, "little") == index.columns["checksum"][record]
