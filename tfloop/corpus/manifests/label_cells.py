"""Decides whether a manifest's label cells are numbers, marks or class names, and reads them."""

import dataclasses
from collections.abc import Sequence

from tfloop.corpus.manifests import column_names
from tfloop.corpus.manifests.cells import (
    class_names,
    lists,
    marks,
    numbers,
    probabilities,
    separators,
)
from tfloop.corpus.manifests.cells.marks import Mark
from tfloop.corpus.manifests.cells.row_labels import RowLabels
from tfloop.corpus.manifests.table import Row, Table
from tfloop.corpus.names import tidy

# In a single column, these marks may well be the classes, as of spoken words or of sentiments.
_MAY_BE_CLASSES = (
    {"0", "1", "-1"},
    {"yes", "no", "unknown", "maybe", "none"},
    {"true", "false"},
    {"positive", "negative", "unknown", "none"},
    {"pos", "neg"},
    {"present", "absent"},
)


def read(
    manifest: Table, columns: Sequence[int], *, separator: str | None, regression: bool | None
) -> tuple[list[RowLabels], list[str]]:
    """Returns the labels of each row, and messages that tell the user how they were read.

    Args:
        manifest: The manifest.
        columns: The indices of the columns that hold labels.
        separator: The value of --label_separator, or None to go by the cells.
        regression: Whether the labels are numbers to predict, or None to go by the cells.
    """
    table = _with_only(manifest, columns)
    cells = table.distinct_cells()

    if regression or (regression is None and _are_measurements(table, cells, separator)):
        note = "Labels: numbers, for a regression."
        if len(columns) == 1:
            note += " --noregression takes them for classes."
        return numbers.read_targets(table), [note]
    if marks.are_marks(cells) and (len(columns) > 1 or _is_one_class(table, cells)):
        return marks.read(table), ["Labels: each label column is a class."]

    names_of_cell = lists.parse(table)
    spread = lists.spread_multi_hot(table, names_of_cell)
    if spread:
        return marks.read(spread), ["Labels: each place in a list is a class, from 0."]

    plain_cells = cells - names_of_cell.keys()
    separator = separators.choose(table, plain_cells, separator)
    for cell in plain_cells:
        is_whole = not separator or cell.casefold() in numbers.PLACEHOLDERS
        names_of_cell[cell] = [cell] if is_whole else cell.split(separator)
    labels, notes = class_names.read(table, names_of_cell, numbers_are_classes=regression is False)
    if separator:
        notes.insert(0, f"Labels: separated at {separator!r}.")
    return labels, notes


def read_probabilities(
    manifest: Table, columns: Sequence[int]
) -> tuple[list[RowLabels], list[str]]:
    """Does as `read` does, for columns that each hold the probability of a class."""
    labels = probabilities.read(_with_only(manifest, columns))
    return labels, ["Labels: probabilities, so the clips are model-labelled."]


def _with_only(manifest: Table, columns: Sequence[int]) -> Table:
    """Returns a table of just these columns."""
    header = [tidy(manifest.header[index]) for index in columns]
    rows = [Row(line, [cells[index] for index in columns]) for line, cells in manifest.rows]
    return dataclasses.replace(manifest, header=header, rows=rows)


def _are_measurements(table: Table, cells: set[str], separator: str | None) -> bool:
    """Tells whether the cells are beyond doubt the targets of a regression."""
    if table.kind.marks_events or not numbers.are_measurements(cells):
        return False
    # "3,7" may also be two classes, which "1,200.5" cannot.
    with_comma = {cell for cell in cells if "," in cell and "." not in cell}
    if not with_comma:
        return True
    if separator is not None:
        return False
    if all(numbers.is_ambiguous(cell) for cell in with_comma) and any("." in c for c in cells):
        return True
    mostly_commas = 2 * len(with_comma) > len(cells)
    return table.decimal_commas and mostly_commas and bool(separators.doubtful_commas(cells))


def _is_one_class(table: Table, cells: set[str]) -> bool:
    """Tells whether a single column of marks stands for the class in its header, as 'dog' would.

    Otherwise its cells are the classes.
    """
    if not table.header or table.kind.marks_events or not table.kind.has_header:
        return False
    if column_names.suggests_labels(table.header[0]):
        return False
    if len(cells) < 2 or Mark.PRESENT not in marks.meanings(cells).values():
        return False
    spellings = {marks.spelling(cell) for cell in cells} - {""}
    return len(spellings) == 1 or not any(spellings <= words for words in _MAY_BE_CLASSES)
