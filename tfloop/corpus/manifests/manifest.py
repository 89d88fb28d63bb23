"""Reads manifests, and turns their rows into clips."""

import dataclasses
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence

from tfloop.corpus.clip import Clip, Target
from tfloop.corpus.manifests import (
    columns,
    events,
    label_cells,
    manifest_files,
    row_splits,
    score_tables,
    time_columns,
    times,
    unused_columns,
)
from tfloop.corpus.manifests.cells import presence
from tfloop.corpus.manifests.cells.row_labels import RowLabels
from tfloop.corpus.manifests.file_finder import Finders
from tfloop.corpus.manifests.table import PLAIN, RECORDING_COLUMN, Table, error_at, joined
from tfloop.corpus.names import printable, sorted_names
from tfloop.corpus.settings import ManifestSettings
from tfloop.errors import InputError


def read(
    patterns: str | Sequence[str],
    settings: ManifestSettings,
    negatives: bool = False,
    *,
    detection: bool = False,
) -> tuple[list[Clip], list[str]]:
    """Returns the clips of the manifests, and messages that tell the user how they were read.

    Args:
        patterns: The manifests' files, folders or globs.
        settings: The user's flags on where the recordings are and what the columns mean.
        negatives: Whether to keep the recordings whose annotation tables list no event.
        detection: Whether every row with times is an event. Tables with and without times may
            then be read together.
    """
    if settings.audio_dir and not os.path.isdir(settings.audio_dir):
        raise InputError(f"--audio_dir={settings.audio_dir} is not a folder.")
    finders = Finders(settings.audio_dir)
    tables = manifest_files.read(patterns, settings, finders, mixed=detection)
    if settings.soft_labels:
        tables = [score_tables.as_manifest(table) for table in tables]
    # Clips are named by their paths from here, so that no two recordings have the same name.
    roots = [os.path.abspath(finders.root(table.path)) for table in tables]
    data_folder = os.path.commonpath(roots)
    clips = []
    notes = []
    kinds_of_tables = events.for_detection(tables, settings) if detection else [tables]
    for alike in kinds_of_tables:
        more_clips, more_notes = _read_alike(alike, settings, finders, data_folder, negatives)
        clips += more_clips
        notes += more_notes
    if detection:
        clips, event_notes = events.usable(clips, negatives=True)
        notes += event_notes
    _refuse_divided_recordings(clips)
    clips = _merge_rows(clips)
    if settings.soft_labels:
        clips = score_tables.with_likely_classes(clips)
    return clips, notes


def _read_alike(
    tables: Sequence[Table],
    settings: ManifestSettings,
    finders: Finders,
    data_folder: str,
    negatives: bool,
) -> tuple[list[Clip], list[str]]:
    """Returns a clip for each row of some tables of one kind, and messages for the user."""
    table = events.as_dcase_table(joined(tables))
    used_columns = columns.choose(table, settings)
    columns.require_in_each(tables, table, used_columns)

    labels, label_notes = _read_labels(table, used_columns, settings)
    splits, split_notes = row_splits.read(table, tables, used_columns.split, settings)
    group_column, group_notes = row_splits.group_column(
        table, settings, used_columns.labels, splits
    )
    used_columns = dataclasses.replace(used_columns, group=group_column)

    clips = _clip_of_each_row(table, used_columns, labels, splits, finders, data_folder)
    if time_columns.is_guessed_onset(table, used_columns.times, settings):
        clips = [dataclasses.replace(clip, span_is_guessed=True) for clip in clips]
    if table.kind.marks_events and not table.kind.is_for_detection:
        keeps_quiet = negatives or table.kind.lists_quiet_recordings
        clips, event_notes = events.usable(clips, negatives=keeps_quiet)
        label_notes += event_notes

    unused_columns.warn(table, used_columns)
    notes = _describe_files(tables)
    notes.append(columns.describe(table, used_columns))
    notes += times.describe_units(table, used_columns.times)
    notes += table.notes + label_notes + split_notes + group_notes
    return clips, notes


def _read_labels(
    table: Table, used_columns: columns.Columns, settings: ManifestSettings
) -> tuple[list[RowLabels], list[str]]:
    """Returns the labels of each row, and messages for the user."""
    if settings.soft_labels:
        return label_cells.read_probabilities(table, used_columns.labels)
    labels, notes = label_cells.read(
        table,
        used_columns.labels,
        separator=settings.label_separator,
        regression=settings.regression,
    )
    if used_columns.presence is not None:
        labels = presence.apply(labels, table.column(used_columns.presence))
    return labels, notes


def _describe_files(tables: Sequence[Table]) -> list[str]:
    """Returns a note on the number and kind of the manifests, unless there is one plain table."""
    kind = tables[0].kind
    if len(tables) > 1:
        return [f"Manifest: {len(tables):,} files, each {kind.name}."]
    if kind.name != PLAIN.name:
        return [f"Manifest: {kind.name}."]
    return []


def _clip_of_each_row(
    table: Table,
    used_columns: columns.Columns,
    labels: Sequence[RowLabels],
    splits: Sequence[str],
    finders: Finders,
    data_folder: str,
) -> list[Clip]:
    """Finds each row's recording and times, and makes a clip of them with its labels and split."""
    paths = _recording_of_each_row(table, used_columns.path, finders)
    spans = times.read(table, used_columns.times, paths)
    groups = row_splits.groups_of_rows(table.column(used_columns.group))
    folds = table.column(used_columns.fold)

    clips = []
    for index, (row, path) in enumerate(zip(table.rows, paths)):
        name = os.path.relpath(path, data_folder).replace(os.sep, "/")
        clip = Clip(
            path=path,
            name=printable(name),
            labels=labels[index].labels,
            split=splits[index],
            span=spans[index],
            line=row.line,
            fold=row_splits.comparable(folds[index]),
            targets=labels[index].targets,
            unknown=labels[index].unknown,
            absent=labels[index].absent,
            complete=labels[index].complete,
            nothing_known=labels[index].nothing_known,
            tag_columns=labels[index].tag_columns,
            probabilities=labels[index].probabilities,
            slack=times.slack(table, used_columns.times, spans[index]),
        )
        clips.append(clip.with_groups(groups[index]))
    return clips


def _recording_of_each_row(table: Table, column: int, finders: Finders) -> list[str]:
    """Returns the path of each row's recording, which does not exist if none was found."""
    paths = []
    for line, cells in table.rows:
        if not cells[column]:
            raise error_at(line, "the row has no path. Fill it in, or delete the row.")
        paths.append((line.file, cells[column]))
    if table.header[column] == RECORDING_COLUMN:  # These have been searched for already.
        return [finders.for_paths_in(manifest).as_written(path) for manifest, path in paths]
    return finders.find_all(paths)


def _refuse_divided_recordings(clips: Sequence[Clip]) -> None:
    """Raises an InputError if segments of one recording are in different splits."""
    first_of_recording: dict[str, Clip] = {}
    for clip in clips:
        first = first_of_recording.setdefault(clip.name, clip)
        if first.split != clip.split and (clip.span or first.span):
            assert clip.line
            raise error_at(
                clip.line,
                f"{clip.name} is in {clip.split} here, but in {first.split} on line {first.line}. "
                "Segments of one recording sound alike, so put them all in one split.",
            )


def _merge_rows(clips: Sequence[Clip]) -> list[Clip]:
    """Merges the clips that have the same recording, span and split into one clip each."""
    rows_by_audio = defaultdict(list)
    for clip in clips:
        rows_by_audio[clip.name, clip.span, clip.split].append(clip)
    classes = {label for clip in clips for label in clip.labels}
    return [_merged(rows, classes) for rows in rows_by_audio.values()]


def _merged(rows: Sequence[Clip], classes: set[str]) -> Clip:
    """Merges clips of the same audio into one, with all their labels or their mean values.

    A class is present if any row says so. It stays unknown only if no row says either that or that
    it is absent. `classes` are those of the whole manifest.
    """
    first = rows[0].with_groups(group for row in rows for group in row.groups)
    informed = [row for row in rows if not row.is_unlabelled(classes)] or rows
    labels = {label for row in rows for label in row.labels}
    absent = {name for row in rows for name in row.absent} - labels
    unknown = {name for row in informed for name in row.unknown} - labels - absent
    for row in informed:
        if row.complete:
            unknown.intersection_update(row.unknown)
    targets = []
    for index in range(len(first.targets)):
        targets.append(_mean_target([row.targets[index] for row in rows]))
    probabilities_by_class = zip(*(row.probabilities for row in rows))
    return dataclasses.replace(
        first,
        labels=tuple(sorted_names(labels)),
        unknown=tuple(sorted(unknown)),
        absent=tuple(sorted(absent)),
        complete=any(row.complete for row in rows),
        nothing_known=all(row.nothing_known for row in rows),
        targets=tuple(targets),
        probabilities=tuple(map(statistics.fmean, probabilities_by_class)),
    )


def _mean_target(ratings: Sequence[Target]) -> Target:
    """Returns the mean of the known values of one target, which is unknown if they all are."""
    known = [rating.value for rating in ratings if rating.value is not None]
    if not known:
        return ratings[0]
    return Target(ratings[0].name, statistics.fmean(known))
