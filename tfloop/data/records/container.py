"""The TFRecord container: framing, compression and damage.

A record is its length (8 bytes), the length's checksum (4), the data, and the data's checksum (4).
"""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import tensorflow as tf
from tensorflow.python.lib.io.tf_record import tf_record_random_reader

from tfloop.data import cache, sound
from tfloop.errors import InputError, RunError
from tfloop.run import files

HEADER, FOOTER = 12, 4
IS_AUDIO = "not a TFRecord file, but audio"
_CHUNK = 1 << 20


class Damage(NamedTuple):
    path: str
    offset: int
    problem: str

    def __str__(self) -> str:
        return f"{self.path}, offset {self.offset}: {self.problem}"


class RecordFile:
    """A file of records. A compressed one cannot seek, so it is unpacked into the cache."""

    def __init__(self, path: str, limit: int) -> None:
        self.path = self.plain_path = path
        self._limit, self._unpacking_problem = limit, ""
        try:
            with open(path, "rb") as file:
                self._start = file.read(64)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        self.compression = _compression(self._start)
        if self.compression:
            self._unpack()

    def __iter__(self) -> Iterator[tuple[int, bytes, int] | Damage]:
        """Each record's offset, data and tested checksum, or what is wrong there."""
        size, offset = os.path.getsize(self.plain_path), 0
        if not size and not self._unpacking_problem:
            yield Damage(self.path, 0, "the file is empty")
        # The one reader of TensorFlow's that can go on past a bad record.
        reader = tf_record_random_reader(os.fsencode(os.path.abspath(self.plain_path)))
        with open(self.plain_path, "rb", buffering=0) as file:
            while offset < size:
                header = os.pread(file.fileno(), HEADER, offset)
                end = offset + HEADER + _length(header) + FOOTER
                if end <= size and _length(header) <= self._limit:
                    try:
                        yield offset, reader.read(offset)[0], footer(file.fileno(), end)
                        offset = end
                        continue
                    except (tf.errors.DataLossError, IndexError):
                        pass
                problem = self._problem(header, offset, cut=end > size)
                yield Damage(self.path, offset, problem)
                if end > size or not _is_header(header):
                    return
                offset = end
        if self._unpacking_problem:
            yield Damage(self.path, offset, self._unpacking_problem)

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
        return "the file is cut short inside a record" if cut else "a record fails its checksum"

    def _unpack(self) -> None:
        with cache.entry([self.path], self._limit, ".tfrecord") as place:
            note = place.with_suffix(".json")
            if not (place.exists() and note.exists()):
                try:
                    # Another node may be reading its own copy by now.
                    with (
                        files.replacing(place, keep_existing=True) as target,
                        open(self.path, "rb") as file,
                    ):
                        packed = gzip.GzipFile(fileobj=file) if self.compression == "gzip" else None
                        problem = self._copy(packed or io.BufferedReader(_Inflater(file)), target)
                    files.write_json(note, {"problem": problem})
                except RunError as error:
                    raise RunError(f"{error} TFLOOP_CACHE_DIR moves this cache.") from error
            self.plain_path, self._unpacking_problem = str(place), files.read_json(note)["problem"]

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


class _Inflater(io.RawIOBase):
    """A zlib stream as a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._state = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._state.eof:
            packed = self._state.unconsumed_tail or self._file.read(_CHUNK >> 4)
            if data := self._state.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not packed:
                raise EOFError("it ends before its end marker")
        return 0


def footer(file: int, end: int) -> int:
    """The checksum of the record that ends at `end`."""
    return int.from_bytes(os.pread(file, FOOTER, end - FOOTER), "little")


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
