"""Decides which column of a manifest means what, and tells the user."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from tfloop.audio_files.formats import named_as_audio
from tfloop.corpus.manifests import column_names, label_cells
from tfloop.corpus.manifests.table import RECORDING_COLUMN, Table, heading
from tfloop.corpus.settings import ManifestSettings
from tfloop.errors import InputError, listing, log

# This many columns of 0 and 1 are taken for the labels, whatever other columns there are.
_MANY_TAGS = 10
_ID_NAME = re.compile(r"(\b|_)id$")
_NOT_A_LABELS_HEADING = re.compile(r"(id|index|speaker|artist|group|start|end|duration)$")
_MOST_NAMES_LISTED = 3


class TimeColumns(NamedTuple):
    """The indices of the columns that give segments. At most one of `end` and `duration` is set."""

    start: int | None = None
    end: int | None = None
    duration: int | None = None


@dataclasses.dataclass(frozen=True)
class Columns:
    """The indices of a manifest's columns, by what they hold. None means that there is none."""

    path: int
    labels: list[int]
    split: int | None
    fold: int | None
    times: TimeColumns
    group: int | None = None


def choose(table: Table, settings: ManifestSettings) -> Columns:
    """Finds the columns of paths, labels, splits, folds and times.

    `group` is left None, because the choice of that column depends on the rows' splits.
    """
    path = _path_column(table, settings)
    labels = _label_columns(table, settings, path)
    return Columns(
        path=path,
        labels=labels,
        split=optional_column(table, "split", settings.split_column, labels),
        fold=optional_column(table, "fold", settings.fold_column, labels),
        times=_time_columns(table, settings, labels),
    )


def optional_column(
    table: Table, role: str, flag_value: str | None, label_columns: Sequence[int]
) -> int | None:
    """Returns the index of a column that a table need not have, or None.

    Args:
        table: The table to look in.
        role: What the column holds, such as "split". It is also the column's usual name.
        flag_value: The column that the user named, "none" for no column, or None if not given.
        label_columns: The label columns' indices. One of these is returned only if `flag_value`
            names it, since a class may be called 'group' or 'start'.
    """
    if flag_value is None:
        index = table.find(table.roles.get(role, role))
        if index in label_columns:
            return None
        return index
    if _is_turned_off(flag_value):
        return None
    return table.require(flag_value, f"{role}_column")


def has_paths(table: Table, settings: ManifestSettings) -> bool:
    """Tells whether a table has a column of recordings."""
    try:
        _path_column(table, settings)
    except InputError:
        return False
    return True


def _is_turned_off(flag_value: str | None) -> bool:
    return flag_value is not None and flag_value.lower() == "none"


def _column_by_name(table: Table, role: str) -> int | None:
    """Returns the index of the "path" or "label" column, as `role` says, or None.

    That is the column that the table's reader chose, or that is called `role`, or else the only one
    that is called by a synonym, such as "filename".
    """
    index = table.find(table.roles.get(role, role))
    if index is not None:
        return index
    lookups = [table.find(synonym) for synonym in column_names.SYNONYMS[role]]
    candidates = [index for index in lookups if index is not None]
    if len(candidates) == 1:
        return candidates[0]
    return None


def _require_role(table: Table, role: str) -> int:
    """Returns the index of the column called `role`, such as "path".

    If there is none, it raises an InputError that tells the user to give --<role>_column.
    """
    if not table.kind.has_header:
        first_cells = enumerate(table.rows[0].cells, 1)
        choices = [f"{number} ({cell})" for number, cell in first_cells]
        raise InputError(
            f"{table.path} has no header, so give the number of its {role} column as "
            f"--{role}_column: {listing(choices)}."
        )
    return table.require(role, f"{role}_column")


def _path_column(table: Table, settings: ManifestSettings) -> int:
    """Returns the index of the column of paths, or raises an InputError.

    It is found by --path_column, by its name, or by the audio suffixes in its cells.
    """
    if settings.path_column is not None:
        return table.require(settings.path_column, "path_column")
    index = _column_by_name(table, "path")
    if index is not None:
        return index

    candidates = []
    for index, first_cell in enumerate(table.rows[0].cells):
        if not named_as_audio(first_cell):
            continue
        if all(named_as_audio(cell) for cell in table.column(index) if cell):
            candidates.append(index)
    if len(candidates) == 1:
        return candidates[0]
    return _require_role(table, "path")


def _label_columns(table: Table, settings: ManifestSettings, path_column: int) -> list[int]:
    """Returns the indices of the columns of labels, which may be one column for each class.

    The list is empty for an annotation table that has no labels.
    """
    if settings.label_column:
        return [index for name in settings.label_column for index in _named_columns(table, name)]
    if table.kind.find_label_column:
        name = table.kind.find_label_column(table)
        if not name:
            return []
        return [table.require(name, "label_column")]

    named = _column_by_name(table, "label")
    if named is not None and not label_cells.are_ticks(table.column(named)):
        return [named]
    tags = _tag_columns(table, settings, path_column)
    if named is None and len(tags) >= 2:
        return tags
    if named is None:
        return [_require_role(table, "label")]
    # A column of 0 and 1 that is called 'label' or 'class' may be just one of many tags.
    if len(tags) >= _MANY_TAGS:
        return tags
    return [named]


def _named_columns(table: Table, name: str) -> Sequence[int]:
    """Returns the columns that one value of --label_column means: one, or a range FIRST..LAST."""
    if ".." not in name or name in table.header:
        return [table.require(name, "label_column")]
    ends = [table.require(end, "label_column") for end in name.split("..", 1)]
    return range(min(ends), max(ends) + 1)


def _tag_columns(table: Table, settings: ManifestSettings, path_column: int) -> list[int]:
    """Returns the indices of the columns that each say whether one class is present, as 0 or 1.

    The list is empty if there are fewer than ten and some other column could hold the labels.
    """
    names_with_other_roles = (
        settings.split_column or "split",
        settings.fold_column or "fold",
        settings.group_column,
        settings.start_column,
        settings.end_column,
    )
    taken = {heading(name) for name in names_with_other_roles if name}

    tags = []
    other_may_hold_labels = False
    for index, name in enumerate(table.header):
        cells = table.column(index)
        if index == path_column or heading(name) in taken or not name or not any(cells):
            continue
        if label_cells.are_ticks(cells) and not _ID_NAME.search(name.lower()):
            tags.append(index)
        elif not _NOT_A_LABELS_HEADING.search(heading(name)):
            other_may_hold_labels = True
    if other_may_hold_labels and len(tags) < _MANY_TAGS:
        return []
    return tags


def _time_columns(
    table: Table, settings: ManifestSettings, label_columns: Sequence[int]
) -> TimeColumns:
    """Finds the columns of segment times. Raises if a start lacks an end, or the reverse."""
    if _is_turned_off(settings.start_column) or _is_turned_off(settings.end_column):
        return TimeColumns()
    uses_offsets = table.kind.uses_offsets
    start = optional_column(table, "start", settings.start_column, label_columns)
    end = optional_column(table, "end", settings.end_column, label_columns)
    # Beside an 'onset', 'offset' means the end.
    if uses_offsets and start is None and end is None and table.find("onset") is None:
        start = table.find("offset")

    if end is not None:
        if start is None:
            raise _half_a_segment(table, has="end", lacks="start")
        return TimeColumns(start=start, end=end)
    if start is None and not uses_offsets:  # A duration alone is the recording's.
        return TimeColumns()

    duration = optional_column(table, "duration", flag_value=None, label_columns=label_columns)
    if start is not None and duration is None:
        runs_to_the_end = uses_offsets and table.header[start] == "offset"
        if not runs_to_the_end:
            raise _half_a_segment(table, has="start", lacks="end")
    return TimeColumns(start=start, duration=duration)


def _half_a_segment(table: Table, *, has: str, lacks: str) -> InputError:
    return InputError(
        f"{table.path} has a column for the {has} of segments, but none for the {lacks}. Name "
        f"it with --{lacks}_column, or keep recordings whole with --start_column=none."
    )


def require_in_each(tables: Sequence[Table], joined: Table, columns: Columns) -> None:
    """Raises an InputError if a table lacks a path, label or start column that `joined` uses.

    `joined` holds the rows of all `tables`. If one lacked the labels, all of its clips would
    silently count as having no class.
    """
    if joined.kind.marks_events:
        return
    essential = {"path": [columns.path], "label": columns.labels}
    if columns.times.start is not None and not joined.kind.uses_offsets:
        essential["start"] = [columns.times.start]
    for table in tables:
        for role, indices in essential.items():
            names = [joined.header[index] for index in indices]
            lacking = [name for name in names if table.find(name) is None]
            if lacking:
                raise InputError(
                    f"{table.path} lacks the {role} column {listing(lacking)}, which another "
                    "manifest has. Give them the same header, or leave it out of --manifest."
                )


def describe(table: Table, columns: Columns) -> str:
    """Returns a note on which columns are used for what, and which are not used."""
    parts = []
    for role, indices in _indices_by_role(columns).items():
        names = [repr(table.header[index]) for index in indices]
        if len(names) > _MOST_NAMES_LISTED:
            parts.append(f"{role} from {len(names)} columns ({names[0]} to {names[-1]})")
        elif names and names != [repr(RECORDING_COLUMN)]:
            parts.append(f"{role} from {' and '.join(names)}")
    note = f"Columns: {', '.join(parts)}."
    unused = _unused_names(table, columns)
    if unused:
        note += f" Not used: {listing(unused)}."
    return note


def warn_of_unused(table: Table, columns: Columns) -> None:
    """Warns of unused columns whose names suggest splits, times or more labels.

    They would change the records, but their meaning is too uncertain to use them without a flag.
    """
    unused = _unused_names(table, columns)

    def warn_if_any_fits(pattern: str, flags: str) -> None:
        fitting = [name for name in unused if re.fullmatch(pattern, heading(name))]
        if fitting:
            log.warning(f"The column {fitting[0]!r} is not used. To use it, give {flags}.")

    if columns.split is None:
        warn_if_any_fits("splits|set|subset|partition", "--split_column")
    if columns.times == TimeColumns():
        warn_if_any_fits(
            "(start|begin|onset|offset)(time)?(ms)?", "--start_column and --end_column"
        )
    if len(columns.labels) < 2:
        warn_if_any_fits(r"(label|tag)\d+", "--label_column, which takes several")


def _indices_by_role(columns: Columns) -> dict[str, list[int]]:
    """Returns the indices of the used columns by what they hold, as in {"path": [0], ...}."""
    candidates: dict[str, Sequence[int | None]] = {
        "path": [columns.path],
        "label": columns.labels,
        "split": [columns.split],
        "group": [columns.group],
        "times": columns.times,
    }
    if columns.fold != columns.split:
        candidates["fold"] = [columns.fold]
    return {
        role: [index for index in indices if index is not None]
        for role, indices in candidates.items()
    }


def _unused_names(table: Table, columns: Columns) -> list[str]:
    used = {index for indices in _indices_by_role(columns).values() for index in indices}
    return [name for index, name in enumerate(table.header) if name and index not in used]
