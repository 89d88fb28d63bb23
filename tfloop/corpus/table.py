"""A table as spreadsheets and scripts save it."""

import csv
import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any

from tfloop.errors import InputError, listing, nearest
from tfloop.text import read_text

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50


def heading(name: str) -> str:
    """A column's name without case, spaces, punctuation or the unit 'seconds'."""
    return re.sub(r"[\W_]", "", re.sub(r"[(\[_ ](s|secs?|seconds)[)\]]?\s*$", "", name.casefold()))


@dataclasses.dataclass(frozen=True)
class Table:
    """A header, and the rows below it with their line numbers. All rows are equally long."""

    path: str
    delimiter: str
    header: list[str]
    rows: list[tuple[int, list[str]]]

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def find(self, name: str) -> int | None:
        """The index of a column, or None if there is none of that name."""
        found = [i for i, cell in enumerate(self.header) if heading(cell) == heading(name)]
        if len({tuple(self.column(i)) for i in found}) > 1:
            raise InputError(f"{self.path} has {len(found)} columns named {name!r}. Rename one.")
        return found[0] if found else None

    def require(self, name: str, flag: str) -> int:
        if (index := self.find(name)) is None:
            raise InputError(
                f"{self.path} has no column {name!r}. Give --{flag} one of: "
                f"{listing(self.header, 20)}.{nearest(name, self.header)}"
            )
        return index

    def column(self, index: int | None) -> list[str]:
        """The cells of a column; empty ones for None."""
        return ["" if index is None else cells[index] for _, cells in self.rows]


def read(path: str, known: Collection[str]) -> Table:
    """The table in a file. Its header is the line that holds the most of the `known` names."""
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise InputError(f"The manifest {path} is a workbook. Save its sheet as CSV.")
    lines = read_text(path, "manifest").split("\n")
    if not any(line.strip() for line in lines):
        raise InputError(f"The manifest {path} is empty.")
    top, delimiter, header = _find_header(lines, {heading(name) for name in known})
    table = Table(path, delimiter, header, [])
    headings = [heading(name) for name in header]
    for line, cells in _records(table, lines, top + 1):
        filled = [cell for cell in cells if cell]
        if not filled or (filled[0].startswith("# ") and not re.search(r"\.\w+$", filled[0])):
            continue
        if any(cells[len(header) :]):
            raise table.error(
                line,
                f"the row has {len(cells)} cells, but the header has {len(header)}. Put quotes "
                f"around a value that holds {delimiter!r}.",
            )
        if len(cells) == 1 < len(header) and cells[0].startswith("#"):
            continue
        cells = (cells + [""] * len(header))[: len(header)]
        # Files that were joined repeat their header.
        if any(heading(cell) != name for cell, name in zip(cells, headings)):
            table.rows.append((line, cells))
    if not table.rows:
        raise InputError(f"The manifest {path} has no rows below its header, on line {top + 1}.")
    return table


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str, list[str]]:
    candidates = []
    for number, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            hits = len(known & {heading(cell) for cell in cells})
            score = (len(cells) > 1, hits, len(cells) if not hits else 0, -number, len(cells))
            candidates.append((score, number, delimiter, cells))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _records(table: Table, lines: list[str], start: int) -> Iterator[tuple[int, list[str]]]:
    def parse(part: list[str], strict: bool) -> Any:
        text = (line + "\n" for line in part)
        return csv.reader(text, delimiter=table.delimiter, skipinitialspace=True, strict=strict)

    reader, at = parse(lines[start:], strict=False), start
    try:
        for cells in reader:
            end = start + reader.line_num
            if end > at + 1:  # A stray quote swallows the rows after it without complaint.
                list(parse(lines[at:end], strict=True))
            yield at + 1, [cell.strip() for cell in cells]
            at = end
    except csv.Error:
        raise table.error(at + 1, "a quote opens and is not closed. Close or remove it.") from None
