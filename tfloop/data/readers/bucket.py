"""Reads records from object storage: in large blocks, ahead of the batches that need them."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.data.index.index import Index
from tfloop.data.readers.local import FileReader, Reader, unframed
from tfloop.data.records.container import FOOTER, HEADER
from tfloop.data.sampler import BlockShuffle, Sampler
from tfloop.util.pools import Pool

# In bytes. Stored runs keep the shuffle that they began with, whatever these become.
BUFFER, _LEAST_BLOCK, _MOST_BLOCK = 512 << 20, 1 << 20, 4 << 20
_BLOCK_RECORDS, _BLOCKS_AHEAD, _LEAST_KEPT = 256, 16, 8
_GAP = 256 << 10  # Fewer bytes than this are cheaper to download than to skip with a request.
_requests = Pool(32, "tfloop-download")


class AccessPlan(NamedTuple):
    """How a worker goes through a set of records."""

    sampler: Sampler
    chosen: Callable[[int], np.ndarray]  # From a batch's number to the places in the set.


def shuffle_for(index: Index, records: np.ndarray) -> BlockShuffle | None:
    """The shuffle for training on these. None if each may come at any time at little cost."""
    if not index.remote:
        return None
    sizes = index.columns["size"][records]
    block = _block_records(sizes)
    if sizes.sum() <= BUFFER or block == 1:
        return None
    return BlockShuffle(block, max(1, round(BUFFER / (block * sizes.mean()))))


def reader_for(index: Index, records: np.ndarray, visits: AccessPlan) -> Reader:
    if not index.remote:
        return FileReader(index)
    sizes, sampler = index.columns["size"][records], visits.sampler
    if sizes.sum() <= BUFFER:
        return BlockReader(index, records, visits, _block_records(sizes), keep=True)
    block = sampler.blocks.size if sampler.blocks else _block_records(sizes)
    if sampler.blocks or (sampler.seed is None and block > 1):
        return BlockReader(index, records, visits, block, keep=False)
    return RequestReader(index, sizes.mean())


def _block_records(sizes: np.ndarray) -> int:
    mean = sizes.mean() + HEADER + FOOTER
    return max(1, round(np.clip(_BLOCK_RECORDS * mean, _LEAST_BLOCK, _MOST_BLOCK) / mean))


class RequestReader(Reader):
    """A request for each record."""

    waits = True

    def __init__(self, index: Index, size: float) -> None:
        self._index = index
        self.allow_for(size)

        @functools.lru_cache(max(self.at_once, _LEAST_KEPT))  # A record may have many windows.
        def request(record: int) -> "Future[list[memoryview]]":
            return _requests.submit(_download, index, np.array([record]))

        self._request = request

    def read(self, record: int) -> memoryview:
        if (request := self._request(record)).exception():
            self._request.cache_clear()  # A later call may find the store back.
        return unframed(self._index, record, request.result()[0])


class BlockReader(Reader):
    """Holds each block of `size` records from before its first use in a pass until its last.

    With `keep` a block stays for good. `records` rise.
    """

    def __init__(
        self, index: Index, records: np.ndarray, visits: AccessPlan, size: int, *, keep: bool
    ) -> None:
        self._index, self._records, self._size, self._keep = index, records, size, keep
        self._batches, self._endless = visits.sampler.batches, visits.sampler.seed is not None
        self._blocks: dict[int, Future[list[memoryview]]] = {}
        self._uses = functools.lru_cache(2)(functools.partial(_uses, visits, len(records), size))
        self._lock = threading.Lock()

    def read(self, record: int) -> memoryview:
        block, place = divmod(int(self._records.searchsorted(record)), self._size)
        return unframed(self._index, record, self._block(block).result()[place])

    def expect(self, number: int, ahead: int) -> None:
        if self._keep and len(self._blocks) * self._size >= len(self._records):
            return
        (lap, place), wanted, spare = divmod(number, self._batches), [], _BLOCKS_AHEAD
        while spare > 0 and place > -self._batches:  # On into the next pass.
            blocks, firsts, lasts = self._uses(lap)
            due = int(firsts.searchsorted(place + ahead, "right"))
            wanted += blocks[: due + spare][lasts[: due + spare] >= place].tolist()
            if not self._endless:
                break
            spare -= len(blocks) - due
            lap, place = lap + 1, place - self._batches
        with self._lock:
            for block in () if self._keep else self._blocks.keys() - wanted:
                del self._blocks[block]
        for block in wanted:
            self._block(block)

    def _block(self, block: int) -> "Future[list[memoryview]]":
        with self._lock:
            held = self._blocks.get(block)
            if not held or (held.done() and held.exception()):
                records = self._records[block * self._size : (block + 1) * self._size]
                held = self._blocks[block] = _requests.submit(_download, self._index, records)
            return held


def _uses(visits: AccessPlan, records: int, size: int, lap: int) -> tuple[np.ndarray, ...]:
    """The blocks of a pass in the order of first need, with their first and last batches."""
    batches = visits.sampler.batches
    firsts, lasts = np.full((2, -(-records // size)), -1)
    for place in range(batches):
        blocks = visits.chosen(lap * batches + place) // size
        firsts[blocks[lasts[blocks] < 0]], lasts[blocks] = place, place
    blocks = np.argsort(firsts, kind="stable")[np.count_nonzero(firsts < 0) :]
    return blocks, firsts[blocks], lasts[blocks]


def _download(index: Index, records: np.ndarray) -> list[memoryview]:
    """Records with their frames, by one request for each stretch of a file."""
    files, starts, sizes = (index.columns[name][records] for name in ("file", "offset", "size"))
    stops = starts + HEADER + sizes + FOOTER
    breaks = (np.diff(files) != 0) | (starts[1:] - stops[:-1] > _GAP)
    framed = []
    for run in np.split(np.arange(len(records)), np.flatnonzero(breaks) + 1):
        first, last = int(starts[run[0]]), int(stops[run[-1]])
        data = memoryview(storage.read(index.plain_path(int(files[run[0]])), first, last))
        parts = [data[a - first : b - first] for a, b in zip(starts[run], stops[run])]
        sparse = sum(map(len, parts)) < 0.8 * len(data)  # As validation clips among the others.
        framed += [memoryview(bytes(part)) for part in parts] if sparse else parts
    return framed
