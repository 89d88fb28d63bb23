"""Reads the labels in a manifest's cells: names, lists of names, ticks or numbers.

A *tick* is a cell that says whether its column's class is present, such as 1, 0, "yes" or "x".
"""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tfloop.corpus.clip import Target
from tfloop.corpus.manifests.table import Row, Table, error_at
from tfloop.corpus.names import sorted_names, tidy
from tfloop.errors import listing, log

_PRESENT_TICKS = {"1", "true", "yes", "x"}
_ABSENT_TICKS = {"0", "false", "no", ""}
_UNKNOWN_TICKS = {"-1", "?", "na", "n/a", "nan"}
_TICKS = _PRESENT_TICKS | _ABSENT_TICKS | _UNKNOWN_TICKS
# What spreadsheets and scripts write where there is no value.
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "-", "?", "#ref!", "#value!", "#name?"}

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_MOST_NUMERIC_CLASSES = 20  # Up to this many distinct numbers are taken for classes.

_SEPARATORS_BY_NAME = {"none": "", "space": " ", "comma": ","}
_UNAMBIGUOUS_SEPARATORS = ";|"
_LIST_OF_OBJECTS = '["{'  # That is how a JSON list of objects begins, once it is in a cell.


class RowLabels(NamedTuple):
    """One manifest row's present classes, unknown classes and regression targets."""

    labels: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()


def read(
    table: Table, columns: Sequence[int], *, separator: str | None, regression: bool | None
) -> tuple[list[RowLabels], list[str]]:
    """Returns the labels of each row, and messages that tell the user how they were read.

    Args:
        table: The manifest.
        columns: The indices of the columns that hold labels.
        separator: The value of --label_separator, or None to guess it.
        regression: Whether the labels are numbers to predict, or None to guess it.
    """
    names = [tidy(table.header[index]) for index in columns]
    rows = [Row(line, [cells[index] for index in columns]) for line, cells in table.rows]
    distinct_cells = {cell for row in rows for cell in row.cells}

    if regression is None and not table.kind.marks_events:
        regression = _look_like_measurements(distinct_cells)
    if regression:
        note = "Labels: numbers, for a regression. --noregression takes them for classes."
        return [_read_targets(row, names) for row in rows], [note]
    if len(columns) > 1 and are_ticks(distinct_cells):
        return _read_ticks(rows, names, distinct_cells), ["Labels: each label column is a class."]

    lists = _parse_lists(distinct_cells)
    _refuse_objects(rows)
    plain_cells = distinct_cells - lists.keys()
    if not plain_cells and _are_tick_lists(lists.values()):
        return _read_tick_lists(rows, lists), ["Labels: each place in a list is a class, from 0."]

    if separator is None:
        separator = _guess_separator(rows, plain_cells, one_label_per_row=table.kind.marks_events)
    separator = _SEPARATORS_BY_NAME.get(separator.lower(), separator)
    notes = []
    if separator:
        notes.append(f"Labels: separated at {separator!r}.")
    for cell in plain_cells:
        lists[cell] = cell.split(separator) if separator else [cell]
    return _read_names(rows, lists), notes


def without_point_zero(text: str) -> str:
    """Returns "3" for "3.0". Integers are often saved as floats if their column has a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def are_ticks(cells: Iterable[str]) -> bool:
    """Tells whether every cell means present, absent or unknown, as "1", "no" and "?" do."""
    return all(_as_tick(cell) in _TICKS for cell in set(cells))


def _as_tick(cell: str) -> str:
    """Normalizes a cell for comparing: "Yes" becomes "yes", and "1.0" becomes "1"."""
    return without_point_zero(cell.casefold())


def _read_ticks(
    rows: Sequence[Row], classes: Sequence[str], distinct_cells: set[str]
) -> list[RowLabels]:
    """Returns the labels of rows that have one cell for each class, such as "1", "no" or "?"."""
    present_cells = {cell for cell in distinct_cells if _as_tick(cell) in _PRESENT_TICKS}
    unknown_cells = {cell for cell in distinct_cells if _as_tick(cell) in _UNKNOWN_TICKS}
    result = []
    for row in rows:
        present = [name for name, cell in zip(classes, row.cells) if cell in present_cells]
        unknown = []
        if unknown_cells:
            unknown = [name for name, cell in zip(classes, row.cells) if cell in unknown_cells]
        result.append(RowLabels(labels=tuple(present), unknown=tuple(unknown)))
    return result


def _is_missing(text: str) -> bool:
    return not text or text.casefold() in _MISSING


def _look_like_measurements(distinct_cells: set[str]) -> bool:
    """Tells whether the cells look like a regression's targets, and not like numbered classes.

    They do if all filled cells are numbers, more than 20 differ, and some are not whole.
    """
    values = set()
    for cell in distinct_cells:
        text = cell.strip()
        if _is_missing(text):
            continue
        if "," in text or not _NUMBER.fullmatch(text):  # A comma may separate two classes.
            return False
        values.add(float(text))
    return len(values) > _MOST_NUMERIC_CLASSES and any(value % 1 for value in values)


def _read_targets(row: Row, names: Sequence[str]) -> RowLabels:
    """Parses a row's cells as the regression targets `names`. A missing value becomes None."""
    targets = []
    for name, cell in zip(names, row.cells):
        text = cell.strip()
        if _is_missing(text):
            targets.append(Target(name, None))
        elif _NUMBER.fullmatch(text):
            targets.append(Target(name, float(text.replace(",", "."))))
        else:
            raise error_at(row.line, f"{text!r} is no number, which --regression needs.")
    return RowLabels(targets=tuple(targets))


def _parse_lists(cells: Iterable[str]) -> dict[str, list[str]]:
    """Maps each cell that holds a Python or JSON list to its items, and omits the other cells."""
    lists = {}
    for cell in cells:
        if not re.fullmatch(r"\[.*\]", cell):
            continue
        try:
            items = ast.literal_eval(cell)
        except (ValueError, SyntaxError):
            continue
        lists[cell] = [str(item) for item in items]
    return lists


def _refuse_objects(rows: Sequence[Row]) -> None:
    """Raises an InputError if a row's labels are a JSON list of objects, and not of names."""
    for row in rows:
        if _LIST_OF_OBJECTS in "".join(row.cells):
            raise error_at(row.line, "labels must be names, not objects. Give each event a row.")


def _are_tick_lists(lists: Iterable[list[str]]) -> bool:
    """Tells whether the lists are multi-hot vectors of one length, such as [0, 1, 0].

    Read as lists of class numbers, they could only name the classes 0 and 1, which is unlikely.
    """
    lengths = set()
    values: set[str] = set()
    for items in lists:
        lengths.add(len(items))
        values.update(without_point_zero(item) for item in items)
    return len(lengths) == 1 and min(lengths) > 1 and values == {"0", "1"}


def _read_tick_lists(rows: Sequence[Row], lists: Mapping[str, list[str]]) -> list[RowLabels]:
    """Returns the labels of rows whose first cell is a multi-hot vector, such as [0, 1, 0].

    A class is named by its index in the vector. `lists` maps each cell to its parsed items.
    """
    labels_of_cell = {}
    for cell, items in lists.items():
        indices = [index for index, item in enumerate(items) if without_point_zero(item) == "1"]
        labels_of_cell[cell] = RowLabels(labels=tuple(str(index) for index in indices))
    return [labels_of_cell[row.cells[0]] for row in rows]


def _read_names(rows: Sequence[Row], raw_names_of_cell: Mapping[str, list[str]]) -> list[RowLabels]:
    """Returns the labels of rows whose cells hold class names.

    `raw_names_of_cell` maps each cell to the names in it, such as "dog; cat" to ["dog", " cat"].
    """
    names_of_cell = {}
    for cell, raw_names in raw_names_of_cell.items():
        names_of_cell[cell] = {without_point_zero(tidy(name)) for name in raw_names} - {""}

    classes = {name for names in names_of_cell.values() for name in names}
    doubtful = sorted_names(name for name in classes if _is_missing(name))
    if doubtful:
        log.warning(f"Taken as classes: {listing(doubtful)}. For no label, leave the cell empty.")

    result = []
    for row in rows:
        row_names = {name for cell in row.cells for name in names_of_cell[cell]}
        result.append(RowLabels(labels=tuple(row_names)))
    return result


def _guess_separator(rows: Sequence[Row], cells: set[str], *, one_label_per_row: bool) -> str:
    """Returns the character that separates the labels within a cell, or "" if none does.

    Args:
        rows: The label cells of all rows, for the error's line number.
        cells: The distinct cells that are not written as lists.
        one_label_per_row: Whether this kind of table normally has one label in each row. An
            ambiguous comma is then taken as part of a class's name.

    Raises:
        InputError: If both ";" and "|" occur, or if it is unclear whether a comma separates labels.
    """
    separators = [char for char in _UNAMBIGUOUS_SEPARATORS if any(char in cell for cell in cells)]
    if len(separators) == 1:
        return separators[0]
    if separators:
        _raise_ambiguous_separator(rows, doubtful_cells=cells, separators=separators)

    with_comma = {cell for cell in cells if "," in cell}
    if not with_comma:
        return ""
    # 'dog,cat' is two labels if both also stand alone; 'Chicken, rooster' may be one.
    standing_alone = {tidy(cell) for cell in cells - with_comma}
    doubtful = set()
    for cell in with_comma:
        if any(tidy(part) not in standing_alone for part in cell.split(",")):
            doubtful.add(cell)
    if not doubtful:
        return ","
    if not one_label_per_row:
        _raise_ambiguous_separator(rows, doubtful_cells=doubtful, separators=[","])
    return ""


def _raise_ambiguous_separator(
    rows: Sequence[Row], doubtful_cells: set[str], separators: list[str]
) -> None:
    """Raises an InputError about the first of `doubtful_cells` that holds one of `separators`."""
    for row in rows:
        for cell in row.cells:
            found = [separator for separator in separators if separator in cell]
            if cell in doubtful_cells and found:
                raise error_at(
                    row.line,
                    f"{cell!r} could be one label or several. Give "
                    f"--label_separator='{found[0]}' to separate labels there, or "
                    "--label_separator=none to keep each cell whole.",
                )
