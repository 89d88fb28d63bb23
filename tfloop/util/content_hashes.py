"""Content hashes: checksums that identify data, wherever its files have moved."""

import zlib
from collections.abc import Iterable

import numpy as np


def content_hash(arrays: Iterable[np.ndarray]) -> str:
    """Returns the CRC-32 of the arrays' bytes, as eight hex digits. Shapes do not count.

    Runs store these hashes, so the result for given arrays must never change.
    """
    crc = 0
    for array in arrays:
        if array.dtype.kind == "O":
            # Its bytes are only pointers, so the objects' values go into an array of their own.
            contiguous = np.array(array.tolist())
        else:
            contiguous = np.ascontiguousarray(array)
        raw_bytes = contiguous.reshape(-1).view(np.uint8)
        crc = zlib.crc32(raw_bytes.data, crc)
    return f"{crc:08x}"


def same_data(stored: str, now: str) -> bool:
    """Tells whether a run's stored hash of its data matches the hash that is computed now.

    It is enough that `stored` is a prefix of `now`. A hash may be two checksums joined by a hyphen,
    of which runs in format 1 stored only the first.
    """
    return now.startswith(stored)
