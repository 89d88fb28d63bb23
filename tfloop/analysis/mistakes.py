"""Where a model goes wrong: confusions between classes, and its most confident errors."""

from typing import NamedTuple

import numpy as np

from tfloop.analysis.scores import Scores
from tfloop.metrics.ranking import row_blocks


class Mistake(NamedTuple):
    """The row of a clip, the column of the class concerned, and the probability given there."""

    clip: int
    column: int
    probability: float


def confusion_matrix(scored: Scores) -> np.ndarray:
    """Counts of [true, predicted] class. For a binary task, the negative comes first."""
    size = 2 if scored.binary else len(scored.classes)
    true, said = _class_numbers(scored)
    return np.bincount(true * size + said, minlength=size * size).reshape(size, size)


def confused_pairs(scored: Scores, most: int) -> list[tuple[int, int, int]]:
    """The commonest errors of a multiclass model, as (true class, predicted class, clips)."""
    size = len(scored.classes)
    true, said = _class_numbers(scored)
    pairs, counts = np.unique((true * size + said)[true != said], return_counts=True)
    top = np.argsort(-counts, kind="stable")[:most]
    return [(int(pairs[i] // size), int(pairs[i] % size), int(counts[i])) for i in top]


def false_alarms(scored: Scores, most: int) -> list[Mistake]:
    """The absent classes that were predicted with the highest probability, one for each clip."""
    return _worst(scored, False, most)


def misses(scored: Scores, most: int) -> list[Mistake]:
    """The present classes that were rejected with the lowest probability, one for each clip."""
    return _worst(scored, True, most)


def _class_numbers(scored: Scores) -> tuple[np.ndarray, np.ndarray]:
    if scored.binary:
        truth, _, said = next(scored.per_class())
        return truth.astype(int), said.astype(int)
    return scored.per_clip(lambda truth, _: truth.argmax(axis=1)), scored.winners


def _worst(scored: Scores, present: bool, most: int) -> list[Mistake]:
    sign = -1 if present else 1

    def worst_of_each(block: slice) -> np.ndarray:
        rows = scored.probabilities[block]
        wrong = (scored.labels[block] == present) & (scored.decisions(rows) != present)
        wrong &= True if scored.known is None else scored.known[block]
        badness = np.where(wrong, sign * rows, -np.inf)
        return np.stack([badness.argmax(axis=1), badness.max(axis=1)], axis=1)

    blocks = row_blocks(scored.labels) or [slice(0)]
    columns, badness = np.concatenate([worst_of_each(block) for block in blocks]).T
    top = [i for i in np.argsort(-badness, kind="stable")[:most] if badness[i] > -np.inf]
    return [Mistake(int(i), int(columns[i]), float(sign * badness[i])) for i in top]
