"""Raven's selection tables and Audacity's label tracks: the events in a recording."""

import os
import re
from collections.abc import Collection

from tfloop.corpus.entries import Line
from tfloop.corpus.manifests.file_finder import Finder
from tfloop.corpus.manifests.readers import delimited
from tfloop.corpus.manifests.table import Table, heading
from tfloop.decoding import sound
from tfloop.errors import InputError, listing, log
from tfloop.storage.text import csv_text

RAVEN, AUDACITY = "a Raven selection table", "an Audacity label track"
LAYOUTS = (RAVEN, AUDACITY)
RECORDING = "Recording"  # The column that is added.

_TIME = r'\s*"?(-?\d[\d.,]*(?:[eE][+-]?\d+)?)"?\s*'
_LABEL = re.compile(rf'{_TIME}\t{_TIME}(?:\t("?)([^\t]*?)\3)?\s*')
_RAVENS_TIMES = {"start": "Begin Time (s)", "end": "End Time (s)"}
_MEASURE = re.compile(
    r".*\(.*\)|(begin|end|delta|sample|peak|max|min|agg|avg) .*|selection|view|channel|score"
    r"|confidence|occupancy|length|notes?|comments?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-+\d.,eE]*")
_SLACK_SECONDS = 0.1  # Decoders disagree on an MP3's length.
_LABEL_NAMES = ("annotation", "label", "species", "commonname", "class", "speciescode", "tags")


def read(path: str, lines: list[str], path_names: Collection[str]) -> Table | None:
    """None for other files, and for a table that a column of paths has made a manifest."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled or _LABEL.fullmatch(filled[0][1]):
        return _audacity(path, filled)
    if not any("begintime" in heading(line[:10_000]) for _, line in filled[:9]):
        return None
    found = delimited.read(path, lines, _RAVENS_TIMES.values())
    names = set(map(heading, found.header))
    if not {"begintime", "endtime"} <= names or names & set(map(heading, path_names)):
        return None
    return Table(path, found.delimiter, found.header, found.rows, RAVEN, dict(_RAVENS_TIMES))


def _audacity(path: str, lines: list[tuple[int, str]]) -> Table:
    table = Table(path, "\t", ["start", "end", "label"], [], AUDACITY)
    for number, line in lines:
        if row := _LABEL.fullmatch(line):
            times = [time.replace(",", ".") for time in row.groups()[:2]]
            start = "0" if times[0].startswith("-") else times[0]
            table.rows.append((Line(path, number), [start, times[1], (row[4] or "").strip()]))
        elif not line.startswith("\\"):  # That line has the frequencies of the label above.
            raise table.error(Line(path, number), "a label is a start, an end and a text.")
    return table


def label_column(table: Table) -> str | None:
    """The column that annotators filled in, or None if they added none."""
    added = [
        name
        for i, name in enumerate(table.header)
        if name not in (RECORDING, "start", "end")
        and not _MEASURE.fullmatch(name)
        and any(cells := table.column(i))
        and (heading(name) in _LABEL_NAMES or not all(map(_FIGURE.fullmatch, cells)))
    ]
    usual = [name for name in added if heading(name) in _LABEL_NAMES]
    if {heading(name) for name in usual} == {"commonname", "speciescode"}:  # As BirdNET writes.
        usual = [name for name in usual if heading(name) == "commonname"]
    if len(usual or added) > 1:
        raise InputError(
            f"{table.path} has several columns that could hold the labels. Give --label_column "
            f"one of: {listing(added)}."
        )
    return (usual or added)[0] if added else None


def link(table: Table, finders: list[Finder], own_times: bool) -> str | None:
    """Adds the column of recordings. Returns the one that the table is named after, if any.

    With `own_times`, the user has said which columns hold times within each file.
    """
    named = next(filter(None, (_find(finders, name) for name in _stems(table.path))), None)
    written = [table.column(table.find(name)) for name in ("Begin Path", "Begin File")]
    files = [path or file for path, file in zip(*written)]
    distinct, offset = set(files) - {""}, table.find("File Offset (s)")
    if offset is not None and not own_times:
        _count_from_files(table, offset)
    elif len(distinct) > 1 and not own_times:
        raise InputError(
            f"{table.path} covers several recordings, and Raven counts times from the first. Add "
            "its measurement 'File Offset (s)'. If the times do start anew in each file, give "
            "--start_column='Begin Time (s)'."
        )
    found = {}
    for file in distinct:  # Its path may be one on the annotator's machine.
        name = re.split(r"[\\/]", file)[-1]
        renamed = named if len(distinct) == 1 else None
        own = _find(finders, file) or _find(finders, name)
        if renamed and not own:
            log.warning(f"{table.path} names {name}, which is not there. It is read for {renamed}.")
        found[file] = own or renamed or file
    found[""] = found[min(distinct)] if len(distinct) == 1 else named or ""
    table.header.append(RECORDING)
    table.roles["path"] = RECORDING
    for (_, cells), file in zip(table.rows, files):
        cells[:] = [*map(_as_typed, cells), found[file]]
    if offset is not None and not own_times:
        _continue_in_next_files(table, finders)
    return named


def _continue_in_next_files(table: Table, finders: list[Finder]) -> None:
    """Adds a row for the part of a selection that lies in its 'End File'."""
    start, end = (table.require(name, f"{role}_column") for role, name in _RAVENS_TIMES.items())
    for (line, cells), name in zip(list(table.rows), table.column(table.find("End File"))):
        following = name and _find(finders, name)
        if following and following != cells[-1] and os.path.isfile(cells[-1]):
            seconds, rest = sound.examine(cells[-1]).seconds, [*cells[:-1], following]
            beyond = float(cells[end]) - seconds
            if beyond > sound.examine(following).seconds + _SLACK_SECONDS:
                raise table.error(
                    line,
                    "the selection is longer than its first and last file, and Raven does not "
                    "name those between. Make it one selection for each file.",
                )
            if beyond > 0:
                rest[start], rest[end], cells[end] = "0", f"{beyond:.6f}", f"{seconds:.6f}"
                table.rows.append((line, rest))


def _as_typed(cell: str) -> str:
    """Without the apostrophe that `predict` puts before what looks like a formula."""
    return cell[1:] if cell[:1] == "'" and csv_text(cell[1:]) == cell else cell


def _count_from_files(table: Table, offset: int) -> None:
    start, end = (table.require(name, f"{role}_column") for role, name in _RAVENS_TIMES.items())
    for line, cells in table.rows:
        if cells[offset]:
            try:
                first, last, own = (float(cells[i].replace(",", ".")) for i in (start, end, offset))
            except ValueError:
                raise table.error(line, "its begin, end and file offset must be seconds.") from None
            # The offset has fewer decimals.
            own = first if abs(own - first) < 1e-3 else own
            cells[start], cells[end] = f"{own:.6f}", f"{own + last - first:.6f}"


def _stems(path: str) -> list[str]:
    """The names that a table's recording may have, the longest first."""
    stem = os.path.splitext(os.path.basename(path))[0]
    # 'a.Table.1.selections' may be about 'a', but 'a.2' is not.
    cuts = re.finditer(r"\.[a-z]|[_ -](labels?|annotations?|selections?)$", stem, re.IGNORECASE)
    return [stem, *reversed([stem[: cut.start()] for cut in cuts if cut.start()])]


def _find(finders: list[Finder], name: str) -> str | None:
    found = (finder.recording(name) for finder in finders)
    return next((os.path.abspath(path) for path in found if path), None)
