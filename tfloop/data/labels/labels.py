"""The labels of a set of clips, in memory that grows only with the labels that are set."""

import dataclasses
import functools

import numpy as np
from numpy.typing import DTypeLike

from tfloop.data.index.columns import ranges


@dataclasses.dataclass(frozen=True)
class Labels:
    """A sparse [clips, classes] matrix, sorted by clip."""

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    unknown: "Labels | None" = None  # Ones at the labels that are, if there are any.

    @classmethod
    def of(
        cls, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> "Labels":
        """Of several values for one cell, the largest counts."""
        cells, inverse = np.unique(rows * shape[1] + columns, return_inverse=True)
        merged = np.full(len(cells), -np.inf, np.float32)
        np.maximum.at(merged, inverse, values)
        return cls(shape, cells // shape[1], cells % shape[1], merged).where(merged != 0)

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.searchsorted(self.rows, np.arange(self.shape[0] + 1))

    def dense(self, clips: np.ndarray, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Unknown labels are NaN."""
        starts = self._edges[clips]
        counts = self._edges[clips + 1] - starts
        entries = ranges(starts, counts)
        matrix = np.zeros((len(clips), self.shape[1]), dtype)
        rows = np.repeat(np.arange(len(clips)), counts)
        matrix[rows, self.columns[entries]] = self.values[entries]
        if self.unknown:
            matrix[self.unknown.dense(clips) > 0] = np.nan
        return matrix

    def where(self, kept: np.ndarray) -> "Labels":
        """With just some of its entries."""
        return Labels(self.shape, self.rows[kept], self.columns[kept], self.values[kept])

    def shares_cell_with(self, other: "Labels") -> np.ndarray:
        """For each entry, whether the other has one there too."""
        return np.isin(*(each.rows * self.shape[1] + each.columns for each in (self, other)))

    def with_unknown(self, unknown: "Labels | None") -> "Labels":
        return dataclasses.replace(self, unknown=unknown if unknown and len(unknown.rows) else None)

    def known_per_class(self) -> np.ndarray:
        return self.shape[0] - (
            self.unknown.per_class() if self.unknown else np.zeros(self.shape[1])
        )

    def of_clips(self, clips: np.ndarray) -> "Labels":
        """The rows of some clips, given in rising order."""
        kept = np.isin(self.rows, clips)
        rows = np.searchsorted(clips, self.rows[kept])
        part = Labels((len(clips), self.shape[1]), rows, self.columns[kept], self.values[kept])
        return part.with_unknown(self.unknown and self.unknown.of_clips(clips))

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
