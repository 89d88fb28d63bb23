"""Computes exact areas under the ROC and precision-recall curves, as scikit-learn defines them.

Both areas depend only on where each positive stands among all the scores. Sorting the scores and
searching for the positives finds that several times faster than an argsort would. This module needs
only NumPy.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfloop.util.progress import progress_bar

# How many values and classes are taken at once, so that whole cache lines are read, and yet copies
# stay small.
_BLOCK_VALUES = 1 << 22
_BLOCK_CLASSES = 32

# An array of shape (examples, classes), or anything with such a `shape` that gives an array for
# `[a:b]` and for `[:, a:b]`.
Matrix: TypeAlias = Any


class Ranks(NamedTuple):
    """Where the positive examples stand among all scores.

    If any score is NaN, there are no positives and the total is 0, so that the areas are NaN.

    Attributes:
        positives: The scores of the positives, in rising order.
        below: For each positive, how many scores are lower.
        through: For each positive, how many scores are lower or equal, its own included.
        total: How many scores there are.
    """

    positives: np.ndarray
    below: np.ndarray
    through: np.ndarray
    total: int

    @classmethod
    def of(cls, truth: np.ndarray, scores: np.ndarray) -> "Ranks":
        """Ranks the positives of one class, given its boolean labels and its scores."""
        return cls.among(scores[truth], [scores])

    @classmethod
    def pooled(cls, labels: Matrix, scores: Matrix, known: Matrix | None = None) -> "Ranks":
        """Ranks the positives of all classes together, as the micro average needs.

        If `known` is given, only the (example, class) pairs where it is true take part.
        """
        positives = []
        for label_part, score_part in zip(known_parts(labels, known), known_parts(scores, known)):
            positives.append(score_part[np.asarray(label_part, bool)])
        if not positives:  # There is no example.
            positives.append(np.empty(0))
        return cls.among(np.concatenate(positives), known_parts(scores, known))

    @classmethod
    def among(cls, positives: np.ndarray, parts: Iterable[np.ndarray]) -> "Ranks":
        """Ranks the scores `positives` among all scores, which `parts` yields as arrays."""
        positives = np.sort(positives)
        below = np.zeros(positives.size, np.int64)
        through = np.zeros(positives.size, np.int64)
        total = 0
        for part in parts:
            sorted_scores = np.sort(part.ravel(order="K"))
            if sorted_scores.size and np.isnan(sorted_scores[-1]):  # NaN sorts last.
                return cls(positives[:0], below[:0], through[:0], total=0)
            below += np.searchsorted(sorted_scores, positives, side="left")
            through += np.searchsorted(sorted_scores, positives, side="right")
            total += sorted_scores.size
        return cls(positives, below, through, total)

    def areas(self) -> tuple[float, float]:
        """Returns AUC-ROC and average precision. Both are NaN without positives or negatives."""
        positive_count = self.positives.size
        negative_count = self.total - positive_count
        if positive_count == 0 or negative_count == 0:
            return math.nan, math.nan
        # Mann-Whitney's U counts the pairs in which a positive beats a negative, and a tie as half.
        # Doubled, it stays an integer.
        doubled_u = int(self.below.sum()) + int(self.through.sum()) - positive_count**2
        auc_roc = doubled_u / (2 * positive_count * negative_count)
        # With each positive's score as the threshold in turn:
        lower_positives = np.searchsorted(self.positives, self.positives, side="left")
        hits = positive_count - lower_positives
        predicted = self.total - self.below
        return auc_roc, float(np.mean(hits / predicted))


def macro(values: np.ndarray) -> float:
    """Returns the mean of the values that are not NaN, or NaN if there is none."""
    values = np.asarray(values, np.float64)
    defined = values[~np.isnan(values)]
    if not defined.size:
        return math.nan
    return float(defined.mean())


def columns(
    labels: Matrix, scores: Matrix, known: Matrix | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each class's boolean labels and its scores, and shows a progress bar meanwhile.

    The matrices have the shape (examples, classes). Entries where `known` is false are left out.
    """
    with progress_bar(scores.shape[1], "classes") as advance:
        for column in columns_without_progress_bar(labels, scores, known):
            yield column
            advance(1)


def columns_without_progress_bar(
    labels: Matrix, scores: Matrix, known: Matrix | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each class's boolean labels and its scores, without a progress bar.

    The matrices have the shape (examples, classes). Entries where `known` is false are left out.
    The arrays may be views of the matrices, so they must not be written to.
    """
    for block in _column_blocks(scores):
        labels_by_class = np.ascontiguousarray(labels[:, block].T, dtype=bool)
        scores_by_class = np.ascontiguousarray(scores[:, block].T)
        if known is None:
            yield from zip(labels_by_class, scores_by_class)
            continue
        known_by_class = np.ascontiguousarray(known[:, block].T, dtype=bool)
        for truth, class_scores, mask in zip(labels_by_class, scores_by_class, known_by_class):
            yield truth[mask], class_scores[mask]


def known_parts(matrix: Matrix, known: Matrix | None = None) -> Iterator[np.ndarray]:
    """Yields a matrix in blocks of rows.

    With the boolean matrix `known`, each block is instead a vector of the values where it is true.
    """
    for rows in row_blocks(matrix):
        if known is None:
            yield matrix[rows]
        else:
            yield matrix[rows][known[rows]]


def row_blocks(matrix: Matrix) -> list[slice]:
    """Returns slices that cut a matrix's rows into blocks that are small enough to copy."""
    height = max(_BLOCK_VALUES // matrix.shape[1], 1)
    return [slice(start, start + height) for start in range(0, matrix.shape[0], height)]


def _column_blocks(matrix: Matrix) -> list[slice]:
    """Returns slices that cut a matrix's columns into blocks that are small enough to copy."""
    examples, classes = matrix.shape
    fitting_columns = _BLOCK_VALUES // max(examples, 1)
    width = min(max(fitting_columns, 1), _BLOCK_CLASSES)
    return [slice(start, start + width) for start in range(0, classes, width)]
