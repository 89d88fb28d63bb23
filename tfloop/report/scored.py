"""A model's probabilities for a set of clips, beside the truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfloop.errors import InputError


@dataclass(frozen=True, eq=False)
class Scored:
    """`labels` (bool) and `probabilities` (float64) have a row per id and a column per class.

    `task` is "binary", with one column; "multilabel"; or "multiclass", with one-hot labels.
    """

    task: str
    classes: Sequence[str]
    ids: Sequence[str]
    labels: np.ndarray
    probabilities: np.ndarray

    def __post_init__(self) -> None:
        if self.task not in ("binary", "multilabel", "multiclass"):
            raise ValueError(f"Unknown task {self.task!r}.")
        shape = (len(self.ids), len(self.classes))
        if not self.labels.shape == self.probabilities.shape == shape:
            raise ValueError(
                f"{shape[0]} ids and {shape[1]} classes do not fit labels of shape "
                f"{self.labels.shape} and probabilities of shape {self.probabilities.shape}."
            )

    def check(self) -> None:
        """Refuses NaN probabilities, which would otherwise pass for negative decisions."""
        broken = np.flatnonzero(np.isnan(self.probabilities).any(axis=1))
        if broken.size:
            raise InputError(
                f"The model gives NaN for {broken.size:,} of {len(self.ids):,} clips, first for "
                f"{self.ids[broken[0]]!r}. Look for NaN or infinite values in that clip; if it "
                "has none, the weights have diverged, so train again at a lower learning rate."
            )

    def decisions(self) -> np.ndarray:
        """What the model says, as bool [N, C]: the arg-max for multiclass, else p > 0.5."""
        if self.task == "multiclass":
            return self.probabilities.argmax(axis=1)[:, None] == np.arange(len(self.classes))
        return self.probabilities > 0.5
