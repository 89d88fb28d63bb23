"""What `Run.evaluate`, `Run.predict` and `Run.embed` return."""

import csv
import dataclasses
import functools
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from tfloop.analysis.evaluation import Evaluation
from tfloop.analysis.scores import Scores
from tfloop.metrics.ranking import row_blocks
from tfloop.storage import files
from tfloop.storage.text import csv_text


class EvaluationResult(dict[str, float]):
    """The figures by name, with intervals as `NAME_low` and `NAME_high`."""

    def __init__(
        self,
        figures: Mapping[str, float],
        assessment: Evaluation | None,
        scored_on: str,
        weights: Mapping[str, Any],
    ) -> None:
        super().__init__(figures)
        self.assessment, self.scored_on, self.best = assessment, scored_on, weights

    def __reduce__(self) -> Any:
        return dict, (dict(self),)  # The scores behind it may lie in a temporary file.

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """For each class its `class`, `support`, figures and, if one was tuned, `threshold`."""
        return self.assessment.per_class if self.assessment else []


@dataclasses.dataclass(repr=False)
class Predictions:
    """A row for each clip, in input order; or with `per_window`, for each window.

    Attributes:
        ids: A record's id, a file's path, or else the row's number.
        class_names: The columns of `scores`.
        labels: With `with_labels`, the truth, in the shape of `scores`; NaN where unknown.
        spans: With `per_window`, each row's start and end: in seconds if the rate is known.
    """

    ids: list[str]
    class_names: list[str]
    spans: np.ndarray | None
    _span_names: tuple[str, ...]
    _rows: Any  # A `DiskMatrix`, or the outputs as they are if they are no matrix.
    _truth: Callable[[int], np.ndarray] | None = None  # A row's labels.
    _regression: bool = False
    _more: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)  # Columns.

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        return np.array(list(map(self._truth, range(len(self.ids))))) if self._truth else None

    @functools.cached_property
    def scores(self) -> Any:
        """float64 [rows, classes] of probabilities; for a task without classes, its outputs."""
        return self._rows[:] if self.class_names else self._rows

    def __repr__(self) -> str:
        return f"<Predictions: {len(self.ids):,} rows of {len(self.class_names):,} scores>"

    def write_csv(
        self, file: IO[str], top_k: int | None = None, thresholds: np.ndarray | None = None
    ) -> int:
        """Writes what the predict command does. Returns how many rows hold NaN."""
        names, unscored = [csv_text(name) for name in self.class_names], 0
        ranked, writer = top_k or thresholds is not None, csv.writer(file, lineterminator="\n")
        truth = [f"{name}_truth" for name in names] if self._regression else ["truth"]
        before = ["id", *self._span_names, *self._more, *(truth if self._truth else ())]
        writer.writerow([*before, *(["rank", "label", "probability"] if ranked else names)])
        for number, row in enumerate(self.each_row()):
            key = [
                csv_text(self.ids[number]),
                *(() if self.spans is None else self.spans[number].tolist()),
                *(column[number] for column in self._more.values()),
                *(self._cells(self._truth(number)) if self._truth else ()),
            ]
            unscored += bool(np.isnan(row).any())
            # Python writes a float with just the digits that tell it from every other.
            if not ranked:
                writer.writerow([*key, *row.tolist()])
                continue
            top = np.argsort(-row, kind="stable")
            top = (top if thresholds is None else top[row[top] >= thresholds[top]])[:top_k]
            lines = [[*key, rank, names[c], float(row[c])] for rank, c in enumerate(top, 1)]
            writer.writerows(lines or [[*key, "", "", ""]])
        return unscored

    def _cells(self, labels: np.ndarray) -> list[str]:
        if self._regression:
            return ["" if np.isnan(value) else str(np.float32(value)) for value in labels]
        listed = np.flatnonzero(~(labels < 0.5))
        return [
            csv_text(
                ";".join(self.class_names[c] + "?" * bool(np.isnan(labels[c])) for c in listed)
            )
        ]

    def each_row(self) -> Iterator[np.ndarray]:
        for block in row_blocks(self._rows):
            yield from self._rows[block]


def predictions_of(scored: Scores, more: Mapping[str, Sequence[Any]]) -> Predictions:
    """With the true labels, and `more` columns."""
    labels = scored.labels[:]
    known = np.broadcast_to(True, labels.shape) if scored.known is None else scored.known[:]

    def truth(row: int) -> np.ndarray:
        return np.where(known[row], labels[row], np.nan)

    rows = list(scored.ids), list(scored.classes), None, (), scored.probabilities
    return Predictions(*rows, truth, scored.regression, more)


@dataclasses.dataclass(repr=False)
class Embeddings:
    """Its rows, `ids` and `spans` are those of `Predictions`."""

    ids: list[str]
    spans: np.ndarray | None
    _rows: Any  # A `DiskMatrix`.

    @functools.cached_property
    def embeddings(self) -> np.ndarray:
        """float32 [rows, width]."""
        return np.ascontiguousarray(self._rows[:])

    def __repr__(self) -> str:
        return f"<Embeddings: {len(self.ids):,} rows of {self._rows.shape[1]:,} values>"

    def write_npz(self, file: IO[bytes]) -> None:
        """Writes what the predict command does, without holding all rows in memory."""
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in (("ids", self.ids), ("spans", self.spans)):
                if array is not None:
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
            with archive.open("embeddings.npy", "w", force_zip64=True) as member:
                files.begin_array(member, self._rows.shape, np.float32)
                for block in row_blocks(self._rows):
                    member.write(self._rows[block].tobytes("C"))
