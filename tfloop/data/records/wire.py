"""Finds the features of many serialized examples at once, in NumPy.

Unlike protobuf's parser this tells where a value lies, copies no audio, and mostly runs without
the interpreter's lock. It knows the usual encoding only; for any other it raises `Unusual`.
"""

from typing import NamedTuple

import numpy as np

from tfloop.data.index.columns import ranges

# The tags of a message's fields 1 to 4, when they have a length.
FIRST, SECOND, THIRD, FOURTH = 0x0A, 0x12, 0x1A, 0x22
KINDS = {FIRST: "bytes_list", SECOND: "float_list", THIRD: "int64_list"}


class Unusual(Exception):
    """The records need protobuf's own parser, or hold a fault that it will name."""


def require(condition: object) -> None:
    if not np.all(condition):  # type: ignore[call-overload]
        raise Unusual


class Spans(NamedTuple):
    """Ranges of bytes in rising order, each with the number of its record and its field's tag."""

    start: np.ndarray
    stop: np.ndarray
    record: np.ndarray
    tag: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.stop - self.start

    def chosen(self, which: np.ndarray) -> "Spans":
        return Spans(*(column[which] for column in self))


class Examples:
    """`Example` or `SequenceExample` messages that lie in one buffer."""

    def __init__(self, data: bytes, starts: np.ndarray, sizes: np.ndarray) -> None:
        self.data, self.count = data, len(starts)
        self._bytes = np.frombuffer(data, np.uint8)
        numbers = np.arange(self.count)
        top = self.fields(Spans(starts, starts + sizes, numbers, numbers))
        require((top.tag == FIRST) | (top.tag == SECOND))
        self._maps = [self._entries(top.chosen(top.tag == tag)) for tag in (FIRST, SECOND)]

    def feature(self, key: str, *, sequence: bool = False) -> Spans:
        """The feature or feature list of this name, in the records that have it."""
        (keys, values), name = self._maps[sequence], key.encode()
        alike = np.flatnonzero(keys.sizes == len(name))
        same = self.rows(keys.start[alike], len(name)) == np.frombuffer(name, np.uint8)
        found = values.chosen(alike[same.all(1)])
        require(np.diff(found.record) > 0)
        return found

    def values(self, features: Spans) -> tuple[str, Spans]:
        """The features' common kind, and each string or each packed list of numbers in them."""
        lists = self.fields(features)
        require(len(lists.start) == np.count_nonzero(features.sizes))
        lists = lists.chosen(lists.sizes > 0)
        require(lists.tag == lists.tag[:1])
        values = self.fields(lists)
        require(values.tag == FIRST)
        kind = KINDS.get(int(lists.tag[0])) if len(lists.tag) else ""
        require(kind is not None)
        return kind or "", values

    def frames(self, lists: Spans) -> Spans:
        """The features of feature lists, each of which has them all of one size."""
        require(lists.sizes > 0)
        first, size = self._length_at(lists.start + 1)
        strides = first + size - lists.start
        counts, rest = np.divmod(lists.sizes, strides)
        require(rest == 0)
        places = ranges(np.zeros_like(counts), counts)
        start, stride, record = (np.repeat(a, counts) for a in (lists.start, strides, lists.record))
        at = start + places * stride
        start, size = self._length_at(at + 1)
        require((self._bytes[at] == FIRST) & (start + size == at + stride))
        return Spans(start, start + size, record, self._bytes[at])

    def numbers(self, kind: str, values: Spans) -> tuple[np.ndarray, np.ndarray]:
        """All numbers of packed lists, and how many each record has."""
        packed = np.frombuffer(b"".join(self.strings(values)), np.uint8)
        if kind == "float_list":
            require(values.sizes % 4 == 0)
            numbers, counts = packed.view("<f4"), values.sizes // 4
        else:
            require(self._bytes[values.stop - 1] < 0x80)
            ends = np.searchsorted(np.flatnonzero(packed < 0x80), values.sizes.cumsum())
            numbers, counts = integers(packed), np.diff(ends, prepend=0)
        return numbers, np.bincount(values.record, counts, self.count).astype(np.int64)

    def strings(self, spans: Spans) -> list[bytes]:
        data = self.data
        return [data[a:b] for a, b in zip(spans.start.tolist(), spans.stop.tolist())]

    def rows(self, starts: np.ndarray, size: int) -> np.ndarray:
        """`size` bytes from each start on."""
        if not len(starts):
            return np.zeros((0, size), np.uint8)
        return np.lib.stride_tricks.sliding_window_view(self._bytes, size)[starts]

    def fields(self, messages: Spans, skip: int = 0) -> Spans:
        """The fields of these messages, less `skip` bytes at their starts. All advance in step."""
        at, stop, record = messages.start + skip, messages.stop, messages.record
        found: list[Spans] = []
        while True:
            if not (more := at < stop).all():
                require(at <= stop)
                at, stop, record = at[more], stop[more], record[more]
            if found and not len(at):
                break
            tag = self._bytes[at]
            require(tag & 0x87 == 2)
            start, size = self._length_at(at + 1)
            at = start + size
            found.append(Spans(start, at, record, tag))
        if len(found) == 1:
            return found[0]
        every = Spans(*map(np.concatenate, zip(*found)))
        return every.chosen(np.argsort(every.start, kind="stable"))

    def _entries(self, maps: Spans) -> tuple[Spans, Spans]:
        entries = self.fields(maps)
        parts = self.fields(entries)
        require(entries.tag == FIRST)
        require(len(parts.tag) == 2 * len(entries.tag))
        keys, values = (parts.chosen(parts.tag == tag) for tag in (FIRST, SECOND))
        for part in (keys, values):
            require(len(part.start) == len(entries.start))
            require((part.start > entries.start) & (part.stop <= entries.stop))
        return keys, values

    def _length_at(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the varints at these places end, and their values."""
        byte = self._bytes.take(at, mode="clip")
        end, value, longer = at + 1, (byte & 0x7F).astype(np.int64), np.flatnonzero(byte >= 0x80)
        for shift in range(7, 36, 7):
            if not len(longer):
                return end, value
            byte = self._bytes.take(end[longer], mode="clip")
            value[longer] |= (byte & 0x7F).astype(np.int64) << shift
            end[longer] += 1
            longer = longer[byte >= 0x80]
        raise Unusual


def integers(packed: np.ndarray) -> np.ndarray:
    """The values of packed varints: seven bits a byte, with the high bit on all but the last."""
    ends = np.flatnonzero(packed < 0x80)
    if len(ends) == len(packed):
        return packed.astype(np.int64)
    sizes = np.diff(ends, prepend=-1)
    values = packed[ends].astype(np.int64)
    for back in range(1, min(sizes.max(), 10)):
        earlier = packed.take(ends - back, mode="clip") & 0x7F
        values = np.where(sizes > back, values << 7 | earlier, values)
    return values
