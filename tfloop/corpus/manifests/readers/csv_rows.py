"""Cuts delimited text into rows and cells, for the readers of CSV files and their like."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tfloop.audio_files.formats import named_as_audio
from tfloop.corpus.clip import Line
from tfloop.corpus.manifests.readers.reader import ManifestFile
from tfloop.corpus.manifests.table import Row, Table, error_at, heading

TITLE_LINES = 50  # A table must begin within this many lines.
_DELIMITERS = ",;\t|"
# A cell may run on this far below its first line. That bounds the search for a closing quote.
_MOST_FURTHER_CHARACTERS = 1 << 17
_MARKDOWN_FENCE = "```"  # It stands around a table that was copied from a chat or a web page.
_FILE_SUFFIX = re.compile(r"\.\w+$")


class Header(NamedTuple):
    """A line that may be a table's header.

    Attributes:
        line_index: Its index among the file's lines.
        delimiter: The character at which it was cut.
        cells: Its cells, without empty ones at the end.
    """

    line_index: int
    delimiter: str
    cells: list[str]

    @property
    def names_a_recording(self) -> bool:
        """Whether one of the cells is a recording's name."""
        return bool(recording_columns(self.cells))

    @property
    def starts_with_a_recording(self) -> bool:
        """Whether the first word is a recording's name, as in "a.wav dog"."""
        return bool(self.cells) and named_as_audio(self.cells[0].partition(" ")[0])

    @property
    def is_data(self) -> bool:
        """Whether the line is in fact a row, so that the table has no header."""
        return self.names_a_recording or self.starts_with_a_recording


class _Record(NamedTuple):
    """The cells of a row, and the number of lines that it takes."""

    cells: list[str]
    num_lines: int


def split_line(line: str, delimiter: str) -> list[str]:
    """Cuts a single line into cells, minding quotes, and strips the cells."""
    cells = _parse_csv([line], delimiter, 0, strict=False).cells
    return [cell.strip() for cell in cells]


def recording_columns(cells: Sequence[str]) -> set[int]:
    """Returns the indices of the cells that end in an audio suffix."""
    return {index for index, cell in enumerate(cells) if named_as_audio(cell.strip(' "'))}


def find_header(lines: list[str], known_names: Iterable[str]) -> Header:
    """Returns the line and the delimiter that look most like a header, below any title.

    That is the line with the most cells that are among the column names `known_names`. If no line
    has any, it is the line with the most cells.
    """
    known_headings = {heading(name) for name in known_names}
    candidates = []
    for line_index, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = split_line(line, delimiter)
            while cells and not cells[-1]:
                cells.pop()
            candidates.append(Header(line_index, delimiter, cells))
    best = max(candidates, key=lambda candidate: _likelihood(candidate, known_headings))

    # The longest line may be a row with many tags, below a header of unknown names.
    if best.names_a_recording:
        for candidate in candidates:
            is_above = candidate.line_index < best.line_index
            if is_above and candidate.delimiter == best.delimiter and len(candidate.cells) > 1:
                return candidate
    return best


def _likelihood(candidate: Header, known_headings: set[str]) -> tuple[int, ...]:
    """Returns a sort key that is larger for a likelier header. Of equal lines, the first wins."""
    width = len(candidate.cells)
    num_known = len(known_headings & {heading(cell) for cell in candidate.cells})
    width_if_none_known = 0 if num_known else width
    return width > 1, num_known, width_if_none_known, -candidate.line_index, width


def read_rows(file: ManifestFile, delimiter: str, first_index: int, width: int) -> Iterator[Row]:
    """Yields a file's rows with stripped cells, without empty rows and comments.

    Args:
        file: The file.
        delimiter: What stands between cells. A space means any white space.
        first_index: The line to start at, counted from 0.
        width: The number of cells that a row is expected to have.
    """
    index = first_index
    while index < len(file.lines):
        record = _read_record(file, delimiter, index, width)
        cells = [cell.strip() for cell in record.cells]
        if any(cells) and not _is_comment(cells, width):
            yield Row(Line(file.path, index + 1), cells)
        index += record.num_lines


def _is_comment(cells: list[str], width: int) -> bool:
    """Tells whether a row is a comment, and not data that begins with '#', such as "#1.wav"."""
    first_value = next(cell for cell in cells if cell)
    if first_value.startswith("# ") and not _FILE_SUFFIX.search(first_value):
        return True
    is_alone = len(cells) == 1 and width > 1
    return is_alone and first_value.startswith(("#", _MARKDOWN_FENCE))


def _read_record(file: ManifestFile, delimiter: str, index: int, width: int) -> _Record:
    """Parses the row that starts at line `index`, and is expected to have `width` cells.

    Quotes are read as in CSV. Unmatched ones are kept as text in a tab-separated file, and raise an
    InputError in any other.
    """
    line = file.lines[index]
    literal_cells = line.split() if delimiter == " " else line.split(delimiter)
    if '"' not in line:
        return _Record(literal_cells, num_lines=1)

    record = _read_quoted(file.lines, delimiter, index, width, literal_cells)
    if record:
        return record
    if delimiter == "\t":  # Most programs that write tabs give quotes no meaning.
        return _Record(literal_cells, num_lines=1)
    raise error_at(
        Line(file.path, index + 1),
        "a quote opens and is not closed in its row. Close or remove it.",
    )


def _read_quoted(
    lines: list[str], delimiter: str, index: int, width: int, literal_cells: list[str]
) -> _Record | None:
    """Parses the row at line `index` with CSV's quoting, or returns None for stray quotes.

    `width` is the expected number of cells. `literal_cells` is that line split at every delimiter,
    without regard to quotes.
    """
    try:
        record = _parse_csv(lines, delimiter, index, strict=False)
        if record.num_lines == 1 and not record.cells[-1].endswith("\n"):
            lost_cells = len(record.cells) < width and len(literal_cells) == width
            if delimiter == "\t" and lost_cells:  # A quote has swallowed a tab.
                return None
            return record
        _parse_csv(lines, delimiter, index, strict=True)  # This raises if the quote never closes.
    except csv.Error:
        return None

    # Two stray quotes swallow the rows between them without complaint.
    further_lines = [line.split(delimiter) for line in lines[index + 1 : index + record.num_lines]]
    path_columns = recording_columns(literal_cells)
    if any(recording_columns(cells) & path_columns for cells in further_lines):
        return None
    each_line_is_a_row = all(
        len(cells) == width for cells in [literal_cells, *further_lines] if any(cells)
    )
    # Free text in the last column may well have lines that happen to hold as many commas.
    may_be_free_text = delimiter != "\t" and "\n" in record.cells[-1]
    if each_line_is_a_row and not may_be_free_text:
        return None
    return record


def _parse_csv(lines: list[str], delimiter: str, index: int, *, strict: bool) -> _Record:
    """Parses the row that starts at line `index` with the csv module. It may span lines."""
    remaining_lines = (lines[i] + "\n" for i in range(index, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    earlier_limit = csv.field_size_limit(len(lines[index]) + _MOST_FURTHER_CHARACTERS)
    try:
        cells = next(reader)
    finally:
        csv.field_size_limit(earlier_limit)  # It holds for the whole process.
    return _Record(cells, reader.line_num)


def even_out(table: Table) -> None:
    """Makes every row as long as the header, in place.

    Short rows are padded. If any row is too long, then in every row the cells from the last column
    on are joined into one JSON list.
    """
    width = len(table.header)
    has_long_rows = any(any(row.cells[width:]) for row in table.rows)
    if has_long_rows:
        table.notes.append("Labels: the cells past the last column are further labels.")
    for _, cells in table.rows:
        cells += [""] * (width - len(cells))
        if has_long_rows:
            cells[width - 1] = json.dumps(cells[width - 1 :], ensure_ascii=False)
        del cells[width:]
