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
_WITH_POINT_AND_COMMA = re.compile(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(\.\d{3})+,\d+")  # As "1.200,5".
_UNIT = re.compile(r"\s*(s|secs?|seconds)$")
_GAP_BETWEEN_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))")
_DECIMALS = 6

# How much longer than its stated duration a recording may be, and still be meant as a whole.
_SLACK_OF_DURATION = 0.1
_SLACK_OF_WHOLE_SECONDS = 1.0


def read(table: Table, columns: TimeColumns) -> list[Span | None]:
    """Returns each row's span, or None if it has no times. An omitted duration is infinite."""
    parser = _SpanParser(table, columns)
    return [parser.span_of(row) for row in table.rows]


def slack(table: Table, columns: TimeColumns, span: Span | None) -> float | None:
    """Returns by how many seconds a recording may be longer than `span` and still be used whole.

    This is the row's `Clip.slack`. It is None if the span surely means a part of the recording.
    """
    if table.kind.precut_slack is not None:
        return table.kind.precut_slack
    if span is None or span.start > 0 or columns.end is not None:
        return None
    # A duration from the very start may be the recording's own, rounded.
    if columns.start is None and span.end % 1 == 0:
        return _SLACK_OF_WHOLE_SECONDS
    return _SLACK_OF_DURATION


class _SpanParser:
    """Parses the times in a table's rows, with a decimal separator inferred from all of them."""

    def __init__(self, table: Table, columns: TimeColumns) -> None:
        self._table = table
        self._has_ends = columns.end is not None
        self._start_column = columns.start
        self._end_or_duration_column = columns.end if self._has_ends else columns.duration
        self._may_omit_a_time = table.kind.uses_offsets and not self._has_ends
        cells = table.column(self._start_column) + table.column(self._end_or_duration_column)
        self._decimal_separators = _decimal_separators(cells, table.decimal_commas)

    def span_of(self, row: Row) -> Span | None:
        """Returns a row's span, or None if it has no times. Raises an InputError for bad times."""
        start_cell = _cell(row, self._start_column)
        end_or_duration = _cell(row, self._end_or_duration_column)
        if not start_cell and not end_or_duration:
            return None
        start = self._seconds(row, self._start_column, default=0.0)
        end = self._seconds(row, self._end_or_duration_column, default=math.inf)
        if not self._has_ends:
            end = round(start + end, _DECIMALS)

        # An annotator may mark a point in time. Those are left out later, with a warning.
        if end > start or (end == start and self._table.kind.marks_events):
            return Span(start, end)
        if not self._has_ends:
            raise error_at(row.line, "the duration must be above 0.")
        raise error_at(
            row.line, f"the end, {end_or_duration}, must be later than the start, {start_cell}."
        )

    def _seconds(self, row: Row, column: int | None, default: float) -> float:
        """Parses a cell as seconds. Returns `default` for no column, or an empty optional cell."""
        if column is None or (self._may_omit_a_time and not row.cells[column]):
            return default
        cell = row.cells[column]
        text = _bare_number(cell)
        if _AMBIGUOUS.fullmatch(text) and self._decimal_separators != {_last_point_or_comma(text)}:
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


def _decimal_separators(cells: Sequence[str], commas_expected: bool) -> set[str]:
    """Returns those of "." and "," that the times in `cells` use as decimal separators.

    Unambiguous times decide, such as "1,5" but not "1,250". If there are none, points count as
    decimal separators, and so do commas if `commas_expected`. Unexpected commas give an empty set.
    """
    numbers = {_bare_number(cell) for cell in cells}
    unambiguous = {
        _last_point_or_comma(number) for number in numbers if not _AMBIGUOUS.fullmatch(number)
    }
    unambiguous.discard("")
    if unambiguous:
        return unambiguous
    if not commas_expected and any("," in number for number in numbers):
        return set()
    return {_last_point_or_comma(number) for number in numbers} - {""}


def _bare_number(cell: str) -> str:
    """Returns a time without its unit, or the spaces and apostrophes that group thousands."""
    without_unit = _UNIT.sub("", cell.lower())
    return _GAP_BETWEEN_THOUSANDS.sub("", without_unit)


def _last_point_or_comma(text: str) -> str:
    """Returns the last point or comma in a text, or "" if it has neither."""
    points_and_commas = re.sub(r"[^.,]", "", text)
    return points_and_commas[-1:]


def _parse_time(text: str) -> float | None:
    """Converts "83.5", "83,5", "1:23.5" or "0:01:23" to seconds, or returns None if invalid."""
    if _WITH_POINT_AND_COMMA.fullmatch(text):
        thousands_separator = "," if _last_point_or_comma(text) == "." else "."
        text = text.replace(thousands_separator, "")
    match = _TIME.fullmatch(text.replace(",", "."))
    if not match:
        return None
    hours = int(match["hours"] or 0)
    minutes = int(match["minutes"] or 0)
    seconds = float(match["seconds"])
    if (match["minutes"] and seconds >= 60) or (match["hours"] and minutes >= 60):
        return None
    return round(3600 * hours + 60 * minutes + seconds, _DECIMALS)
