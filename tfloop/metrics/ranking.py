"""Exact areas under the ROC and precision-recall curves, as scikit-learn defines them.

Both areas depend only on where each positive stands among all the scores. Sorting values and
searching for the positives finds that several times faster than an argsort would.
"""

import math
from collections.abc import Iterator

import numpy as np

# Classes transposed at once: whole cache lines are read, and the copy stays small.
_BLOCK = 32


def areas(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """AUC-ROC and average precision of each class, from labels and scores of shape [N, C].

    Both are NaN for a class that lacks positives or negatives, or that has a NaN score.
    """
    result = np.full((2, scores.shape[1]), np.nan)
    for index, (truth, column) in enumerate(columns(labels, scores)):
        result[:, index] = _areas(truth, column)
    return result[0], result[1]


def micro_areas(labels: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """AUC-ROC and average precision over all (example, class) pairs."""
    return _areas(np.asarray(labels, bool).ravel(), scores.ravel())


def macro(values: np.ndarray) -> float:
    """The mean of the values that are not NaN, or NaN if there is none."""
    values = np.asarray(values, np.float64)
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else math.nan


def columns(labels: np.ndarray, scores: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each class's labels and scores, contiguous in memory. They may be views: do not write."""
    for start in range(0, scores.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        yield from zip(
            np.ascontiguousarray(labels[:, block].T, dtype=bool),
            np.ascontiguousarray(scores[:, block].T),
        )


def _areas(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    positives = np.sort(scores[truth])
    count, total = positives.size, scores.size
    if count in (0, total):
        return math.nan, math.nan
    ranked = np.sort(scores)
    if np.isnan(ranked[-1]):
        return math.nan, math.nan
    below = np.searchsorted(ranked, positives, "left")
    through = np.searchsorted(ranked, positives, "right")
    # Twice Mann-Whitney's U, so that a tie's half stays an integer.
    wins = int(below.sum()) + int(through.sum()) - count * count
    found = count - np.searchsorted(positives, positives, "left")
    return wins / (2 * count * (total - count)), float(np.mean(found / (total - below)))
