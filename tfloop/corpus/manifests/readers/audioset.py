"""AudioSet's segment lists: a video's id, a start, an end and the ids of its classes."""

import json
import os
import re

from tfloop.corpus.entries import Line
from tfloop.corpus.manifests.file_finder import Finder
from tfloop.corpus.manifests.readers.delimited import split_line
from tfloop.corpus.manifests.table import Table, heading
from tfloop.errors import InputError
from tfloop.storage.text import read_text

LAYOUT = "an AudioSet segment list"
_NAMES = "class_labels_indices.csv"
_HEADER = ["YTID", "start_seconds", "end_seconds", "positive_labels"]
_ROW = re.compile(r'"?([^\s,;"]+)"?\s*[,;\t]\s*([\d.]+)\s*[,;\t]\s*([\d.]+)\s*[,;\t]\s*(.*)')
_CLASS = re.compile(r"/[mgt]/\w+")


def read(path: str, lines: list[str], finder: Finder) -> Table | None:
    rows = (
        (number, line.strip())
        for number, line in enumerate(lines, 1)
        if line.strip(",; \t") and not re.match(r'\s*"?(#|ytid\W)', line, re.IGNORECASE)
    )
    table, names = Table(path, ",", _HEADER, [], LAYOUT), {}
    for number, line in rows:
        row = _ROW.fullmatch(line)
        if not row or not _CLASS.match(row[4].lstrip('"')):
            if not table.rows:
                return None
            raise InputError(f"{path}, line {number}: a row holds {', '.join(_HEADER)}.")
        if not table.rows:
            if not re.fullmatch(r"[\w-]+", row[1]) or _has_other_header(lines[: number - 1]):
                return None
            names = _class_names(table)
        labels = json.dumps([names.get(n, n) for n in _CLASS.findall(row[4])], ensure_ascii=False)
        cells = [_file(finder, row[1], float(row[2]), float(row[3])), row[2], row[3], labels]
        table.rows.append((Line(path, number), cells))
    table.roles.update(zip(("path", "start", "end", "label"), _HEADER))
    return table if table.rows else None


def _has_other_header(above: list[str]) -> bool:
    return any(heading(line).startswith("ytid") and "positive" not in line for line in above)


def _class_names(table: Table) -> dict[str, str]:
    path = os.path.join(os.path.dirname(table.path), _NAMES)
    if not os.path.isfile(path):
        table.notes.append(f"Labels: class ids. For names, put {_NAMES} beside the manifest.")
        return {}
    table.notes.append(f"Labels: named as in {path}.")
    rows = (split_line(line, ",") for line in read_text(path, "class list").split("\n"))
    return {row[1]: row[2] for row in rows if len(row) > 2}


def _file(finder: Finder, video: str, start: float, end: float) -> str:
    """Each download script names its files in another way."""
    times = (
        f"_{start:.3f}_{end:.3f}",
        f"_{start * 1000:.0f}_{end * 1000:.0f}",
        f"_{start:.0f}_{end:.0f}",
        f"_{start:.1f}_{end:.1f}",
        *(f"_{start:.3f}", f"_{start * 1000:.0f}", f"_{start:.0f}", ""),
    )
    names = (f"{prefix}{video}{suffix}" for suffix in times for prefix in ("", "Y"))
    return next(filter(finder.lists, names), video)
