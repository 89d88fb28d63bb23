"""Reads a TFRecord file from start to end, and tells its intact records from damage."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.audio_files import sound
from tfloop.data.records import compression, framing
from tfloop.data.records.framing import FOOTER, HEADER
from tfloop.errors import InputError

IS_AUDIO = "not a TFRecord file, but audio"
BAD_CHECKSUM = "a record fails its checksum"
CHUNK_BYTES = 8 << 20
_SIGNATURE_BYTES = 64  # So many of a file's first bytes tell what kind of file it is.


class Damage(NamedTuple):
    """A file and a byte offset at which there is no usable record, and the reason."""

    path: str
    offset: int
    problem: str

    def __str__(self) -> str:
        return f"{self.path}, offset {self.offset}: {self.problem}"


class Chunk(NamedTuple):
    """Intact records that follow each other in a file.

    Attributes:
        data: A stretch of the file that holds the records, and maybe more.
        offset: Where that stretch begins in the file.
        starts: Where each record's content begins in `data`, after its header.
        sizes: The length of each record's content.
    """

    data: bytes
    offset: int
    starts: np.ndarray
    sizes: np.ndarray


class RecordFile:
    """A TFRecord file, local or in a bucket, which can be iterated over once.

    Opening a compressed file unpacks it into the cache, and offsets are then those in the copy.

    Args:
        path: The file's path or URL, as messages should name it.
        version: Its version, which gives its size.
        max_record_bytes: A longer record counts as damage.
        chunk_bytes: How much is read at a time, unless a record is longer.
        on_unpacked: A progress callback. It gets the size of each compressed piece that is read.

    Attributes:
        compression: "gzip", "zlib" or None.
    """

    def __init__(
        self,
        path: str,
        version: storage.FileVersion,
        max_record_bytes: int,
        chunk_bytes: int = CHUNK_BYTES,
        on_unpacked: Callable[[int], None] = lambda size: None,
    ) -> None:
        self.path = path
        self._max_record_bytes = max_record_bytes
        self._chunk_bytes = chunk_bytes
        # These two are of the file that is read: this one, or its unpacked copy.
        self._plain_path = path
        self._size = version.size
        self._unpacking_problem = ""
        self._first_bytes = self._read(0, chunk_bytes)
        self._signature = self._first_bytes[:_SIGNATURE_BYTES]
        self.compression = compression.detect(self._signature)
        if self.compression:
            pieces = self._compressed_pieces(on_unpacked)
            unpacked = compression.unpack(version, self.compression, pieces, max_record_bytes)
            self._plain_path = unpacked.path
            self._size = unpacked.size
            self._unpacking_problem = unpacked.problem
            self._first_bytes = self._read(0, chunk_bytes)

    def __iter__(self) -> Iterator[Chunk | Damage]:
        """Yields, in file order, a `Chunk` for each run of intact records and each `Damage`."""
        data = self._first_bytes
        self._first_bytes = b""  # So that its memory is freed when the next chunk is read.
        data_offset = 0  # Where `data` begins in the file.
        offset = 0  # Where the next record begins in the file.
        if not data and not self._unpacking_problem:
            yield Damage(self.path, 0, "the file is empty")
        while offset < self._size:
            chunk = self._intact_records(data, data_offset, offset - data_offset)
            if chunk is not None:
                yield chunk
                offset = data_offset + int(chunk.starts[-1] + chunk.sizes[-1]) + FOOTER
            if offset == self._size:
                break
            # The next record either reaches beyond `data`, or is damaged.
            start = offset - data_offset
            header = data[start : start + HEADER]
            next_read = self._size_of_next_read(header, offset, data_offset + len(data))
            if next_read:
                data_offset = offset
                data = self._read(offset, next_read)
                continue
            yield Damage(self.path, offset, self._describe_problem(header, offset))
            if not self._can_step_over(header, offset):
                return
            offset += _framed_size(header)
        if self._unpacking_problem:
            yield Damage(self.path, self._size, self._unpacking_problem)

    def _read(self, start: int, size: int) -> bytes:
        """Reads `size` bytes, or as many as are left in the file."""
        stop = min(start + size, self._size)
        if stop <= start:
            return b""
        data = storage.read(self._plain_path, start, stop)
        if len(data) < stop - start:
            raise InputError(f"{self.path} has changed while it was being read.")
        return data

    def _compressed_pieces(self, on_unpacked: Callable[[int], None]) -> Iterator[bytes]:
        """Yields the whole compressed file, piece by piece."""
        yield self._first_bytes
        for start in range(len(self._first_bytes), self._size, CHUNK_BYTES):
            on_unpacked(min(CHUNK_BYTES, self._size - start))
            yield self._read(start, CHUNK_BYTES)

    def _intact_records(self, data: bytes, data_offset: int, start: int) -> Chunk | None:
        """Returns the records from `start` in `data` up to the first that is not whole and intact.

        `data_offset` is where `data` begins in the file. Without any such record it returns None.
        """
        edges = framing.record_edges(data, start, self._max_record_bytes)
        count = len(edges) - 1
        are_small = edges[-1] - start <= framing.SMALL_RECORD * count
        if are_small or storage.is_url(self._plain_path):
            intact = framing.count_intact(memoryview(data)[start : edges[-1]], count)
        else:
            # Large records are tested more quickly where they lie than in a copy.
            offsets = [data_offset + edge for edge in edges[:-1]]
            intact = framing.count_intact_in_file(self._plain_path, offsets)
        if not intact:
            return None
        bounds = np.array(edges[: intact + 1])
        sizes = np.diff(bounds) - HEADER - FOOTER
        return Chunk(data, data_offset, bounds[:-1] + HEADER, sizes)

    def _size_of_next_read(self, header: bytes, offset: int, read_up_to: int) -> int:
        """Returns how many bytes to read at `offset` to check the record, or 0 if it is damaged.

        Args:
            header: As much of the record's header as has been read.
            offset: Where the record begins in the file.
            read_up_to: Where the bytes that have been read end in the file.
        """
        if len(header) < HEADER:
            file_has_more = offset + len(header) < self._size
            return self._chunk_bytes if file_has_more else 0
        partly_read = offset + _framed_size(header) > read_up_to
        allowed = framing.stated_length(header) <= self._max_record_bytes
        if partly_read and allowed and self._can_step_over(header, offset):
            return max(self._chunk_bytes, _framed_size(header) + HEADER)
        return 0

    def _can_step_over(self, header: bytes, offset: int) -> bool:
        """Tells whether the header at `offset` is sound, and its record ends within the file."""
        return framing.is_header(header) and offset + _framed_size(header) <= self._size

    def _describe_problem(self, header: bytes, offset: int) -> str:
        """Says what is wrong with the damaged record that begins at `offset` with this header."""
        if offset == 0 and not framing.is_header(header):
            return IS_AUDIO if sound.is_encoded(self._signature) else "not a TFRecord file"
        if len(header) == HEADER:
            length = framing.stated_length(header)
            if not framing.is_header(header):
                return "a record's header is corrupt, and the rest of the file cannot be read"
            if length > self._max_record_bytes:
                return (
                    f"a record of {length / 2**20:,.0f} MiB is over the limit of "
                    f"{self._max_record_bytes >> 20} MiB (--max_record_mb)"
                )
        if offset + _framed_size(header) > self._size:
            return "the file is cut short inside a record"
        return BAD_CHECKSUM


def _framed_size(header: bytes) -> int:
    """Returns the size of a record with its header and footer."""
    return HEADER + framing.stated_length(header) + FOOTER
