"""The labels of a set of clips, in memory that grows only with the labels that are set."""

import dataclasses
import functools

import numpy as np
from numpy.typing import DTypeLike

from tfloop.data.records.notes import ranges


@dataclasses.dataclass(frozen=True)
class Labels:
    """A sparse [clips, classes] matrix, sorted by clip."""

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(
        cls, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> "Labels":
        """Of several values for one cell, the largest counts."""
        cells, inverse = np.unique(rows * shape[1] + columns, return_inverse=True)
        merged = np.zeros(len(cells), np.float32)
        np.maximum.at(merged, inverse, values)
        return cls(shape, *np.divmod(cells[merged > 0], shape[1]), merged[merged > 0])

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.searchsorted(self.rows, np.arange(self.shape[0] + 1))

    def dense(self, clips: np.ndarray, dtype: DTypeLike = np.float32) -> np.ndarray:
        starts = self._edges[clips]
        counts = self._edges[clips + 1] - starts
        entries = ranges(starts, counts)
        matrix = np.zeros((len(clips), self.shape[1]), dtype)
        rows = np.repeat(np.arange(len(clips)), counts)
        matrix[rows, self.columns[entries]] = self.values[entries]
        return matrix

    def of_clips(self, clips: np.ndarray) -> "Labels":
        """The rows of some clips, given in rising order."""
        kept = np.isin(self.rows, clips)
        rows = np.searchsorted(clips, self.rows[kept])
        return Labels((len(clips), self.shape[1]), rows, self.columns[kept], self.values[kept])

    def per_class(self) -> np.ndarray:
        return np.bincount(self.columns, self.values, self.shape[1])

    def per_clip(self) -> np.ndarray:
        return np.bincount(self.rows, self.values, self.shape[0])

    def balancing_weights(self) -> np.ndarray:
        """Each class gets the same weight in all, and so do the clips that have none."""
        weights = np.bincount(
            self.rows, self.values / self.per_class()[self.columns], self.shape[0]
        )
        return np.where(weights > 0, weights, 1 / max(np.sum(weights == 0), 1))
