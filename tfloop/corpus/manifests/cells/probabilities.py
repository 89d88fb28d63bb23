"""Reads cells that hold a model's probability for the class of their column."""

from collections.abc import Sequence

import numpy as np

from tfloop.corpus.manifests.cells import numbers
from tfloop.corpus.manifests.cells.row_labels import RowLabels
from tfloop.corpus.manifests.table import Table
from tfloop.errors import InputError
from tfloop.label_kinds import LIKELY

_HIGHEST = 1.001  # One, with room for rounding.
# Classes exclude each other if every row adds up to one within this, as rounded rows still do.
_SUM_TOLERANCE = 0.05


def read(table: Table) -> list[RowLabels]:
    """Returns the probabilities in a table that has a column for each class in its header."""
    classes = tuple(table.header)
    if len(set(classes)) < len(classes):
        twice = next(name for name in classes if classes.count(name) > 1)
        raise InputError(f"{table.path} has several columns named {twice!r}. Rename one.")
    value_of_cell = {cell: parse(cell) for cell in table.distinct_cells()}
    bad_cells = {cell for cell, value in value_of_cell.items() if value is None}
    if bad_cells:
        raise table.error_about(
            bad_cells,
            "is no probability from 0 to 1. Mend it or delete the row, or name the columns of the "
            "classes with --label_column.",
        )
    every_row = RowLabels(complete=True, tag_columns=classes)
    result = []
    for row in table.rows:
        values = tuple(value_of_cell[cell] or 0.0 for cell in row.cells)
        result.append(every_row._replace(probabilities=values))
    return result


def parse(cell: str) -> float | None:
    """Returns the probability in a cell, or None if it holds none."""
    value = numbers.parse(cell)
    if value is None or not 0 <= value <= _HIGHEST:
        return None
    return min(value, 1.0)


def are_exclusive(rows: Sequence[Sequence[float]]) -> bool:
    """Tells whether rows of probabilities are those of classes that exclude each other."""
    return len(rows[0]) > 1 and all(abs(sum(row) - 1) <= _SUM_TOLERANCE for row in rows)


def likely_columns(row: Sequence[float], *, exclusive: bool) -> list[int]:
    """Returns the places in a row of the classes that count as present."""
    if exclusive:
        return [int(np.argmax(row))]
    return [column for column, value in enumerate(row) if value >= LIKELY]
