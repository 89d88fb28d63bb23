"""Which column of a manifest means what."""

import dataclasses
import re
from collections.abc import Sequence

from tfloop.corpus.manifests import label_cells
from tfloop.corpus.manifests.readers import annotations, delimited, json_lines
from tfloop.corpus.manifests.table import Table, heading
from tfloop.corpus.settings import ManifestSettings
from tfloop.decoding.formats import named_as_audio
from tfloop.errors import InputError, listing, log

_OTHER_NAMES = {
    "path": ("file", "filename", "filepath", "fname", "audiopath", "audiofile", "audiofilepath"),
    "label": ("labels", "class", "classname", "category", "tags"),
}
# Columns that would change the records, but are too uncertain to be used unasked.
_LOOKALIKES = {
    "--split_column": "splits|set|subset|partition",
    "--start_column and --end_column": "(start|begin|onset|offset)(time)?(ms)?",
    "--label_column, which takes several": r"(label|tag)\d+",
}
_MANY_TAGS = 10


@dataclasses.dataclass
class Columns:
    """Indices. A segment has an `end` or a `duration`."""

    path: int
    label: list[int]
    split: int | None = None
    fold: int | None = None
    start: int | None = None
    end: int | None = None
    duration: int | None = None
    group: int | None = None


def path_names(source: ManifestSettings) -> list[str]:
    return [source.path_column or "path", *_OTHER_NAMES["path"]]


def known_names(source: ManifestSettings) -> list[str]:
    """Those by which a header is recognized."""
    labels = [*(source.label_column or ["label"]), *_OTHER_NAMES["label"]]
    return [*path_names(source), *labels, "split"]


def choose(sheet: Table, source: ManifestSettings) -> Columns:
    """All but the group, which depends on the splits."""
    path = _path(sheet, source.path_column)
    found = Columns(path, _labels(sheet, source, path))
    found.split = optional(sheet, "split", source.split_column, found.label)
    found.fold = optional(sheet, "fold", source.fold_column, found.label)
    if "none" not in ((source.start_column or "").lower(), (source.end_column or "").lower()):
        _times(sheet, source, found)
    return found


def optional(sheet: Table, role: str, name: str | None, labels: Sequence[int]) -> int | None:
    if name is None:
        found = sheet.find(sheet.roles.get(role, role))
        return None if found in labels else found  # A tag may be called 'group' or 'start'.
    return None if name.lower() == "none" else sheet.require(name, f"{role}_column")


def _by_name(sheet: Table, role: str) -> int | None:
    if (found := sheet.find(sheet.roles.get(role, role))) is not None:
        return found
    others = [i for other in _OTHER_NAMES[role] if (i := sheet.find(other)) is not None]
    return others[0] if len(others) == 1 else None


def _path(sheet: Table, name: str | None) -> int:
    if name is not None:
        return sheet.require(name, "path_column")
    if (found := _by_name(sheet, "path")) is not None:
        return found
    files = [
        i
        for i, cell in enumerate(sheet.rows[0][1])
        if named_as_audio(cell) and all(named_as_audio(own) for own in sheet.column(i) if own)
    ]
    return files[0] if len(files) == 1 else _lacking(sheet, "path")


def has_paths(sheet: Table, source: ManifestSettings) -> bool:
    try:
        return _path(sheet, source.path_column) >= 0
    except InputError:
        return False


def _lacking(sheet: Table, role: str) -> int:
    if sheet.layout == delimited.NO_HEADER:
        cells = [f"{i} ({cell})" for i, cell in enumerate(sheet.rows[0][1], 1)]
        raise InputError(
            f"{sheet.path} has no header, so give the number of its {role} column as "
            f"--{role}_column: {listing(cells)}."
        )
    return sheet.require(role, f"{role}_column")


def _labels(sheet: Table, source: ManifestSettings, path: int) -> list[int]:
    if source.label_column:
        return [i for name in source.label_column for i in _named_labels(sheet, name)]
    if sheet.layout in annotations.LAYOUTS:
        name = annotations.label_column(sheet)
        return [sheet.require(name, "label_column")] if name else []
    found = _by_name(sheet, "label")
    if found is not None and not label_cells.are_ticks(sheet.column(found)):
        return [found]
    tags = _tag_columns(sheet, source, path)
    if len(tags) >= (2 if found is None else _MANY_TAGS):
        return tags
    return [_lacking(sheet, "label") if found is None else found]


def _named_labels(sheet: Table, name: str) -> Sequence[int]:
    if ".." not in name or name in sheet.header:
        return [sheet.require(name, "label_column")]
    first, last = sorted(sheet.require(end, "label_column") for end in name.split("..", 1))
    return range(first, last + 1)


def _tag_columns(sheet: Table, source: ManifestSettings, path: int) -> list[int]:
    """The columns of 0 and 1, unless another could as well hold the labels."""
    given = (source.split_column or "split", source.fold_column or "fold", source.group_column)
    taken = {heading(name) for name in (*given, source.start_column, source.end_column) if name}
    tags, rivals = [], 0
    for i, name in enumerate(sheet.header):
        cells = sheet.column(i)
        if i == path or heading(name) in taken or not name or not any(cells):
            continue
        if label_cells.are_ticks(cells) and not re.search(r"(\b|_)id$", name.lower()):
            tags.append(i)
        elif not re.search(r"(id|index|speaker|artist|group|start|end|duration)$", heading(name)):
            rivals += 1
    return tags if len(tags) >= _MANY_TAGS or not rivals else []


def _times(sheet: Table, source: ManifestSettings, found: Columns) -> None:
    start = optional(sheet, "start", source.start_column, found.label)
    end = optional(sheet, "end", source.end_column, found.label)
    in_json = sheet.layout == json_lines.LAYOUT
    if in_json and start is None and end is None and sheet.find("onset") is None:
        start = sheet.find("offset")
    if end is None and (in_json or start is not None):
        found.duration = optional(sheet, "duration", None, found.label)
    found.start, found.end = start, end
    open_ended = in_json and start is not None and sheet.header[start] == "offset"
    if (start is None) != (end is None) and found.duration is None and not open_ended:
        has, lacks = ("end", "start") if start is None else ("start", "end")
        raise InputError(
            f"{sheet.path} has a column for the {has} of segments, but none for the {lacks}. Name "
            f"it with --{lacks}_column, or keep recordings whole with --start_column=none."
        )


def require_in_each(tables: Sequence[Table], sheet: Table, found: Columns) -> None:
    """Without its labels, all of one file's clips would count as negatives."""
    for table in tables:
        times = [] if table.layout == json_lines.LAYOUT or found.start is None else [found.start]
        for role, used in (("path", [found.path]), ("label", found.label), ("start", times)):
            names = [sheet.header[i] for i in used]
            events = table.layout in annotations.LAYOUTS
            if not events and (lacking := [name for name in names if table.find(name) is None]):
                raise InputError(
                    f"{table.path} lacks the {role} column {listing(lacking)}, which another "
                    "manifest has. Give them the same header, or leave it out of --manifest."
                )


def report(sheet: Table, found: Columns) -> str:
    """A line on how the columns were understood. Warns of unused ones that seem to matter."""
    roles: dict[str, Sequence[int | None]] = {
        "path": [found.path],
        "label": found.label,
        "split": [found.split],
        "group": [found.group],
        "times": [found.start, found.end, found.duration],
        "fold": [] if found.fold == found.split else [found.fold],
    }
    used = {role: [i for i in each if i is not None] for role, each in roles.items()}
    taken = {i for each in used.values() for i in each}
    unused = [name for i, name in enumerate(sheet.header) if name and i not in taken]
    settled = [used["split"], used["times"], used["label"][1:]]
    for (flags, pattern), done in zip(_LOOKALIKES.items(), settled):
        if not done and (names := [n for n in unused if re.fullmatch(pattern, heading(n))]):
            log.warning(f"The column {names[0]!r} is not used. To use it, give {flags}.")
    parts = []
    for role, each in used.items():
        names = [repr(sheet.header[i]) for i in each]
        if len(names) > 3:
            parts.append(f"{role} from {len(names)} columns ({names[0]} to {names[-1]})")
        elif names and names != [repr(annotations.RECORDING)]:
            parts.append(f"{role} from {' and '.join(names)}")
    return f"Columns: {', '.join(parts)}." + (f" Not used: {listing(unused)}." if unused else "")
