"""What is particular to a table of a model's scores, such as the one that `predict` writes."""

import dataclasses
import re
from collections.abc import Collection, Sequence

from tfloop.corpus.clip import Clip
from tfloop.corpus.manifests.cells import numbers, probabilities
from tfloop.corpus.manifests.table import Row, Table, heading
from tfloop.data import grouping
from tfloop.errors import InputError
from tfloop.storage.text import unescape_formula

_ID_COLUMN = "id"
# A column of one of these names is a class only if it holds fractions, as spoken words may be.
_OTHER_ROLES = re.compile(r"id|index|unnamed\d+|truth|label|split|fold|group|speaker|artist")
_TIME_COLUMNS = ("start", "end")
# The names under which the times in ids are added to a table. No class is called so.
_START_OF_SEGMENT = "(the start in the id)"
_END_OF_SEGMENT = "(the end in the id)"


def as_manifest(table: Table) -> Table:
    """Returns the table with what `predict` has done to its ids and its class names undone."""
    if table.find("rank") is not None and table.find("probability") is not None:
        raise InputError(
            f"{table.path} lists only each clip's best classes, but --soft_labels needs a column "
            "for every class. Run predict without --top_k and --thresholded."
        )
    header = [unescape_formula(name) for name in table.header]
    table = dataclasses.replace(table, header=header)
    headings = [heading(name) for name in header]
    if _ID_COLUMN not in headings:
        return table
    return _with_ids_as_paths(table, headings.index(_ID_COLUMN))


def class_columns(table: Table, path_column: int, flag_values: Collection[str]) -> list[int]:
    """Returns the indices of the columns of probabilities. Raises InputError if there is none.

    Args:
        table: The table.
        path_column: The index of its column of paths.
        flag_values: The columns that flags name for other purposes.
    """
    other_names = {*flag_values, *table.roles.values(), "duration"}
    taken = {heading(name) for name in other_names}
    if _has_times(table):
        taken.update(_TIME_COLUMNS)
    columns = []
    for index, name in enumerate(table.header):
        if name and index != path_column and heading(name) not in taken and _is_class(table, index):
            columns.append(index)
    if not columns:
        raise InputError(
            f"{table.path} has no column of probabilities, and --soft_labels needs one for each "
            "class."
        )
    if len(columns) == 1 and table.find("label") not in (None, *columns):
        raise InputError(
            f"{table.path} has a column of labels beside {table.header[columns[0]]!r}, but "
            "--soft_labels needs a column for each class. If that is the only class, give it as "
            "--label_column."
        )
    return columns


def with_likely_classes(clips: Sequence[Clip]) -> list[Clip]:
    """Returns the clips with `labels`. Probabilities of exclusive classes then add up to one."""
    exclusive = probabilities.are_exclusive([clip.probabilities for clip in clips])
    result = []
    for clip in clips:
        total = sum(clip.probabilities) if exclusive else 1.0
        values = tuple(value / total for value in clip.probabilities)
        columns = probabilities.likely_columns(values, exclusive=exclusive)
        labels = tuple(clip.tag_columns[column] for column in columns)
        result.append(dataclasses.replace(clip, labels=labels, probabilities=values))
    return result


def _is_class(table: Table, column: int) -> bool:
    """Tells whether a column is meant for probabilities. A few bad cells are refused later."""
    cells = table.column(column)
    if _OTHER_ROLES.fullmatch(heading(table.header[column])):
        are_probabilities = all(probabilities.parse(cell) is not None for cell in cells)
        return are_probabilities and any(numbers.is_fraction(cell) for cell in cells)
    filled = [cell for cell in cells if cell]
    return 2 * sum(numbers.parse(cell) is not None for cell in filled) > len(filled)


def _has_times(table: Table) -> bool:
    """Tells whether the columns "start" and "end" are times, and not two classes.

    They are if every end is after its start.
    """
    start, end = table.find_each(_TIME_COLUMNS)
    if start is None or end is None:
        return False
    for start_cell, end_cell in zip(table.column(start), table.column(end)):
        first = probabilities.parse(start_cell)
        second = probabilities.parse(end_cell)
        if first is not None and second is not None and second <= first:
            return False
    return True


def _with_ids_as_paths(table: Table, id_column: int) -> Table:
    """Turns ids such as "a.wav@1.5-3" into paths, and puts their times into two new columns."""
    ids = [unescape_formula(cell) for cell in table.column(id_column)]
    has_segments = any(grouping.recording_of(clip_id) != clip_id for clip_id in ids)
    if has_segments and _has_times(table):
        raise InputError(
            f"{table.path} has windows of segments, whose times count from the segments' starts. "
            "Run predict --per_window on the recordings, and not on their shards."
        )
    rows = []
    for (line, cells), clip_id in zip(table.rows, ids):
        new_cells = list(cells)
        new_cells[id_column] = grouping.recording_of(clip_id)
        if has_segments:
            new_cells += grouping.times_in(clip_id)
        rows.append(Row(line, new_cells))
    if not has_segments:
        return dataclasses.replace(table, rows=rows)
    header = [*table.header, _START_OF_SEGMENT, _END_OF_SEGMENT]
    roles = {**table.roles, "start": _START_OF_SEGMENT, "end": _END_OF_SEGMENT}
    return dataclasses.replace(table, header=header, rows=rows, roles=roles)
