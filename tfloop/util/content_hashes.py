"""Short texts by which data is known again, wherever its files have moved."""

import zlib
from collections.abc import Iterable

import numpy as np


def content_hash(arrays: Iterable[np.ndarray]) -> str:
    digest = 0
    for array in arrays:
        plain = np.array(array.tolist()) if array.dtype.kind == "O" else np.ascontiguousarray(array)
        digest = zlib.crc32(plain.reshape(-1).view(np.uint8).data, digest)
    return f"{digest:08x}"


def same_data(stored: str, now: str) -> bool:
    """Format 1 stored only the first part of today's fingerprints."""
    return now.startswith(stored)
