"""Exact areas under the ROC and precision-recall curves, as scikit-learn defines them.

Both areas depend only on where each positive stands among all the scores. Sorting values and
searching for the positives finds that several times faster than an argsort would.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfloop.util.progress import progress

# Values and classes taken at once: whole cache lines are read, and the copies stay small.
_BLOCK_VALUES, _BLOCK_CLASSES = 1 << 22, 32

Matrix = Any  # [N, C]: an array, or anything that gives one for `[a:b]` and `[:, a:b]`.


class Ranks(NamedTuple):
    """Where the positives stand among all scores."""

    positives: np.ndarray  # Their scores, rising.
    below: np.ndarray  # For each, how many scores are lower,
    through: np.ndarray  # and how many are not higher.
    total: int

    @classmethod
    def of(cls, truth: np.ndarray, scores: np.ndarray) -> "Ranks":
        """Of one class."""
        return cls.among(scores[truth], [scores])

    @classmethod
    def pooled(cls, labels: Matrix, scores: Matrix, known: Matrix = None) -> "Ranks":
        """Of all (example, class) pairs, or of those that are `known`."""
        pairs = zip(known_parts(labels, known), known_parts(scores, known))
        positives = [part[np.asarray(truth, bool)] for truth, part in pairs]
        return cls.among(np.concatenate(positives or [[]]), known_parts(scores, known))

    @classmethod
    def among(cls, positives: np.ndarray, parts: Iterable[np.ndarray]) -> "Ranks":
        """Finds where `positives` stand among the scores in `parts`."""
        positives = np.sort(positives)
        total = 0
        below, through = np.zeros((2, positives.size), np.int64)
        for part in parts:
            ranked = np.sort(part.ravel("K"))
            if ranked.size and np.isnan(ranked[-1]):
                return cls(positives[:0], below[:0], through[:0], 0)
            below += np.searchsorted(ranked, positives, "left")
            through += np.searchsorted(ranked, positives, "right")
            total += ranked.size
        return cls(positives, below, through, total)

    def areas(self) -> tuple[float, float]:
        count, total = self.positives.size, self.total
        if count in (0, total):
            return math.nan, math.nan
        # Twice Mann-Whitney's U, so that a tie's half stays an integer.
        wins = int(self.below.sum()) + int(self.through.sum()) - count * count
        found = count - np.searchsorted(self.positives, self.positives, "left")
        return wins / (2 * count * (total - count)), float(np.mean(found / (total - self.below)))


def areas(labels: Matrix, scores: Matrix, known: Matrix = None) -> tuple[np.ndarray, np.ndarray]:
    """AUC-ROC and average precision of each class.

    Both are NaN for a class that lacks positives or negatives, or that has a NaN score.
    """
    result = np.array([Ranks.of(*pair).areas() for pair in columns(labels, scores, known)])
    return result[:, 0], result[:, 1]


def micro_areas(labels: Matrix, scores: Matrix, known: Matrix = None) -> tuple[float, float]:
    """AUC-ROC and average precision over all (example, class) pairs."""
    return Ranks.pooled(labels, scores, known).areas()


def macro(values: np.ndarray) -> float:
    """The mean of the values that are not NaN, or NaN if there is none."""
    values = np.asarray(values, np.float64)
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else math.nan


def columns(
    labels: Matrix, scores: Matrix, known: Matrix = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each class's labels and scores, as far as `known`. They may be views: do not write."""
    if known is not None:
        for (truth, own), (mask, _) in zip(columns(labels, scores), columns(known, known)):
            yield truth[mask], own[mask]
        return
    (rows, classes), tell = scores.shape, progress(scores.shape[1], "classes")
    width = min(max(_BLOCK_VALUES // max(rows, 1), 1), _BLOCK_CLASSES)
    for start in range(0, classes, width):
        tell(start)
        block = slice(start, start + width)
        yield from zip(
            np.ascontiguousarray(labels[:, block].T, dtype=bool),
            np.ascontiguousarray(scores[:, block].T),
        )


def known_parts(matrix: Matrix, known: Matrix = None) -> Iterator[np.ndarray]:
    """Gives a matrix's values, as far as they are `known`, some rows at a time."""
    for rows in row_blocks(matrix):
        yield matrix[rows] if known is None else matrix[rows][known[rows]]


def row_blocks(matrix: Matrix) -> list[slice]:
    height = max(_BLOCK_VALUES // matrix.shape[1], 1)
    return [slice(start, start + height) for start in range(0, matrix.shape[0], height)]
