"""The labels in a manifest's cells."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tfloop.corpus.entries import natural, tidy
from tfloop.corpus.manifests.readers import annotations
from tfloop.corpus.manifests.table import Table
from tfloop.errors import listing, log

_TICKS = {"1": True, "true": True, "yes": True, "x": True}
_TICKS |= {"0": False, "false": False, "no": False, "": False}
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "-", "?", "#ref!", "#value!", "#name?"}

_UNKNOWN = {"-1", "?", "na", "n/a", "nan"}  # Among ticks.

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_MOST_GRADES = 20


def whole(text: str) -> str:
    """'3.0' as '3': a column of whole numbers turns to floats once it has a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def are_ticks(cells: Iterable[str]) -> bool:
    words = {whole(cell.casefold()) for cell in set(cells)}
    return words <= _TICKS.keys() | _UNKNOWN


def unknown(table: Table, columns: Sequence[int]) -> list[tuple[str, ...]]:
    """For each row, the classes that nobody listened for, if each column is a class."""
    distinct = {cells[i] for _, cells in table.rows for i in columns}
    marks = {cell for cell in distinct if whole(cell.casefold()) in _UNKNOWN}
    if not marks or len(columns) < 2 or not are_ticks(distinct):
        return [()] * len(table.rows)
    names = {i: tidy(table.header[i]) for i in columns}
    return [tuple(names[i] for i in columns if cells[i] in marks) for _, cells in table.rows]


def read(
    table: Table, columns: Sequence[int], separator: str | None
) -> tuple[list[tuple[str, ...]], list[str]]:
    """The labels of each row, and lines that say how they were understood."""
    rows = [[cells[i] for i in columns] for _, cells in table.rows]
    distinct = {cell for row in rows for cell in row}
    if len(columns) > 1 and are_ticks(distinct):
        names = [tidy(table.header[i]) for i in columns]
        ticks = {cell: _TICKS.get(whole(cell.casefold())) for cell in distinct}
        ticked = ([ticks[cell] for cell in row] for row in rows)
        found = [tuple(name for name, tick in zip(names, row) if tick) for row in ticked]
        return found, ["Labels: each label column is a class."]
    parts = {cell: _as_list(cell) for cell in distinct}
    plain = {cell for cell in distinct if parts.get(cell) is None}
    if nested := [line for (line, _), row in zip(table.rows, rows) if '["{' in "".join(row)]:
        raise table.error(nested[0], "labels must be names, not objects. Give each event a row.")
    lists = [[whole(item) for item in own or ()] for own in parts.values()]
    widths = set(map(len, lists))
    if len(widths) == 1 < min(widths) and set().union(*lists) == {"0", "1"}:
        # As class numbers, such lists would all say the same.
        hot = {
            c: tuple(str(i) for i, v in enumerate(own) if v == "1") for c, own in zip(parts, lists)
        }
        return [hot[row[0]] for row in rows], ["Labels: each place in a list is a class, from 0."]
    separator = _guess_separator(table, rows, plain) if separator is None else separator
    separator = {"none": "", "space": " ", "comma": ","}.get(separator.lower(), separator)
    parts |= {cell: cell.split(separator) if separator else [cell] for cell in plain}
    labels = {cell: {whole(tidy(p)) for p in each or ()} - {""} for cell, each in parts.items()}
    if missing := natural(n for each in labels.values() for n in each if n.casefold() in _MISSING):
        log.warning(f"Taken as classes: {listing(missing)}. For no label, leave the cell empty.")
    notes = [f"Labels: separated at {separator!r}."] if separator else []
    return [tuple({name for cell in row for name in labels[cell]}) for row in rows], notes


def numbers(table: Table, columns: Sequence[int], wanted: bool | None) -> list[tuple] | None:
    """The values of each row, as `Clip` holds them, if the labels are those of a regression."""
    if wanted is False:
        return None
    rows = []
    for line, cells in table.rows:
        row = []
        for i in columns:
            cell = cells[i].strip()
            absent = not cell or cell.casefold() in _MISSING
            if not absent and not _NUMBER.fullmatch(cell):
                if wanted:
                    raise table.error(line, f"{cell!r} is no number, which --regression needs.")
                return None
            row.append((tidy(table.header[i]), None if absent else float(cell.replace(",", "."))))
        rows.append(tuple(row))
    distinct = {value for row in rows for _, value in row if value is not None}
    # A comma may as well part two classes.
    commas = any("," in cells[i] for _, cells in table.rows for i in columns)
    likely = len(distinct) > _MOST_GRADES and any(value % 1 for value in distinct) and not commas
    return rows if wanted or likely else None


def warn_of_lookalikes(classes: Sequence[str]) -> None:
    """Warns of classes that are probably one class typed in two ways."""
    alike = defaultdict(list)
    for name in classes:
        alike[re.sub(r"[ _]|(?<=\w)-|^0+(?=\d)", "", name.casefold())].append(repr(name))
    if pairs := [" and ".join(names) for names in alike.values() if len(names) > 1]:
        log.warning(
            f"These are kept as separate classes: {listing(pairs, 5, '; ')}. If they are the "
            "same, spell them the same."
        )


def _as_list(cell: str) -> list[str] | None:
    """The items of a list as Python or JSON writes it."""
    if not re.fullmatch(r"\[.*\]", cell):
        return None
    try:
        items = ast.literal_eval(cell)
    except (ValueError, SyntaxError):
        return None
    return [str(item) for item in items]


def _guess_separator(table: Table, rows: list[list[str]], cells: set[str]) -> str:
    marks = [mark for mark in ";|" if any(mark in cell for cell in cells)]
    if len(marks) == 1:
        return marks[0]
    doubtful = {cell for cell in cells if re.search("[;|]" if marks else ",", cell)}
    if not doubtful:
        return ""
    if not marks:
        # 'dog,cat' is two labels if both also stand alone; 'Chicken, rooster' may be one.
        alone = {tidy(cell) for cell in cells - doubtful}
        doubtful = {cell for cell in doubtful if not {*map(tidy, cell.split(","))} <= alone}
        if not doubtful:
            return ","
        if table.layout in annotations.LAYOUTS:  # There, each event has a row of its own.
            return ""
    line, cell = next(
        (line, cell) for (line, _), row in zip(table.rows, rows) for cell in row if cell in doubtful
    )
    mark = next(mark for mark in marks or "," if mark in cell)
    raise table.error(
        line,
        f"{cell!r} could be one label or several. Give --label_separator='{mark}' to separate "
        "labels there, or --label_separator=none to keep each cell whole.",
    )
