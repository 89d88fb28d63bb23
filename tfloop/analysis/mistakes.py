"""Where a classifier goes wrong: confusions between classes, and its most confident errors."""

from typing import NamedTuple

import numpy as np

from tfloop import label_kinds
from tfloop.analysis.scores import Scores


class Mistake(NamedTuple):
    """A wrong decision about one class in one clip."""

    clip: int  # The clip's row in the scores.
    column: int  # The class's column in the scores.
    probability: float  # What the model gave that class.


class Confusion(NamedTuple):
    """How often one class was taken for another. Both are given by their numbers."""

    true: int
    predicted: int
    clips: int


def confusion_matrix(scores: Scores) -> np.ndarray:
    """Counts the clips by [true class, predicted class]. For a binary task, negative is class 0."""
    size = 2 if scores.kind == label_kinds.BINARY else len(scores.classes)
    true, predicted = _true_and_predicted_classes(scores)
    cells = true * size + predicted
    return np.bincount(cells, minlength=size * size).reshape(size, size)


def confused_pairs(scores: Scores, most: int) -> list[Confusion]:
    """Returns up to `most` of a multiclass model's confusions, the commonest first."""
    size = len(scores.classes)
    true, predicted = _true_and_predicted_classes(scores)
    cells = true * size + predicted  # Each clip's index in the flattened confusion matrix.
    wrong_cells, counts = np.unique(cells[true != predicted], return_counts=True)
    confusions = []
    for index in np.argsort(-counts, kind="stable")[:most]:
        true_class, predicted_class = divmod(int(wrong_cells[index]), size)
        confusions.append(Confusion(true_class, predicted_class, int(counts[index])))
    return confusions


def false_alarms(scores: Scores, most: int) -> list[Mistake]:
    """Returns up to `most` false positives, the most probable first, at most one for a clip."""
    return _most_confident(scores, most, present=False)


def misses(scores: Scores, most: int) -> list[Mistake]:
    """Returns up to `most` false negatives, the least probable first, at most one for a clip."""
    return _most_confident(scores, most, present=True)


def _true_and_predicted_classes(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers of each clip's true and predicted class, for binary or multiclass."""
    if scores.kind == label_kinds.BINARY:
        only_class = next(scores.per_class())
        return only_class.truth.astype(int), only_class.predicted.astype(int)
    true = scores.per_clip(lambda labels, _: labels.argmax(axis=1))
    return true, scores.top_classes


def _most_confident(scores: Scores, most: int, *, present: bool) -> list[Mistake]:
    """Returns up to `most` false negatives if `present`, and else false positives.

    The most confident come first, and each clip has at most one.
    """
    # A miss is worse the lower its probability is, and a false alarm the higher.
    sign = -1 if present else 1
    column_parts = []
    badness_parts = []
    for block in scores.row_blocks():
        probabilities = scores.probabilities[block]
        wrong = (scores.labels[block] == present) & (scores.decisions(probabilities) != present)
        if scores.known is not None:
            wrong &= scores.known[block]
        badness = np.where(wrong, sign * probabilities, -np.inf)
        column_parts.append(badness.argmax(axis=1))
        badness_parts.append(badness.max(axis=1))
    worst_column = np.concatenate(column_parts)
    worst_badness = np.concatenate(badness_parts)
    mistakes = []
    for clip in np.argsort(-worst_badness, kind="stable")[:most]:
        if worst_badness[clip] > -np.inf:
            probability = float(sign * worst_badness[clip])
            mistakes.append(Mistake(int(clip), int(worst_column[clip]), probability))
    return mistakes
