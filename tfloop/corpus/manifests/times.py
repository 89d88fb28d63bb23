"""The start and end times in a manifest's cells."""

import math
import re

from tfloop.corpus.entries import Line
from tfloop.corpus.manifests.readers import annotations, json_lines
from tfloop.corpus.manifests.table import Table

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read(
    table: Table, start: int | None, end: int | None, duration: int | None
) -> list[tuple[float, float] | None]:
    """Each row's start and end in seconds, or None where its cells are empty."""
    stop = duration if end is None else end
    cells = [_bare(cell) for cell in table.column(start) + table.column(stop)]
    # '1,250' is settled by the decimal mark that the other times use, or else by the delimiter.
    marks = {_last_mark(cell) for cell in cells if not _THOUSANDS.fullmatch(cell)} - {""}
    if not marks and not (table.delimiter != ";" and any("," in cell for cell in cells)):
        marks = {_last_mark(cell) for cell in cells} - {""}
    spans: list[tuple[float, float] | None] = []
    for (line, _), *texts in zip(table.rows, table.column(start), table.column(stop)):
        if not any(texts):
            spans.append(None)
            continue
        # As in NeMo, an offset is 0 unless it is given, and a duration all that is left.
        lenient = table.layout == json_lines.LAYOUT and end is None
        first, last = (
            usual if i is None or (lenient and not text) else _seconds(table, line, i, text, marks)
            for i, text, usual in zip((start, stop), texts, (0.0, math.inf))
        )
        last = round(first + last, 6) if end is None else last
        if last < first or (last == first and table.layout not in annotations.LAYOUTS):
            fault = f"the end, {texts[1]}, must be later than the start, {texts[0]}."
            raise table.error(line, "the duration must be above 0." if end is None else fault)
        spans.append((first, last))
    return spans


def _bare(cell: str) -> str:
    """A time without its unit, or the spaces and apostrophes that group thousands."""
    number = re.sub(r"\s*(s|secs?|seconds)$", "", cell.lower())
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))", "", number)


def _last_mark(text: str) -> str:
    return re.sub(r"[^.,]", "", text)[-1:]


def _seconds(table: Table, line: Line, column: int, cell: str, marks: set[str]) -> float:
    text = _bare(cell)
    if _THOUSANDS.fullmatch(text) and marks != {_last_mark(text)}:
        raise table.error(
            line,
            f"the time {cell!r} could have three decimals, or be in the thousands. "
            "Write every time with a decimal point and no thousands separator.",
        )
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(\.\d{3})+,\d+", text):
        text = text.replace("," if _last_mark(text) == "." else ".", "")
    match = _TIME.fullmatch(text.replace(",", "."))
    if not match or (match[2] and float(match[3]) >= 60) or (match[1] and int(match[2]) >= 60):
        raise table.error(
            line,
            f"{cell!r} in the column {table.header[column]!r} is not a time. Write seconds from "
            "the start of the recording, as 83.5, or minutes and seconds, as 1:23.5.",
        )
    return round(3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3]), 6)
