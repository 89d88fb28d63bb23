"""Decides which column of a manifest means what, and tells the user."""

import dataclasses
import statistics
from collections.abc import Sequence

from tfloop.audio_files.formats import named_as_audio
from tfloop.corpus.manifests import column_names, score_tables, tag_columns, time_columns
from tfloop.corpus.manifests.cells import marks
from tfloop.corpus.manifests.table import RECORDING_COLUMN, Table
from tfloop.corpus.manifests.time_columns import TimeColumns
from tfloop.corpus.settings import ManifestSettings
from tfloop.errors import InputError, listing

_LEAST_SHARE_OF_PATHS = 0.5
_FIRST_ROWS = 3
_MOST_NAMES_LISTED = 3


@dataclasses.dataclass(frozen=True)
class Columns:
    """The indices of a manifest's columns, by what they hold. None means that there is none."""

    path: int
    labels: list[int]
    split: int | None
    fold: int | None
    times: TimeColumns
    presence: int | None
    group: int | None = None


def choose(table: Table, settings: ManifestSettings) -> Columns:
    """Finds the columns of paths, labels, splits, folds, times and presence.

    `group` is left None, because the choice of that column depends on the rows' splits.
    """
    path = _path_column(table, settings)
    labels = _label_columns(table, settings, path)
    return Columns(
        path=path,
        labels=labels,
        split=optional_column(table, "split", settings.split_column, labels),
        fold=optional_column(table, "fold", settings.fold_column, labels),
        times=time_columns.choose(table, settings, path, labels),
        presence=_presence_column(table, settings, labels),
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
    if role == "label" and not candidates:
        lookups = table.find_each(column_names.DCASE_LABELS)
        return next((index for index in lookups if index is not None), None)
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

    shares = [_share_of_recordings(table, index) for index in range(len(table.header))]
    highest = max(shares)
    # A few other cells, as in a row of totals, are refused later by their lines.
    if highest > _LEAST_SHARE_OF_PATHS and shares.count(highest) == 1:
        return shares.index(highest)
    return _require_role(table, "path")


def _share_of_recordings(table: Table, column: int) -> float:
    """Returns the share of a column's filled cells that have an audio suffix.

    It is 0 if the first rows have none, which spares reading each column of a wide table.
    """
    if not any(named_as_audio(row.cells[column]) for row in table.rows[:_FIRST_ROWS]):
        return 0
    return statistics.fmean(named_as_audio(cell) for cell in table.column(column) if cell)


def _label_columns(table: Table, settings: ManifestSettings, path_column: int) -> list[int]:
    """Returns the indices of the columns of labels, which may be one column for each class.

    The list is empty for an annotation table that has no labels.
    """
    if settings.label_column:
        return _named_columns(table, settings.label_column)
    if settings.soft_labels:
        return score_tables.class_columns(table, path_column, _named_for_other_roles(settings))
    if table.kind.find_label_column:
        name = table.kind.find_label_column(table)
        if not name:
            return []
        return [table.require(name, "label_column")]

    named = _column_by_name(table, "label")
    if named is not None and not marks.are_marks(table.column(named)):
        return [named]
    candidates = tag_columns.find(table, _names_of_other_roles(settings), path_column)
    if candidates.are_the_labels(table, named):
        tag_columns.warn_of_spoilt(table, candidates.tags)
        return candidates.tags
    if named is not None:
        return [named]
    if table.kind.has_header:
        tag_columns.refuse_if_in_doubt(table, candidates)
    return [_require_role(table, "label")]


def _names_of_other_roles(settings: ManifestSettings) -> list[str]:
    """Returns the columns of splits and folds, by any name, and the others that flags name."""
    split = settings.split_column or "split"
    fold = settings.fold_column or "fold"
    return [split, fold, *_named_for_other_roles(settings)]


def _named_for_other_roles(settings: ManifestSettings) -> list[str]:
    """Returns the columns that the user has named for splits, folds, groups and times."""
    flag_values = (
        settings.split_column,
        settings.fold_column,
        settings.group_column,
        settings.start_column,
        settings.end_column,
    )
    return [name for name in flag_values if name and not _is_turned_off(name)]


def _named_columns(table: Table, names: Sequence[str]) -> list[int]:
    """Returns the columns that --label_column means. Each value is one, or a range FIRST..LAST."""
    indices: list[int] = []
    for name, index in zip(names, table.find_each(names)):
        if ".." in name and name not in table.header:
            ends = [table.require(end, "label_column") for end in name.split("..", 1)]
            indices += range(min(ends), max(ends) + 1)
        else:
            indices.append(table.require(name, "label_column") if index is None else index)
    return list(dict.fromkeys(indices))


def _presence_column(
    table: Table, settings: ManifestSettings, label_columns: Sequence[int]
) -> int | None:
    """Returns the column of marks that says whether each row's label is present, or None."""
    if len(label_columns) != 1 or settings.regression or settings.soft_labels:
        return None
    for index in table.find_each(column_names.PRESENCE):
        cells = table.column(index)
        if index not in label_columns and any(cells) and marks.are_marks(cells):
            return index
    return None


def require_in_each(tables: Sequence[Table], joined: Table, columns: Columns) -> None:
    """Raises an InputError if a table lacks a path, label or start column that `joined` uses.

    `joined` holds the rows of all `tables`. If one lacked the labels, all of its clips would
    silently count as having no class.
    """
    if tables[0].kind.marks_events:
        return
    essential = {"path": [columns.path], "label": columns.labels}
    if columns.times.start is not None and not joined.kind.uses_offsets:
        essential["start"] = [columns.times.start]
    if columns.presence is not None:
        essential["presence"] = [columns.presence]
    for table in tables:
        for role, indices in essential.items():
            names = [joined.header[index] for index in indices]
            lacking = [name for name, index in zip(names, table.find_each(names)) if index is None]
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
    unused = [table.header[index] for index in unused_indices(table, columns)]
    if unused:
        note += f" Not used: {listing(unused)}."
    return note


def _indices_by_role(columns: Columns) -> dict[str, list[int]]:
    """Returns the indices of the used columns by what they hold, as in {"path": [0], ...}."""
    candidates: dict[str, Sequence[int | None]] = {
        "path": [columns.path],
        "label": columns.labels,
        "presence": [columns.presence],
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


def unused_indices(table: Table, columns: Columns) -> list[int]:
    """Returns the indices of the named columns that are used for nothing."""
    used = {index for indices in _indices_by_role(columns).values() for index in indices}
    return [index for index, name in enumerate(table.header) if name and index not in used]
