"""The header and footer around each record of a TFRecord file, and the tests of their checksums.

A record is its length (8 bytes), the length's checksum (4), the data, and the data's checksum (4).
The data's checksums are tested by TensorFlow's private record readers. They have the only quick
CRC-32C at hand, since no op may run before the strategy is made.
"""

import contextlib
import os
import struct
import threading
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.lib.io._pywrap_record_io import RandomRecordReader, RecordIterator

from tfloop.util.memory_file import memory_file

# These are in bytes.
HEADER = 12
FOOTER = 4
SMALL_RECORD = 16 << 10

_LENGTH = struct.Struct("<Q")
_CRC32C_POLYNOMIAL = 0x82F63B78
_CRC_MASK_DELTA = 0xA282EAD8
_32_BITS = 0xFFFFFFFF
# Threads that each release the GIL for every small record only slow each other down.
_small_records_lock = threading.Lock()


def stated_length(header: bytes) -> int:
    """Returns the length of a record's data, as its header states it."""
    return int.from_bytes(header[: _LENGTH.size], "little")


def is_header(header: bytes) -> bool:
    """Tells whether these bytes are a whole header whose length passes its checksum."""
    checksum = _masked_crc32c(header[: _LENGTH.size])
    return header[_LENGTH.size :] == checksum.to_bytes(4, "little")


def record_edges(data: bytes, start: int, max_record_bytes: int) -> list[int]:
    """Follows the records' stated lengths through `data`, without testing any checksum.

    Returns a list of offsets in `data`: `start`, and then the end of each record. It stops before
    a record that is longer than `max_record_bytes` or does not lie whole in `data`.
    """
    # The loop runs for every record, so it uses only local names.
    unpack_length = _LENGTH.unpack_from
    frame_bytes = HEADER + FOOTER
    last_start = len(data) - frame_bytes
    position = start
    edges = [position]
    while position <= last_start:
        (length,) = unpack_length(data, position)
        if length > max_record_bytes or length > last_start - position:
            break
        position += length + frame_bytes
        edges.append(position)
    return edges


def count_intact(data: bytes | memoryview, count: int) -> int:
    """Counts how many of the `count` records in `data` pass their checksums before one fails."""
    if not count:
        return 0
    lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if len(data) < SMALL_RECORD * count:
        lock = _small_records_lock
    intact = 0
    with memory_file(data) as file, lock, contextlib.suppress(tf.errors.DataLossError):
        for _ in RecordIterator(f"/dev/fd/{file.fileno()}", ""):
            intact += 1
    return intact


def count_intact_in_file(path: str, offsets: Sequence[int]) -> int:
    """Counts how many records at these offsets of a file pass their checksums before one fails."""
    reader = RandomRecordReader(os.fsencode(os.path.abspath(path)))
    intact = 0
    with contextlib.suppress(tf.errors.DataLossError, IndexError):
        for offset in offsets:
            reader.read(offset)
            intact += 1
    return intact


def _crc_of_byte(byte: int) -> int:
    """Returns a byte's entry in the lookup table of CRC-32C."""
    crc = byte
    for _ in range(8):
        lowest_bit = crc & 1
        crc >>= 1
        if lowest_bit:
            crc ^= _CRC32C_POLYNOMIAL
    return crc


_CRC32C_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc32c(data: bytes) -> int:
    """Returns TFRecord's masked checksum of a few bytes: CRC-32C, rotated, plus a constant."""
    crc = _32_BITS
    for byte in data:
        crc = _CRC32C_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= _32_BITS
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + _CRC_MASK_DELTA) & _32_BITS
