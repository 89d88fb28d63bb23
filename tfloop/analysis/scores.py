"""A model's probabilities for a set of clips, beside the truth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfloop import label_kinds
from tfloop.errors import InputError
from tfloop.metrics.ranking import Matrix, columns, row_blocks


@dataclass(frozen=True, eq=False)
class Scores:
    """`labels` (bool) and `probabilities` (float64) have a row per id and a column per class.

    `task` is "binary", with one column; "multilabel"; or "multiclass", with one-hot labels. For
    "regression", both hold numbers. A label that is not `known` counts nowhere.
    """

    task: str
    classes: Sequence[str]
    ids: Sequence[str]
    labels: Matrix
    probabilities: Matrix
    known: Matrix = None

    def __post_init__(self) -> None:
        shape = (len(self.ids), len(self.classes))
        if not self.labels.shape == self.probabilities.shape == shape:
            raise ValueError(
                f"{shape[0]} ids and {shape[1]} classes do not fit labels of shape "
                f"{self.labels.shape} and probabilities of shape {self.probabilities.shape}."
            )

    @property
    def kind(self) -> label_kinds.LabelKind:
        """What the labels mean."""
        return label_kinds.BY_NAME[self.task]

    @property
    def exclusive(self) -> bool:
        return self.task == "multiclass"

    @property
    def binary(self) -> bool:
        return self.task == "binary"

    @property
    def regression(self) -> bool:
        return self.task == "regression"

    def check(self) -> None:
        """Refuses NaN probabilities, which would otherwise pass for negative decisions."""
        broken = np.flatnonzero(self.per_clip(lambda _, rows: np.isnan(rows).any(axis=1)))
        if broken.size:
            raise InputError(
                f"The model gives NaN for {broken.size:,} of {len(self.ids):,} clips, first for "
                f"{self.ids[broken[0]]!r}. Look for NaN or infinite values in that clip; if it "
                "has none, the weights have diverged, so train again at a lower learning rate."
            )

    def decisions(self, rows: np.ndarray | None = None) -> np.ndarray:
        """What some rows of probabilities say, or all: the arg-max for multiclass, else p > 0.5."""
        probabilities = self.probabilities[:] if rows is None else rows
        if self.exclusive:
            return probabilities.argmax(axis=1)[:, None] == np.arange(len(self.classes))
        return probabilities > 0.5

    def per_clip(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """`function(labels, probabilities)`, taken over a few rows at a time."""
        blocks = row_blocks(self.labels) or [slice(0)]
        return np.concatenate([function(self.labels[b], self.probabilities[b]) for b in blocks])

    def columns(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each class's known labels, and the probabilities for them."""
        return columns(self.labels, self.probabilities, self.known)

    def per_class(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The same, and the decisions."""
        for number, (truth, scores) in enumerate(self.columns()):
            yield (truth, scores, self.winners == number if self.exclusive else scores > 0.5)

    def known_clips(self) -> Iterator[np.ndarray | slice]:
        """For each class, the clips that `per_class` is of."""
        if self.known is None:
            return iter([slice(None)] * len(self.classes))
        return (mask for mask, _ in columns(self.known, self.known))

    @cached_property
    def winners(self) -> np.ndarray:
        """Each clip's most probable class."""
        return self.per_clip(lambda _, rows: rows.argmax(axis=1))

    @cached_property
    def correct(self) -> np.ndarray:
        """Whether all of a clip's decisions are right."""
        return self.per_clip(lambda truth, rows: (self.decisions(rows) == truth).all(axis=1))
