"""Decides which column of a manifest means what, and tells the user."""

import dataclasses
import re
from collections.abc import Sequence

from tfloop.audio_files.formats import named_as_audio
from tfloop.corpus.manifests import column_names, score_tables, time_columns
from tfloop.corpus.manifests.cells import marks
from tfloop.corpus.manifests.cells.marks import Mark
from tfloop.corpus.manifests.table import RECORDING_COLUMN, Table, heading
from tfloop.corpus.manifests.time_columns import TimeColumns
from tfloop.corpus.settings import ManifestSettings
from tfloop.errors import InputError, listing, log

# This many columns of 0 and 1 are taken for the labels, whatever other columns there are.
_MANY_TAGS = 10
_ID_NAME = re.compile(r"(\b|_)id$")
_NOT_A_LABELS_HEADING = re.compile(r"(id|index|speaker|artist|group|fold|start|end|duration)$")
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
    tags = _tag_columns(table, settings, path_column)
    if named is None and len(tags) < 2:
        return [_require_role(table, "label")]
    # A column of 0 and 1 that is called 'label' or 'class' may be just one of many tags.
    if named is not None and (len(tags) < _MANY_TAGS or not _is_marked_alike(table, named, tags)):
        return [named]
    _warn_of_spoilt_tags(table, tags)
    return tags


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


def _is_marked_alike(table: Table, column: int, tags: Sequence[int]) -> bool:
    """Tells whether a column says "present" in a way that the other columns of tags do too."""
    others = {cell for index in tags if index != column for cell in table.column(index)}
    mark_of_cell = marks.meanings(table.column(column))
    ticks = {marks.spelling(cell) for cell, mark in mark_of_cell.items() if mark is Mark.PRESENT}
    return ticks <= {marks.spelling(cell) for cell in others}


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


def _tag_columns(table: Table, settings: ManifestSettings, path_column: int) -> list[int]:
    """Returns the indices of the columns whose marks say whether one class is present.

    The list is empty if there are fewer than ten and some other column could hold the labels.
    """
    names_with_other_roles = (
        settings.split_column or "split",
        settings.fold_column or "fold",
        *_named_for_other_roles(settings),
    )
    taken = {heading(name) for name in names_with_other_roles if name}
    # Segments may all start at 0 or 1, but classes may also be called 'start' and 'stop'.
    times = [index for index, name in enumerate(table.header) if _is_named_as_time(name)]
    if not all(marks.are_marks(table.column(index)) for index in times):
        taken.update(heading(table.header[index]) for index in times)

    tags = []
    other_may_hold_labels = False
    for index, name in enumerate(table.header):
        cells = table.column(index)
        if index == path_column or heading(name) in taken or not name or not any(cells):
            continue
        if marks.are_marks(cells) and not _ID_NAME.search(name.lower()):
            tags.append(index)
        elif not _NOT_A_LABELS_HEADING.search(heading(name)):
            other_may_hold_labels = True
    if other_may_hold_labels and len(tags) < _MANY_TAGS:
        return []
    return tags


def _is_named_as_time(name: str) -> bool:
    return time_columns.is_called(name, f"{time_columns.START_NAMES}|{time_columns.END_NAMES}")


def _warn_of_spoilt_tags(table: Table, tags: Sequence[int]) -> None:
    """Warns of the columns that are no classes only because of a few odd cells."""
    for index in sorted(set(range(len(table.header))) - set(tags)):
        filled = [cell for cell in table.column(index) if cell]
        mark_of_cell = marks.meanings(filled)
        odd = [cell for cell in filled if cell not in mark_of_cell]
        name = table.header[index]
        if 0 < 2 * len(odd) < len(filled) and not _NOT_A_LABELS_HEADING.search(heading(name)):
            log.warning(
                f"The column {name!r} is not used as a class, since {odd[0]!r} is "
                "no mark such as 1, 0 or '?'."
            )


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
