"""A matrix that is written by rows and read by rows or columns, in bounded memory."""

import os
import tempfile

import numpy as np
from numpy.typing import DTypeLike

from tfloop.data import cache
from tfloop.storage import atomic

_IN_MEMORY_BYTES = 32 << 20
_TILE_VALUES = 1 << 21


class DiskMatrix:
    """A growing matrix that returns arrays for `matrix[a:b]` and `matrix[:, a:b]`.

    A large one lies in a temporary file in the cache's folder. It is stored in tiles of whole
    rows, each tile column by column, so that either slice takes few reads. A memory map would do
    the same, but its pages count against a job's memory.
    """

    def __init__(self, width: int, dtype: DTypeLike) -> None:
        self._folder = cache.directory()
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(self._folder))  # noqa: SIM115
        self._tile_height = max(_TILE_VALUES // width, 1)
        # The last rows stay here until they fill a tile.
        self._open_tile = np.empty((self._tile_height, width), dtype)
        self.shape = (0, width)

    def __len__(self) -> int:
        return self.shape[0]

    def __del__(self) -> None:
        self._file.close()

    def append(self, rows: np.ndarray) -> None:
        """Adds rows at the bottom."""
        while len(rows):
            filled = len(self) % self._tile_height
            room = self._tile_height - filled
            fitting = rows[:room]
            rows = rows[room:]
            self._open_tile[filled : filled + len(fitting)] = fitting
            self.shape = (len(self) + len(fitting), self.shape[1])
            if len(fitting) == room:
                self._write_open_tile()

    def __getitem__(self, key: slice | tuple[slice, slice]) -> np.ndarray:
        """Returns `matrix[a:b]` or `matrix[a:b, c:d]` as a new array. A slice's step is ignored."""
        if not isinstance(key, tuple):
            key = (key, slice(None))
        top, bottom, _ = key[0].indices(self.shape[0])
        left, right, _ = key[1].indices(self.shape[1])
        result = np.empty((bottom - top, right - left), self._open_tile.dtype, order="F")
        first_tile_top = top - top % self._tile_height
        for tile_top in range(first_tile_top, bottom, self._tile_height):
            tile = self._tile_columns(tile_top, left, right)
            start = max(tile_top, top)
            stop = min(tile_top + self._tile_height, bottom)
            result[start - top : stop - top] = tile[start - tile_top : stop - tile_top]
        return result

    def _write_open_tile(self) -> None:
        with atomic.writing(self._folder):
            self._file.seek(0, os.SEEK_END)
            self._file.write(self._open_tile.tobytes(order="F"))

    def _tile_columns(self, tile_top: int, left: int, right: int) -> np.ndarray:
        """Returns the columns from `left` up to `right` of the tile at row `tile_top`."""
        if tile_top + self._tile_height > len(self):
            return self._open_tile[:, left:right]
        dtype = self._open_tile.dtype
        values_before = tile_top * self.shape[1] + left * self._tile_height
        self._file.seek(values_before * dtype.itemsize)
        data = self._file.read((right - left) * self._tile_height * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(-1, self._tile_height).T
