"""Clips from a manifest: which column means what, and what its rows add up to."""

import dataclasses
import os
import re
import statistics
from collections import defaultdict

from tfloop.corpus import label_cells, table, times
from tfloop.corpus.entries import Clip, describe_splits, natural, printable, splits_named, tidy
from tfloop.corpus.file_finder import Finder
from tfloop.corpus.prepare_flags import Source
from tfloop.corpus.table import Table, heading
from tfloop.errors import InputError, listing, log

_OTHER_NAMES = {
    "path": ("file", "filename", "filepath", "fname", "audiopath", "audiofile"),
    "label": ("labels", "class", "classname", "category", "tags"),
}
# Columns that would change the records, but are too uncertain to be used unasked.
_LOOKALIKES = {
    "--split_column": "splits|set|subset|partition",
    "--start_column and --end_column": "(start|begin|onset)(time)?(ms)?",
    "--label_column, which takes several": r"(label|tag)\d+",
}


def read(path: str, source: Source) -> tuple[list[Clip], list[str]]:
    """The clips of a manifest, and lines that say how it was understood."""
    if source.audio_dir and not os.path.isdir(source.audio_dir):
        raise InputError(f"--audio_dir={source.audio_dir} is not a folder.")
    known = [source.path_column or "path", *(source.label_column or ["label"]), "split"]
    sheet = table.read(path, [*known, *_OTHER_NAMES["path"], *_OTHER_NAMES["label"]])
    file = _needed(sheet, "path", source.path_column)
    label = [_needed(sheet, "label", name) for name in source.label_column or (None,)]
    split = _optional(sheet, "split", source.split_column)
    span = _time_columns(sheet, source)
    fold = _optional(sheet, "fold", source.fold_column)
    if row_values := label_cells.numbers(sheet, label, source.regression):
        row_labels: list[tuple[str, ...]] = [()] * len(sheet.rows)
        notes = ["Labels: numbers, for a regression. --noregression takes them for classes."]
    else:
        row_labels, notes = label_cells.read(sheet, label, source.label_separator)
    row_splits, split_notes = _splits(sheet, split, source)
    group, group_notes = _group_column(sheet, source, label, row_splits)
    row_spans = times.read(sheet, *span) if span else [None] * len(sheet.rows)

    root = source.audio_dir or os.path.dirname(path) or "."
    finder = Finder(root, search=bool(source.audio_dir))
    clips = []
    for i, (line, cells) in enumerate(sheet.rows):
        if not cells[file]:
            raise sheet.error(line, "the row has no path. Fill it in, or delete the row.")
        found = finder.find(cells[file])
        name = printable(os.path.relpath(found, root).replace(os.sep, "/"))
        member = "" if group is None else _plain(cells[group])
        more = "" if fold is None else _plain(cells[fold]), row_values[i] if row_values else ()
        clips.append(
            Clip(found, name, row_labels[i], row_splits[i], member, row_spans[i], line, *more)
        )
    _keep_recordings_whole(sheet, clips)
    roles = {"path": [file], "label": label, "split": [split], "group": [group], "times": span}
    roles["fold"] = [] if fold == split else [fold]
    return _merge(clips), [_report_columns(sheet, roles), *notes, *split_notes, *group_notes]


def _plain(cell: str) -> str:
    return label_cells.whole(tidy(cell).casefold())


def _needed(sheet: Table, role: str, name: str | None) -> int:
    if name is None and sheet.find(role) is None:
        others = [i for other in _OTHER_NAMES[role] if (i := sheet.find(other)) is not None]
        if len(others) == 1:
            return others[0]
    return sheet.require(name or role, f"{role}_column")


def _optional(sheet: Table, role: str, name: str | None) -> int | None:
    if name is None:
        return sheet.find(role)
    return None if name.lower() == "none" else sheet.require(name, f"{role}_column")


def _time_columns(sheet: Table, source: Source) -> tuple[int, int] | None:
    if "none" in ((source.start_column or "").lower(), (source.end_column or "").lower()):
        return None
    start = _optional(sheet, "start", source.start_column)
    end = _optional(sheet, "end", source.end_column)
    if start is None and end is None:
        return None
    if start is None or end is None:
        has, lacks = ("end", "start") if start is None else ("start", "end")
        raise InputError(
            f"{sheet.path} has a column for the {has} of segments, but none for the {lacks}. Name "
            f"it with --{lacks}_column, or keep recordings whole with --start_column=none."
        )
    return start, end


def _splits(sheet: Table, column: int | None, source: Source) -> tuple[list[str], list[str]]:
    cells = [_plain(cell) for cell in sheet.column(column)]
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
        if cell not in splits:
            raise sheet.error(
                line,
                f"the split is {repr(cell) if cell else 'empty'}. Write train, valid or test, or "
                "say which values are held out with --valid_values and --test_values.",
            )
    return [splits[cell] for cell in cells], describe_splits(splits) if any(values) else []


def _group_column(
    sheet: Table, source: Source, label: list[int], splits: list[str]
) -> tuple[int | None, list[str]]:
    if source.group_column or sheet.find("group") is not None:
        return _optional(sheet, "group", source.group_column), []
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


def _report_columns(sheet: Table, roles: dict) -> str:
    used = {role: [i for i in each or () if i is not None] for role, each in roles.items()}
    taken = {i for each in used.values() for i in each}
    unused = [name for i, name in enumerate(sheet.header) if name and i not in taken]
    settled = [used["split"], used["times"], used["label"][1:]]
    for (flags, pattern), done in zip(_LOOKALIKES.items(), settled):
        if not done and (names := [n for n in unused if re.fullmatch(pattern, heading(n))]):
            log.warning(f"The column {names[0]!r} is not used. To use it, give {flags}.")
    parts = [
        f"{role} from {listing([repr(sheet.header[i]) for i in each], 3, ' and ')}"
        for role, each in used.items()
        if each
    ]
    return f"Columns: {', '.join(parts)}." + (f" Not used: {listing(unused)}." if unused else "")


def _keep_recordings_whole(sheet: Table, clips: list[Clip]) -> None:
    first: dict[str, Clip] = {}
    for clip in clips:
        other = first.setdefault(clip.name, clip)
        if other.split != clip.split and (clip.span or other.span):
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
            values=tuple(_mean(column) for column in zip(*(clip.values for clip in same))),
        )
        for same in rows.values()
    ]


def _mean(ratings: tuple[tuple[str, float | None], ...]) -> tuple[str, float | None]:
    given = [value for _, value in ratings if value is not None]
    return ratings[0][0], statistics.fmean(given) if given else None
