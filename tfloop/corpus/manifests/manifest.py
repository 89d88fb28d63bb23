"""Clips from manifests: what their rows add up to."""

import dataclasses
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence

from tfloop.corpus.entries import Clip, describe_splits, natural, printable, splits_named, tidy
from tfloop.corpus.manifests import columns, label_cells, manifest_files, table, times
from tfloop.corpus.manifests.readers import annotations, audioset
from tfloop.corpus.manifests.table import Table
from tfloop.corpus.settings import ManifestSettings
from tfloop.errors import InputError, listing, log


def read(
    patterns: str | Sequence[str], source: ManifestSettings, negatives: bool = False
) -> tuple[list[Clip], list[str]]:
    """The clips of the manifests, and lines that say how they were understood."""
    if source.audio_dir and not os.path.isdir(source.audio_dir):
        raise InputError(f"--audio_dir={source.audio_dir} is not a folder.")
    finders = manifest_files.Finders(source.audio_dir)
    tables = manifest_files.read(patterns, source, finders)
    sheet = table.joined(tables)
    used = columns.choose(sheet, source)
    columns.require_in_each(tables, sheet, used)
    events = sheet.layout in annotations.LAYOUTS
    regression = bool(source.regression) if events else source.regression
    row_labels: list[tuple[str, ...]] = [()] * len(sheet.rows)
    if row_values := label_cells.numbers(sheet, used.label, regression):
        notes = ["Labels: numbers, for a regression. --noregression takes them for classes."]
    else:
        row_labels, notes = label_cells.read(sheet, used.label, source.label_separator)
    by_file = {} if source.split_column else manifest_files.splits_by_name(tables)
    row_splits, split_notes = _splits(sheet, used.split, source, by_file)
    used.group, group_notes = _group_column(sheet, source, used.label, row_splits)
    spans = times.read(sheet, used.start, used.end, used.duration)

    roots = {finders.root(each.path) for each in tables}
    top = os.path.commonpath([os.path.abspath(root) for root in roots])
    unknown = label_cells.unknown(sheet, [] if row_values else used.label)
    groups, folds, clips = sheet.column(used.group), sheet.column(used.fold), []
    for i, (line, cells) in enumerate(sheet.rows):
        if not cells[used.path]:
            raise sheet.error(line, "the row has no path. Fill it in, or delete the row.")
        found = finders.usual(line.file).find(cells[used.path])
        name = printable(os.path.relpath(found, top).replace(os.sep, "/"))
        span, values = spans[i], row_values[i] if row_values else ()
        more = _plain(folds[i]), values, unknown[i], _slack(sheet, used, span)
        clips.append(
            Clip(found, name, row_labels[i], row_splits[i], _plain(groups[i]), span, line, *more)
        )
    if events:
        clips, more_notes = _events(clips, negatives)
        notes += more_notes
    _keep_recordings_whole(sheet, clips)
    kind = f"{len(tables):,} files, each " * (len(tables) > 1) + (sheet.layout or "a plain table")
    layout = [f"Manifest: {kind}."] if sheet.layout or len(tables) > 1 else []
    understood = [*layout, columns.report(sheet, used), *sheet.notes, *notes]
    return _merge(clips), [*understood, *split_notes, *group_notes]


def _slack(sheet: Table, used: columns.Columns, span: tuple[float, float] | None) -> float | None:
    if sheet.layout == audioset.LAYOUT:  # Its times are in the video, but files often come cut.
        return 0.5
    if used.end is not None or not span or span[0]:
        return None
    return 1.0 if span[1] % 1 == 0 and used.start is None else 0.1  # A duration may be rounded.


def _events(clips: list[Clip], negatives: bool) -> tuple[list[Clip], list[str]]:
    """What an annotator marked, without what cannot become a clip."""
    notes = []
    if points := [clip.line for clip in clips if clip.span and clip.span[0] == clip.span[1]]:
        log.warning(f"Left out {len(points):,} mark(s) of no length: line {listing(points, 5)}.")
        clips = [clip for clip in clips if not clip.span or clip.span[0] < clip.span[1]]
    if not negatives and (quiet := [clip.name for clip in clips if not clip.span]):
        notes.append(f"No events in {listing(quiet, 3)}. --negatives would use them.")
        clips = [clip for clip in clips if clip.span]
    if not clips:
        raise InputError("The tables mark no stretch of a recording.")
    if not any(clip.labels or clip.values for clip in clips):
        notes.append("Labels: none is given, so each selection has the class 'event'.")
        clips = [dataclasses.replace(c, labels=("event",)) if c.span else c for c in clips]
    elif blank := [c.line for c in clips if c.span and not c.labels and not c.values]:
        log.warning(f"Selections with no label count as negatives: line {listing(blank, 5)}.")
    return clips, notes


def _plain(cell: str) -> str:
    return label_cells.whole(tidy(cell).casefold())


def _splits(
    sheet: Table, column: int | None, source: ManifestSettings, by_file: dict[str, str]
) -> tuple[list[str], list[str]]:
    written = zip(sheet.rows, sheet.column(column))
    cells = [_plain(cell or by_file.get(line.file, "")) for (line, _), cell in written]
    values, chosen = set(cells), dict[str, str]()
    for split, wanted in (("valid", source.valid_values), ("test", source.test_values)):
        for value in map(_plain, wanted):
            if column is None:
                raise InputError(
                    f"--{split}_values needs --split_column, one of: {listing(sheet.header, 20)}."
                )
            if value not in values:
                raise InputError(
                    f"--{split}_values: no row has {value!r} in the column "
                    f"{sheet.header[column]!r}, which holds {listing(natural(values))}."
                )
            if chosen.setdefault(value, split) != split:
                raise InputError(f"{value!r} is in both --valid_values and --test_values.")
    splits = splits_named(values) | chosen
    # Some manifests mark only the rows that are held out.
    rest = values if chosen else {""} if "train" not in splits.values() else set()
    splits = dict.fromkeys(rest & values, "train") | splits
    for (line, _), cell in zip(sheet.rows, cells):
        if cell not in splits and column is None:
            raise InputError(
                f"The other manifests are named after splits, but {line.file} is not. Rename it, "
                "give it a column 'split', or train on all with --split_column=none."
            )
        if cell not in splits:
            raise sheet.error(
                line,
                f"the split is {repr(cell) if cell else 'empty'}. Write train, valid or test, or "
                "say which values are held out with --valid_values and --test_values.",
            )
    notes = describe_splits(splits) if any(values) else []
    if by_file and column is None:
        pairs = [f"{file} is {splits[_plain(word)]}" for file, word in by_file.items()]
        notes = [f"Splits: by the manifests' names; {listing(pairs, 4)}."]
    return [splits[cell] for cell in cells], notes


def _group_column(
    sheet: Table, source: ManifestSettings, label: list[int], splits: list[str]
) -> tuple[int | None, list[str]]:
    if source.group_column or sheet.find("group") is not None:
        return columns.optional(sheet, "group", source.group_column, label), []
    for name in ("speaker", "speaker_id", "artist", "artist_id"):
        column = sheet.find(name)
        if column is None or column in label:
            continue
        pairs = {(_plain(cell), split) for cell, split in zip(sheet.column(column), splits) if cell}
        if len(pairs) == len(dict(pairs)):
            return column, []
        # Validation should resemble the test, and this test is on voices heard in training.
        return None, [
            f"Groups: none, as the manifest's own splits share a {name}. --group_column={name} "
            "keeps each out of either training or validation."
        ]
    return None, []


def _keep_recordings_whole(sheet: Table, clips: list[Clip]) -> None:
    first: dict[str, Clip] = {}
    for clip in clips:
        other = first.setdefault(clip.name, clip)
        if other.split != clip.split and (clip.span or other.span):
            assert clip.line
            raise sheet.error(
                clip.line,
                f"{clip.name} is in {clip.split} here, but in {other.split} on line {other.line}. "
                "Segments of one recording sound alike, so put them all in one split.",
            )


def _merge(clips: list[Clip]) -> list[Clip]:
    """One clip for all the rows on the same audio, with all their labels, or their mean values."""
    rows = defaultdict(list)
    for clip in clips:
        rows[clip.name, clip.span, clip.split].append(clip)
    return [
        dataclasses.replace(
            same[0],
            labels=tuple(natural(label for clip in same for label in clip.labels)),
            group=max(clip.group for clip in same),
            unknown=tuple(n for n in same[0].unknown if all(n in clip.unknown for clip in same)),
            values=tuple(_mean(column) for column in zip(*(clip.values for clip in same))),
        )
        for same in rows.values()
    ]


def _mean(ratings: tuple[tuple[str, float | None], ...]) -> tuple[str, float | None]:
    given = [value for _, value in ratings if value is not None]
    return ratings[0][0], statistics.fmean(given) if given else None
