"""Recognizes a manifest that has a column for each class, with marks such as 1 and 0."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tfloop.corpus.manifests import time_columns
from tfloop.corpus.manifests.cells import marks
from tfloop.corpus.manifests.cells.marks import Mark
from tfloop.corpus.manifests.table import Table, error_at, heading
from tfloop.errors import InputError, listing, log

# This many columns of 0 and 1 are taken for the labels, whatever other columns there are.
_MANY_TAGS = 10
_ID_NAME = re.compile(r"(\b|_)id$")
_NOT_A_LABELS_HEADING = re.compile(r"(id|index|speaker|artist|group|fold|start|end|duration)$")
_NO_MARK = "is no mark such as 1, 0 or '?'"


class Candidates(NamedTuple):
    """The indices of the columns that may hold a table's labels.

    Attributes:
        tags: The columns whose cells are all marks, so that each may stand for one class.
        others: The columns with other cells, which may be the names of classes.
    """

    tags: list[int]
    others: list[int]

    def are_the_labels(self, table: Table, named: int | None) -> bool:
        """Tells whether `tags` clearly hold the labels.

        `named` is the column of marks that is called 'label' or the like, if there is one. It may
        be just one of many tags.
        """
        if len(self.tags) >= _MANY_TAGS:
            return named is None or _is_marked_alike(table, named, self.tags)
        return named is None and len(self.tags) > 1 and not self.others


def find(table: Table, other_roles: Collection[str], path_column: int) -> Candidates:
    """Returns the columns that may hold labels. `other_roles` names some that do not."""
    taken = {heading(name) for name in other_roles}
    # Segments may all start at 0 or 1, but classes may also be called 'start' and 'stop'.
    times = [index for index, name in enumerate(table.header) if _is_named_as_time(name)]
    if not all(marks.are_marks(table.column(index)) for index in times):
        taken.update(heading(table.header[index]) for index in times)

    candidates = Candidates(tags=[], others=[])
    for index, name in enumerate(table.header):
        cells = table.column(index)
        if index == path_column or heading(name) in taken or not name or not any(cells):
            continue
        if marks.are_marks(cells) and not _ID_NAME.search(name.lower()):
            candidates.tags.append(index)
        elif not _NOT_A_LABELS_HEADING.search(heading(name)):
            candidates.others.append(index)
    return candidates


def warn_of_spoilt(table: Table, tags: Sequence[int]) -> None:
    """Warns of the columns that are no classes only because of a few odd cells."""
    for index in sorted(set(range(len(table.header))) - set(tags)):
        name = table.header[index]
        odd_cell = _spoiling_cell(table, index)
        if odd_cell and not _NOT_A_LABELS_HEADING.search(heading(name)):
            log.warning(
                f"The column {name!r} is not used as a class, since {odd_cell!r} {_NO_MARK}."
            )


def refuse_if_in_doubt(table: Table, candidates: Candidates) -> None:
    """Raises an InputError with the cause, if the table nearly has a column for each class."""
    spoilt = [index for index in candidates.others if _spoiling_cell(table, index)]
    if len(candidates.tags) + len(spoilt) < 2:
        return
    if spoilt:
        index = spoilt[0]
        odd_cell = _spoiling_cell(table, index)
        line = next(row.line for row in table.rows if row.cells[index] == odd_cell)
        raise error_at(
            line,
            f"{odd_cell!r} in the column {table.header[index]!r} {_NO_MARK}. Mend it or delete "
            "the row, or name the columns of the labels with --label_column.",
        )
    tags = [table.header[index] for index in candidates.tags]
    others = [table.header[index] for index in candidates.others]
    raise InputError(
        f"{table.path} has no column 'label'. If {listing(tags)} are its classes, give "
        f"--label_column={','.join(tags)}. Otherwise give that flag one of: {listing(others, 20)}."
    )


def _spoiling_cell(table: Table, column: int) -> str | None:
    """Returns the first cell that is no mark, if most of a column's filled cells are marks."""
    filled = [cell for cell in table.column(column) if cell]
    mark_of_cell = marks.meanings(filled)
    odd = [cell for cell in filled if cell not in mark_of_cell]
    if 0 < 2 * len(odd) < len(filled):
        return odd[0]
    return None


def _is_marked_alike(table: Table, column: int, tags: Sequence[int]) -> bool:
    """Tells whether a column says "present" in a way that the other columns of tags do too."""
    others = {cell for index in tags if index != column for cell in table.column(index)}
    mark_of_cell = marks.meanings(table.column(column))
    ticks = {marks.spelling(cell) for cell, mark in mark_of_cell.items() if mark is Mark.PRESENT}
    return ticks <= {marks.spelling(cell) for cell in others}


def _is_named_as_time(name: str) -> bool:
    return time_columns.is_called(name, f"{time_columns.START_NAMES}|{time_columns.END_NAMES}")
