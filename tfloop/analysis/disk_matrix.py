"""A matrix that is written by rows and read by rows or columns, in bounded memory."""

import tempfile
from typing import Any

import numpy as np

from tfloop.data import cache
from tfloop.storage import files

_IN_MEMORY_BYTES, _TILE_VALUES = 32 << 20, 1 << 21


class DiskMatrix:
    """Takes `matrix[a:b]` and `matrix[:, a:b]`. A large one lies in the cache's folder.

    It is stored in tiles of whole rows, each transposed, so that either slice takes few reads.
    A memory map would do the same, but its pages count against a job's memory.
    """

    def __init__(self, width: int, dtype: Any) -> None:
        self._folder = cache.directory()
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(self._folder))  # noqa: SIM115
        self._last = np.empty((max(_TILE_VALUES // width, 1), width), dtype)
        self.shape = (0, width)

    def __len__(self) -> int:
        return self.shape[0]

    def __del__(self) -> None:
        self._file.close()

    def append(self, rows: np.ndarray) -> None:
        while len(rows):
            held = len(self) % len(self._last)
            part, rows = np.split(rows, [len(self._last) - held])
            self._last[held : held + len(part)] = part
            self.shape = (len(self) + len(part), self.shape[1])
            if held + len(part) == len(self._last):
                with files.writing(self._folder):
                    self._file.seek(0, 2)
                    self._file.write(self._last.tobytes("F"))

    def __getitem__(self, key: slice | tuple[slice, slice]) -> np.ndarray:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        (top, bottom, _), (left, right, _) = map(slice.indices, (rows, columns), self.shape)
        height, size = len(self._last), self._last.itemsize
        result = np.empty((bottom - top, right - left), self._last.dtype, order="F")
        for start in range(top - top % height, bottom, height):
            tile = self._last[:, left:right]
            if start + height <= len(self):
                self._file.seek((start * self.shape[1] + left * height) * size)
                tile = np.frombuffer(self._file.read(tile.nbytes), tile.dtype).reshape(-1, height).T
            first, last = max(start, top), min(start + height, bottom)
            result[first - top : last - top] = tile[first - start : last - start]
        return result
