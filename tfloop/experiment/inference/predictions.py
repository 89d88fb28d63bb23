"""What `Run.predict` and `Run.embed` return, and how each is written to a file."""

import csv
import dataclasses
import functools
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from tfloop.analysis.disk_matrix import DiskMatrix
from tfloop.analysis.scores import Scores
from tfloop.metrics.ranking import row_blocks
from tfloop.storage import stored_files
from tfloop.storage.text import escape_formula


@dataclasses.dataclass(frozen=True)
class RowInfo:
    """The ids, time spans and true labels that go with predictions. A row is a clip or a window.

    Attributes:
        ids: The name of each row's clip.
        spans: For windows, [rows, 2] of their starts and ends.
        span_names: The headings of those two columns.
        labels_of: A function from a row's index to its true labels, with NaN where one is unknown.
        more_columns: Extra CSV columns, such as "fold", by their headings.
    """

    ids: list[str]
    spans: np.ndarray | None = None
    span_names: tuple[str, ...] = ()
    labels_of: Callable[[int], np.ndarray] | None = None
    more_columns: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)


class Predictions:
    """A row of scores for each clip, in input order; or with `per_window`, for each window.

    Attributes:
        ids: A record's id, a file's path, or else the row's number.
        class_names: The columns of `scores`. It is empty unless the outputs are a matrix.
        spans: With `per_window`, each row's start and end: in seconds if the rate is known.
    """

    def __init__(
        self, rows: RowInfo, class_names: list[str], scores: Any, *, are_values: bool = False
    ) -> None:
        """`scores` may be a `DiskMatrix`. `are_values` is true for the values of a regression."""
        self.ids = rows.ids
        self.class_names = class_names
        self.spans = rows.spans
        self._rows = rows
        self._scores = scores
        self._are_values = are_values

    @functools.cached_property
    def scores(self) -> Any:
        """The probabilities, or a regression's values, as float64 [rows, classes].

        Outputs that are not a matrix keep their own structure, such as a dict of arrays.
        """
        if not self.class_names:
            return self._scores
        return self._scores[:]

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        """With `with_labels`, the true labels in the shape of `scores`, with NaN where unknown."""
        labels_of = self._rows.labels_of
        if labels_of is None:
            return None
        return np.array([labels_of(row) for row in range(len(self.ids))])

    def __repr__(self) -> str:
        return f"<Predictions: {len(self.ids):,} rows of {len(self.class_names):,} scores>"

    def each_row(self) -> Iterator[np.ndarray]:
        """Yields the rows of `scores`, without holding all of them in memory."""
        for block in row_blocks(self._scores):
            yield from self._scores[block]

    def write_csv(
        self, file: IO[str], top_k: int | None = None, thresholds: np.ndarray | None = None
    ) -> int:
        """Writes the table of the predict command, and returns how many rows hold NaN.

        Args:
            file: Where it goes.
            top_k: Writes only this many of the most probable classes, on a line each.
            thresholds: Writes only the classes that reach their thresholds, on a line each.
        """
        names = [escape_formula(name) for name in self.class_names]
        is_ranked = bool(top_k) or thresholds is not None
        score_headings = ["rank", "label", "probability"] if is_ranked else names
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*self._first_headings(names), *score_headings])
        rows_with_nan = 0
        for row, scores in enumerate(self.each_row()):
            rows_with_nan += bool(np.isnan(scores).any())
            first_cells = self._first_cells(row)
            if is_ranked:
                for cells in _ranked_cells(scores, names, top_k, thresholds):
                    writer.writerow([*first_cells, *cells])
            else:
                # Python writes a float with just the digits that tell it from every other.
                writer.writerow([*first_cells, *scores.tolist()])
        return rows_with_nan

    def _first_headings(self, names: list[str]) -> list[str]:
        """Returns the headings of the columns before the scores."""
        headings = ["id", *self._rows.span_names, *self._rows.more_columns]
        if not self._rows.labels_of:
            return headings
        if self._are_values:
            return headings + [f"{name}_truth" for name in names]
        return [*headings, "truth"]

    def _first_cells(self, row: int) -> list[object]:
        """Returns a row's cells before the scores."""
        cells: list[object] = [escape_formula(self.ids[row])]
        if self.spans is not None:
            cells += self.spans[row].tolist()
        cells += [column[row] for column in self._rows.more_columns.values()]
        if self._rows.labels_of:
            cells += self._label_cells(self._rows.labels_of(row))
        return cells

    def _label_cells(self, labels: np.ndarray) -> list[str]:
        """Returns the CSV cells for one row's true labels.

        A regression has a cell for each value. Otherwise one cell lists the classes that are
        present or unknown, as in "dog;cat?", where "?" means unknown.
        """
        if self._are_values:
            return ["" if np.isnan(value) else str(np.float32(value)) for value in labels]
        listed = []
        for column in np.flatnonzero(np.isnan(labels) | (labels >= 0.5)):
            suffix = "?" if np.isnan(labels[column]) else ""
            listed.append(self.class_names[column] + suffix)
        return [escape_formula(";".join(listed))]


def _ranked_cells(
    scores: np.ndarray, names: list[str], top_k: int | None, thresholds: np.ndarray | None
) -> list[list[object]]:
    """Returns `[rank, name, score]` for each of the `top_k` best classes that reach `thresholds`.

    A limit that is None does not apply. If no class remains, it returns one line of empty cells.
    """
    chosen = np.argsort(-scores, kind="stable")
    if thresholds is not None:
        chosen = chosen[scores[chosen] >= thresholds[chosen]]
    lines: list[list[object]] = []
    for rank, column in enumerate(chosen[:top_k], start=1):
        lines.append([rank, names[column], float(scores[column])])
    return lines or [["", "", ""]]


def from_scores(scores: Scores, more_columns: Mapping[str, Sequence[object]]) -> Predictions:
    """Converts labelled `Scores` to `Predictions`. `more_columns` are extra columns for the CSV."""
    labels = scores.labels[:]
    if scores.known is None:
        known = np.broadcast_to(True, labels.shape)
    else:
        known = scores.known[:]

    def labels_of(row: int) -> np.ndarray:
        return np.where(known[row], labels[row], np.nan)

    rows = RowInfo(list(scores.ids), labels_of=labels_of, more_columns=more_columns)
    are_values = not scores.kind.has_classes
    return Predictions(rows, list(scores.classes), scores.probabilities, are_values=are_values)


class Embeddings:
    """An embedding for each clip, in input order; or with `per_window`, for each window.

    Attributes:
        ids: A record's id, a file's path, or else the row's number.
        spans: With `per_window`, each row's start and end: in seconds if the rate is known.
    """

    def __init__(self, rows: RowInfo, matrix: DiskMatrix) -> None:
        self.ids = rows.ids
        self.spans = rows.spans
        self._matrix = matrix

    @functools.cached_property
    def embeddings(self) -> np.ndarray:
        """The embeddings, as float32 [rows, width]."""
        return np.ascontiguousarray(self._matrix[:])

    def __repr__(self) -> str:
        return f"<Embeddings: {len(self.ids):,} rows of {self._matrix.shape[1]:,} values>"

    def write_npz(self, file: IO[bytes]) -> None:
        """Writes the .npz file of the predict command, without holding all rows in memory."""
        small_arrays = {"ids": np.asarray(self.ids)}
        if self.spans is not None:
            small_arrays["spans"] = self.spans
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in small_arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
            with archive.open("embeddings.npy", "w", force_zip64=True) as member:
                stored_files.begin_array(member, self._matrix.shape, np.float32)
                for block in row_blocks(self._matrix):
                    member.write(self._matrix[block].tobytes("C"))
