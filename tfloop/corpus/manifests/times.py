"""Reads the start and end times in a manifest's cells."""

import math
import re
from collections.abc import Sequence

from tfloop.corpus.clip import Span
from tfloop.corpus.manifests.columns import TimeColumns
from tfloop.corpus.manifests.table import Row, Table, error_at

_TIME = re.compile(
    r"(?:(?:(?P<hours>\d+):)?(?P<minutes>\d+):)?"
    r"\+?(?P<seconds>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)"
)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # As "1,250": with decimals, or in thousands?
_WITH_BOTH_MARKS = re.compile(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(\.\d{3})+,\d+")  # As "1.200,5".
_UNIT = re.compile(r"\s*(s|secs?|seconds)$")
_GAP_BETWEEN_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))")
_DECIMALS = 6

# How much longer than its stated duration a recording may be, and still be meant as a whole.
_SLACK_OF_DURATION = 0.1
_SLACK_OF_WHOLE_SECONDS = 1.0


def read(table: Table, columns: TimeColumns) -> list[Span | None]:
    """Returns each row's span, or None where it has no times. An open end is infinite."""
    parser = _SpanParser(table, columns)
    return [parser.span_of(row) for row in table.rows]


def slack(table: Table, columns: TimeColumns, span: Span | None) -> float | None:
    """Returns a row's `Clip.slack`, or None if its span surely means a part of the recording."""
    if table.kind.precut_slack is not None:
        return table.kind.precut_slack
    if span is None or span.start > 0 or columns.end is not None:
        return None
    # A duration from the very start may be the recording's own, rounded.
    if columns.start is None and span.end % 1 == 0:
        return _SLACK_OF_WHOLE_SECONDS
    return _SLACK_OF_DURATION


class _SpanParser:
    """Reads the times in a table's rows, with the decimal mark that the whole table suggests."""

    def __init__(self, table: Table, columns: TimeColumns) -> None:
        self._table = table
        self._has_ends = columns.end is not None
        self._start_column = columns.start
        # The second column holds ends or else durations.
        self._second_column = columns.end if self._has_ends else columns.duration
        self._may_omit_one = table.kind.uses_offsets and not self._has_ends
        cells = table.column(self._start_column) + table.column(self._second_column)
        self._decimal_marks = _decimal_marks(cells, table.decimal_commas)

    def span_of(self, row: Row) -> Span | None:
        """Returns a row's span, or None if both its cells are empty."""
        start_cell = _cell(row, self._start_column)
        second_cell = _cell(row, self._second_column)
        if not start_cell and not second_cell:
            return None
        start = self._seconds(row, self._start_column, default=0.0)
        end = self._seconds(row, self._second_column, default=math.inf)
        if not self._has_ends:
            end = round(start + end, _DECIMALS)

        # An annotator may mark a point in time. Those are left out later, with a warning.
        if end > start or (end == start and self._table.kind.marks_events):
            return Span(start, end)
        if not self._has_ends:
            raise error_at(row.line, "the duration must be above 0.")
        raise error_at(
            row.line, f"the end, {second_cell}, must be later than the start, {start_cell}."
        )

    def _seconds(self, row: Row, column: int | None, default: float) -> float:
        """Returns the time in a cell, or `default` if there is none and need not be one."""
        if column is None or (self._may_omit_one and not row.cells[column]):
            return default
        cell = row.cells[column]
        text = _bare_number(cell)
        if _AMBIGUOUS.fullmatch(text) and self._decimal_marks != {_last_mark(text)}:
            raise error_at(
                row.line,
                f"the time {cell!r} could have three decimals, or be in the thousands. "
                "Write every time with a decimal point and no thousands separator.",
            )
        seconds = _parse_time(text)
        if seconds is None:
            raise error_at(
                row.line,
                f"{cell!r} in the column {self._table.header[column]!r} is not a time. Write "
                "seconds from the start of the recording, as 83.5, or minutes and seconds, as "
                "1:23.5.",
            )
        return seconds


def _cell(row: Row, column: int | None) -> str:
    if column is None:
        return ""
    return row.cells[column]


def _decimal_marks(cells: Sequence[str], commas_expected: bool) -> set[str]:
    """Returns those of "." and "," that the times use as decimal marks.

    The times that are beyond doubt decide. Without any, a point is believed, and a comma only if
    it is expected.
    """
    numbers = {_bare_number(cell) for cell in cells}
    sure_marks = {_last_mark(number) for number in numbers if not _AMBIGUOUS.fullmatch(number)}
    sure_marks.discard("")
    if sure_marks:
        return sure_marks
    if not commas_expected and any("," in number for number in numbers):
        return set()
    return {_last_mark(number) for number in numbers} - {""}


def _bare_number(cell: str) -> str:
    """Returns a time without its unit, or the spaces and apostrophes that group thousands."""
    without_unit = _UNIT.sub("", cell.lower())
    return _GAP_BETWEEN_THOUSANDS.sub("", without_unit)


def _last_mark(text: str) -> str:
    """Returns the last point or comma in a text, or "" if it has neither."""
    marks = re.sub(r"[^.,]", "", text)
    return marks[-1:]


def _parse_time(text: str) -> float | None:
    """Returns the seconds that "83.5", "83,5", "1:23.5" or "0:01:23" mean, or None for no time."""
    if _WITH_BOTH_MARKS.fullmatch(text):
        thousands_mark = "," if _last_mark(text) == "." else "."
        text = text.replace(thousands_mark, "")
    match = _TIME.fullmatch(text.replace(",", "."))
    if not match:
        return None
    hours = int(match["hours"] or 0)
    minutes = int(match["minutes"] or 0)
    seconds = float(match["seconds"])
    if (match["minutes"] and seconds >= 60) or (match["hours"] and minutes >= 60):
        return None
    return round(3600 * hours + 60 * minutes + seconds, _DECIMALS)
