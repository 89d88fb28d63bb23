"""The TFRecord container: framing, compression and damage.

A record is its length (8 bytes), the length's checksum (4), the data, and the data's checksum (4).
"""

import contextlib
import gzip
import io
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.lib.io._pywrap_record_io import RandomRecordReader, RecordIterator

from tfloop import storage
from tfloop.data import cache
from tfloop.decoding import sound
from tfloop.errors import InputError, RunError
from tfloop.storage import files
from tfloop.util.memory_file import memory_file

HEADER, FOOTER = 12, 4
IS_AUDIO = "not a TFRecord file, but audio"
BAD_CHECKSUM = "a record fails its checksum"
CHUNK = 8 << 20
_LENGTH = struct.Struct("<Q")
# Threads that each give up the interpreter's lock for every small record only hinder each other.
_SMALL, _one_at_a_time = 16 << 10, threading.Lock()


class Damage(NamedTuple):
    path: str
    offset: int
    problem: str

    def __str__(self) -> str:
        return f"{self.path}, offset {self.offset}: {self.problem}"


class Chunk(NamedTuple):
    """Intact records that follow each other in a file."""

    data: bytes
    offset: int  # Of `data` in the file.
    starts: np.ndarray  # Of the records' contents in `data`.
    sizes: np.ndarray


class RecordFile:
    """A file of records. A compressed one cannot seek, so it is unpacked into the cache.

    `stamp` is from `storage.file_versions`. It is read `chunk` bytes at a time, and `tell`
    hears how many of a compressed file's bytes are unpacked.
    """

    def __init__(
        self,
        path: str,
        stamp: tuple,
        limit: int,
        chunk: int = CHUNK,
        tell: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._tell = tell
        self.path = self.plain_path = path
        self._size, self._limit, self._chunk, self._unpacking_problem = stamp[1], limit, chunk, ""
        self._first = self._read(0, chunk)
        self._start = self._first[:64]
        self.compression = _compression(self._start)
        if self.compression:
            self._unpack(stamp)
            self._first = self._read(0, chunk)

    def __iter__(self) -> Iterator[Chunk | Damage]:
        """The records whose checksums hold, and what is wrong elsewhere. It can be used once."""
        data, self._first, offset, at = self._first, b"", 0, 0
        if not data and not self._unpacking_problem:
            yield Damage(self.path, 0, "the file is empty")
        while offset + at < self._size:
            edges = self._edges(data, at)
            if good := self._intact(data, offset, edges):
                bounds, at = np.array(edges[: good + 1]), edges[good]
                yield Chunk(data, offset, bounds[:-1] + HEADER, np.diff(bounds) - HEADER - FOOTER)
            if offset + at == self._size:
                break
            header = data[at : at + HEADER]
            size = HEADER + _length(header) + FOOTER
            cut = offset + at + size > self._size
            plausible = _is_header(header) and not cut
            unread = plausible and at + size > len(data) and _length(header) <= self._limit
            if unread or (len(header) < HEADER and offset + at + len(header) < self._size):
                offset, at = offset + at, 0
                data = self._read(offset, max(self._chunk, size + HEADER if unread else 0))
                continue
            yield Damage(self.path, offset + at, self._problem(header, offset + at, cut))
            if not plausible:
                return
            at += size
        if self._unpacking_problem:
            yield Damage(self.path, self._size, self._unpacking_problem)

    def _read(self, start: int, size: int) -> bytes:
        stop = min(start + size, self._size)
        data = storage.read(self.plain_path, start, stop) if stop > start else b""
        if len(data) < stop - start:
            raise InputError(f"{self.path} has changed while it was being read.")
        return data

    def _edges(self, data: bytes, at: int) -> list[int]:
        """Where the records that lie whole in `data` begin, going by their lengths, and end."""
        edges, unpack, limit, last = [at], _LENGTH.unpack_from, self._limit, len(data) - 16
        while at <= last:
            (length,) = unpack(data, at)
            if length > limit or length > last - at:
                break
            at += length + 16
            edges.append(at)
        return edges

    def _intact(self, data: bytes, offset: int, edges: list[int]) -> int:
        count, good = len(edges) - 1, 0
        if edges[-1] - edges[0] <= _SMALL * count or storage.is_url(self.plain_path):
            return intact_records(memoryview(data)[edges[0] : edges[-1]], count)
        # Large records are tested more quickly where they lie than in a copy.
        reader = RandomRecordReader(os.fsencode(os.path.abspath(self.plain_path)))
        with contextlib.suppress(tf.errors.DataLossError, IndexError):
            while good < count:
                reader.read(offset + edges[good])
                good += 1
        return good

    def _problem(self, header: bytes, offset: int, cut: bool) -> str:
        if not _is_header(header) and not offset:
            return IS_AUDIO if sound.is_encoded(self._start) else "not a TFRecord file"
        if len(header) == HEADER and not _is_header(header):
            return "a record's header is corrupt, and the rest of the file cannot be read"
        if len(header) == HEADER and _length(header) > self._limit:
            return (
                f"a record of {_length(header) / 2**20:,.0f} MiB is over the limit of "
                f"{self._limit >> 20} MiB (--max_record_mb)"
            )
        return "the file is cut short inside a record" if cut else BAD_CHECKSUM

    def _unpack(self, stamp: tuple) -> None:
        with cache.locking(place := unpacked_place(stamp, self._limit)):
            note = place.with_suffix(".json")
            if not (place.exists() and note.exists()):
                try:
                    # Another node may be reading its own copy by now.
                    with files.replacing(place, keep_existing=True) as target:
                        file = io.BufferedReader(_Pieces(self._pieces()))
                        packed = gzip.GzipFile(fileobj=file) if self.compression == "gzip" else None
                        problem = self._copy(packed or io.BufferedReader(_Inflater(file)), target)
                    files.write_json(note, {"problem": problem})
                except RunError as error:
                    if not isinstance(error.__cause__, OSError):
                        raise
                    raise RunError(f"{error} TFLOOP_CACHE_DIR moves this cache.") from error
            self.plain_path, self._unpacking_problem = str(place), files.read_json(note)["problem"]
            self._size = place.stat().st_size

    def _pieces(self) -> Iterator[bytes]:
        yield self._first
        for start in range(len(self._first), self._size, CHUNK):
            self._tell(min(CHUNK, self._size - start))
            yield self._read(start, CHUNK)

    def _copy(self, source: Any, target: IO[bytes]) -> str:
        """Copies records, stopping at one that is refused anyway. Returns what went wrong."""
        try:
            while header := source.read(HEADER):
                target.write(header)
                if _length(header) > self._limit or not _is_header(header):
                    break
                target.write(source.read(_length(header) + FOOTER))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            return f"the {self.compression} stream is cut short or corrupt ({error})"
        return ""


class _Pieces(io.RawIOBase):
    """Bytes that come in pieces, as a file."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = pieces, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._piece.readinto(buffer)):
            self._piece = io.BytesIO(next(self._pieces, b""))
        return count or self._piece.readinto(buffer)


class _Inflater(io.RawIOBase):
    """A zlib stream as a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._state = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._state.eof:
            packed = self._state.unconsumed_tail or self._file.read(1 << 16)
            if data := self._state.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not packed:
                raise EOFError("it ends before its end marker")
        return 0


def unpacked_place(stamp: tuple, limit: int) -> Path:
    return cache.entry([stamp], limit, ".tfrecord")


def intact_records(data: bytes | memoryview, count: int) -> int:
    """How many of `count` framed records pass their checksums before the first that fails."""
    good = 0
    if not count:
        return good
    turn = _one_at_a_time if len(data) < _SMALL * count else contextlib.nullcontext()
    # This reader has the only quick CRC-32C at hand: no op may run before the strategy is made.
    with memory_file(data) as file, turn, contextlib.suppress(tf.errors.DataLossError):
        for _ in RecordIterator(f"/dev/fd/{file.fileno()}", ""):
            good += 1
    return good


def _compression(start: bytes) -> str | None:
    if len(start) < 2 or _is_header(start[:HEADER]):
        return None
    if start[:2] == b"\x1f\x8b":
        return "gzip"
    return "zlib" if start[0] == 0x78 and int.from_bytes(start[:2], "big") % 31 == 0 else None


def _length(header: bytes) -> int:
    return int.from_bytes(header[:8], "little")


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_crc_of_byte(value) for value in range(256)]


def _is_header(header: bytes) -> bool:
    crc = 0xFFFFFFFF
    for byte in header[:8]:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    masked = (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
    return header[8:] == masked.to_bytes(4, "little")
