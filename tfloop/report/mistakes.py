"""Where a model goes wrong: confusions between classes, and its most confident errors."""

from typing import NamedTuple

import numpy as np

from tfloop.report.scored import Scored


class Mistake(NamedTuple):
    """The row of a clip, the column of the class concerned, and the probability given there."""

    clip: int
    column: int
    probability: float


def confusion_matrix(scored: Scored) -> np.ndarray:
    """Counts of [true, predicted] class. For a binary task, the negative comes first."""
    size = 2 if scored.task == "binary" else len(scored.classes)
    true, said = _class_numbers(scored)
    return np.bincount(true * size + said, minlength=size * size).reshape(size, size)


def confused_pairs(scored: Scored, most: int) -> list[tuple[int, int, int]]:
    """The commonest errors of a multiclass model, as (true class, predicted class, clips)."""
    size = len(scored.classes)
    true, said = _class_numbers(scored)
    pairs, counts = np.unique((true * size + said)[true != said], return_counts=True)
    top = np.argsort(-counts, kind="stable")[:most]
    return [(int(pairs[i] // size), int(pairs[i] % size), int(counts[i])) for i in top]


def false_alarms(scored: Scored, most: int) -> list[Mistake]:
    """The absent classes that were predicted with the highest probability, one for each clip."""
    return _worst(scored, scored.decisions() & ~scored.labels, 1, most)


def misses(scored: Scored, most: int) -> list[Mistake]:
    """The present classes that were rejected with the lowest probability, one for each clip."""
    return _worst(scored, scored.labels & ~scored.decisions(), -1, most)


def _class_numbers(scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    if scored.task == "binary":
        return scored.labels[:, 0].astype(int), scored.decisions()[:, 0].astype(int)
    return scored.labels.argmax(axis=1), scored.probabilities.argmax(axis=1)


def _worst(scored: Scored, wrong: np.ndarray, sign: int, most: int) -> list[Mistake]:
    clips = np.flatnonzero(wrong.any(axis=1))
    columns = np.empty(len(clips), int)
    # In parts, so that no second copy of all the probabilities is made.
    for start in range(0, len(clips), 1024):
        part = clips[start : start + 1024]
        badness = np.where(wrong[part], sign * scored.probabilities[part], -np.inf)
        columns[start : start + 1024] = badness.argmax(axis=1)
    values = scored.probabilities[clips, columns]
    top = np.argsort(-sign * values, kind="stable")[:most]
    return [Mistake(int(clips[i]), int(columns[i]), float(values[i])) for i in top]
