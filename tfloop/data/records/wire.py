"""Finds the features of many serialized examples at once, by reading protobuf's encoding in NumPy.

Unlike protobuf's parser this tells where a value lies, copies no audio, and mostly runs without
the GIL. It knows the usual encoding only; for any other it raises `NeedsParser`.

A message is a run of fields. Each field that matters here is a tag of one byte, a length, and that
many bytes of content. A length is a *varint*: seven bits a byte from the lowest up, with the high
bit set on all bytes but the last. The messages nest like this, by field number:

    record:        1 a map of features, 2 a map of feature lists
    map:           1 an entry, repeated
    entry:         1 the name, 2 the feature or the feature list
    feature list:  1 a feature, repeated
    feature:       1 a list of strings, 2 a list of floats, or 3 a list of integers
    list:          1 a string, repeated; or all numbers, packed
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from tfloop.data.records import ragged

# The tags of a message's fields, when they have a length.
FIELD_1 = 0x0A
FIELD_2 = 0x12
FIELD_3 = 0x1A
FIELD_4 = 0x22
LIST_TYPES = {FIELD_1: "bytes_list", FIELD_2: "float_list", FIELD_3: "int64_list"}

# Under this mask, a tag that is one byte long and is followed by a length has this value.
_TAG_MASK = 0x87
_TAG_WITH_LENGTH = 2
# The parts of each byte of a varint.
_MORE_BIT = 0x80
_VALUE_BITS = 0x7F
_BITS_A_BYTE = 7
# The most bytes that are read of a varint: for a length, and for a 64-bit integer.
_LONGEST_LENGTH = 5
_LONGEST_INTEGER = 10


class NeedsParser(Exception):
    """The records are encoded unusually or are faulty, so protobuf's own parser must read them."""


def require(condition: ArrayLike) -> None:
    """Raises `NeedsParser` unless the condition holds, for every element if it is an array."""
    if not np.all(condition):
        raise NeedsParser


class Spans(NamedTuple):
    """Ascending byte ranges in a buffer. Each is the content of one protobuf field.

    Attributes:
        start: Where each range begins.
        stop: Where each range ends.
        record: The number of the record that each lies in.
        tag: The tag of each one's field.
    """

    start: np.ndarray
    stop: np.ndarray
    record: np.ndarray
    tag: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.stop - self.start

    def select(self, selection: np.ndarray) -> "Spans":
        """Returns the ranges that a boolean mask or an array of indices picks."""
        return Spans(
            self.start[selection], self.stop[selection], self.record[selection], self.tag[selection]
        )

    def with_tag(self, tag: int) -> "Spans":
        """Returns the ranges of the fields that have this tag."""
        return self.select(self.tag == tag)


class _Map(NamedTuple):
    """The entries of all records' maps. The nth name belongs to the nth value."""

    names: Spans
    values: Spans


class Examples:
    """Serialized `Example` or `SequenceExample` messages that lie in one buffer.

    Args:
        data: The buffer.
        starts: Where each record begins in it, in rising order.
        sizes: The length of each record.

    Attributes:
        count: The number of records.
    """

    def __init__(self, data: bytes, starts: np.ndarray, sizes: np.ndarray) -> None:
        self.data = data
        self.count = len(starts)
        self._bytes = np.frombuffer(data, np.uint8)
        no_tags = np.zeros(self.count, np.uint8)
        records = Spans(starts, starts + sizes, np.arange(self.count), no_tags)
        maps = self.fields(records)
        require((maps.tag == FIELD_1) | (maps.tag == FIELD_2))
        self._features = self._read_map(maps.with_tag(FIELD_1))
        self._feature_lists = self._read_map(maps.with_tag(FIELD_2))

    def feature(self, key: str, *, sequence: bool = False) -> Spans:
        """Finds the feature of this name, or with `sequence` the feature list, in each record.

        Records that lack it have no range in the result.
        """
        entries = self._feature_lists if sequence else self._features
        name = np.frombuffer(key.encode(), np.uint8)
        same_length = np.flatnonzero(entries.names.sizes == len(name))
        candidates = self.rows(entries.names.start[same_length], len(name))
        features = entries.values.select(same_length[(candidates == name).all(axis=1)])
        require(np.diff(features.record) > 0)  # No record has the name twice.
        return features

    def values(self, features: Spans) -> tuple[str, Spans]:
        """Finds the byte range of each string, or each packed list of numbers, in some features.

        Returns:
            The list type that all the features share, such as "float_list", or "" if all are
            empty; and the byte ranges.
        """
        lists = self.fields(features)
        require(len(lists.start) == np.count_nonzero(features.sizes))
        lists = lists.select(lists.sizes > 0)
        require(lists.tag == lists.tag[:1])
        values = self.fields(lists)
        require(values.tag == FIELD_1)
        if not len(lists.tag):
            return "", values
        tag = int(lists.tag[0])
        require(tag in LIST_TYPES)
        return LIST_TYPES[tag], values

    def frames(self, feature_lists: Spans) -> Spans:
        """Returns the byte range of each `Feature` (one frame) in some `FeatureList` messages.

        The first frame's size tells where all others lie, so it raises `NeedsParser` unless the
        frames of each list are equally long.
        """
        require(feature_lists.sizes > 0)
        first_start, first_size = self._read_lengths(feature_lists.start + 1)
        strides = first_start + first_size - feature_lists.start
        counts, leftover = np.divmod(feature_lists.sizes, strides)
        require(leftover == 0)

        # From here on, each array has a value for each frame.
        index_in_list = ragged.ranges(np.zeros_like(counts), counts)
        stride = np.repeat(strides, counts)
        tag_at = np.repeat(feature_lists.start, counts) + index_in_list * stride
        tag = self._bytes[tag_at]
        start, size = self._read_lengths(tag_at + 1)
        stop = start + size
        require((tag == FIELD_1) & (stop == tag_at + stride))
        return Spans(start, stop, np.repeat(feature_lists.record, counts), tag)

    def numbers(self, list_type: str, values: Spans) -> tuple[np.ndarray, np.ndarray]:
        """Decodes packed float or int64 lists. Returns all numbers, and each record's count."""
        packed = np.frombuffer(b"".join(self.strings(values)), np.uint8)
        if list_type == "float_list":
            require(values.sizes % 4 == 0)
            numbers = packed.view("<f4")
            per_list = values.sizes // 4
        else:
            require(self._bytes[values.stop - 1] < _MORE_BIT)  # No list ends inside a varint.
            numbers = decode_varints(packed)
            last_bytes = np.flatnonzero(packed < _MORE_BIT)
            up_to_list_end = np.searchsorted(last_bytes, values.sizes.cumsum())
            per_list = np.diff(up_to_list_end, prepend=0)
        per_record = np.bincount(values.record, weights=per_list, minlength=self.count)
        return numbers, per_record.astype(np.int64)

    def strings(self, spans: Spans) -> list[bytes]:
        """Copies the bytes of each range."""
        data = self.data
        return [data[start:stop] for start, stop in zip(spans.start.tolist(), spans.stop.tolist())]

    def rows(self, starts: np.ndarray, size: int) -> np.ndarray:
        """Copies `size` bytes from each start on, into an array [starts, size]."""
        if not len(starts):
            return np.zeros((0, size), np.uint8)
        return sliding_window_view(self._bytes, size)[starts]

    def fields(self, messages: Spans, skip: int = 0) -> Spans:
        """Returns the byte range of each protobuf field in some messages.

        The first `skip` bytes of each message are passed over. Each round of the loop reads the
        next field of every message that has one left. A field without a length, or with a longer
        tag than one byte, raises `NeedsParser`.
        """
        position = messages.start + skip
        stop = messages.stop
        record = messages.record
        rounds: list[Spans] = []
        while True:
            unfinished = position < stop
            if not unfinished.all():
                require(position <= stop)  # No field reaches beyond its message.
                position = position[unfinished]
                stop = stop[unfinished]
                record = record[unfinished]
            # The first round runs even without any field, and then gives the empty result.
            if rounds and not len(position):
                break
            tag = self._bytes[position]
            require((tag & _TAG_MASK) == _TAG_WITH_LENGTH)
            start, size = self._read_lengths(position + 1)
            position = start + size
            rounds.append(Spans(start, position, record, tag))
        return _merged(rounds)

    def _read_map(self, maps: Spans) -> _Map:
        """Finds the names and values in protobuf maps. Raises `NeedsParser` unless they pair up."""
        entries = self.fields(maps)
        parts = self.fields(entries)
        require(entries.tag == FIELD_1)
        require(len(parts.tag) == 2 * len(entries.tag))
        names = parts.with_tag(FIELD_1)
        values = parts.with_tag(FIELD_2)
        for part in (names, values):
            require(len(part.start) == len(entries.start))
            require((part.start > entries.start) & (part.stop <= entries.stop))
        return _Map(names, values)

    def _read_lengths(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reads the varint at each position. Returns where each one ends, and its value."""
        byte = self._bytes.take(positions, mode="clip")
        ends = positions + 1
        lengths = (byte & _VALUE_BITS).astype(np.int64)
        unfinished = np.flatnonzero(byte >= _MORE_BIT)
        bytes_read = 1
        while len(unfinished):
            if bytes_read == _LONGEST_LENGTH:
                raise NeedsParser
            byte = self._bytes.take(ends[unfinished], mode="clip")
            bits = (byte & _VALUE_BITS).astype(np.int64)
            lengths[unfinished] |= bits << (_BITS_A_BYTE * bytes_read)
            ends[unfinished] += 1
            unfinished = unfinished[byte >= _MORE_BIT]
            bytes_read += 1
        return ends, lengths


def _merged(parts: list[Spans]) -> Spans:
    """Joins several sets of ranges into one, in rising order."""
    if len(parts) == 1:
        return parts[0]
    joined = Spans(
        start=np.concatenate([part.start for part in parts]),
        stop=np.concatenate([part.stop for part in parts]),
        record=np.concatenate([part.record for part in parts]),
        tag=np.concatenate([part.tag for part in parts]),
    )
    return joined.select(np.argsort(joined.start, kind="stable"))


def decode_varints(packed: np.ndarray) -> np.ndarray:
    """Decodes an array of bytes that holds varints end to end."""
    last_bytes = np.flatnonzero(packed < _MORE_BIT)
    if len(last_bytes) == len(packed):
        return packed.astype(np.int64)
    sizes = np.diff(last_bytes, prepend=-1)
    # A varint's last byte holds its highest bits, so each is read from its end backwards.
    values = packed[last_bytes].astype(np.int64)
    for bytes_back in range(1, min(sizes.max(), _LONGEST_INTEGER)):
        lower_bits = packed.take(last_bytes - bytes_back, mode="clip") & _VALUE_BITS
        values = np.where(sizes > bytes_back, (values << _BITS_A_BYTE) | lower_bits, values)
    return values
