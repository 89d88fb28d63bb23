"""A table as spreadsheets and scripts save it, with a header or without."""

import csv
import dataclasses
import json
import re
from collections.abc import Collection, Iterator

from tfloop.corpus.entries import Line, splits_named
from tfloop.corpus.manifests.table import Table, heading
from tfloop.decoding.formats import named_as_audio

NO_HEADER = "a table with no header"
_DELIMITERS = ",;\t|"
_TITLE_LINES = 50
_NUMBER = re.compile(r"[\d.,:]*\d")


def read(path: str, lines: list[str], known: Collection[str], numbered: bool = False) -> Table:
    """Its header is the line that holds the most of the `known` names.

    It has none if that line names a recording, or if the user has `numbered` the columns.
    """
    top, delimiter, header = _find_header(lines, {heading(name) for name in known})
    if not _recordings(header) and named_as_audio("".join(header[:1]).partition(" ")[0]):
        return _without_header(path, lines, " ")
    if numbered or _recordings(header):
        return _without_header(path, lines, delimiter if len(header) > 1 else " ")
    table, width = Table(path, delimiter, header, []), len(header)
    headings = [heading(name) for name in header]
    # Elsewhere, a cell too many is more likely a title with a comma in it.
    more_tags = headings[-1:] in (["tags"], ["labels"]) and (delimiter == "\t" or width == 2)
    for line, cells in _rows(table, lines, top + 1, width):
        if any(cells[width:]) and not more_tags:
            raise table.error(
                line,
                f"the row has {len(cells)} cells, but the header has {width}. Put quotes "
                f"around a value that holds {delimiter!r}.",
            )
        # Files that were joined repeat their header.
        if any(heading(cell) != name for cell, name in zip(cells, headings)):
            table.rows.append((line, cells))
    _even_out(table)
    return table


def alike(tables: list[Table]) -> list[Table]:
    """Without headers, the rows of one file may all happen to have as many tags."""
    shapes = {(len(table.header), bool(table.notes)) for table in tables}
    plain = all(table.roles in ({"path": "1"}, {"path": "1", "label": "2"}) for table in tables)
    for table in tables if plain and len(shapes) > 1 else ():
        del table.header[2:]
        table.roles["label"] = "2"
        _even_out(table)
    return tables


def _even_out(table: Table) -> None:
    """Pads short rows. If some are long, the last cell of each becomes a list of tags."""
    width = len(table.header)
    if long := any(any(cells[width:]) for _, cells in table.rows):
        table.notes.append("Labels: the cells past the last column are further labels.")
    for _, cells in table.rows:
        cells += [""] * (width - len(cells))
        if long:
            cells[width - 1] = json.dumps(cells[width - 1 :], ensure_ascii=False)
        del cells[width:]


def _without_header(path: str, lines: list[str], delimiter: str) -> Table:
    """Columns are named by their numbers, and their roles guessed from what they hold."""
    table = Table(path, delimiter, [], [], NO_HEADER)
    split = [[cell for cell in line.split(delimiter) if cell] for line in lines[:_TITLE_LINES]]
    starts = (_recordings(cells) or (delimiter != " " and len(cells) > 1) for cells in split)
    top = next((i for i, found in enumerate(starts) if found), 0)
    table.rows.extend(_rows(table, lines, top, lines[top].count(delimiter) + 1))
    filled = [max(i for i, cell in enumerate(cells, 1) if cell) for _, cells in table.rows]
    table.header.extend(str(i + 1) for i in range(max(filled)))
    for _, cells in table.rows:
        cells[:] = (cells + [""] * max(filled))[: max(filled)]
    columns = {name: set(table.column(i)) - {""} for i, name in enumerate(table.header)}
    kinds = {
        "path": [name for name, own in columns.items() if own and all(map(named_as_audio, own))],
        "split": [n for n, own in columns.items() if len(splits_named(own)) == len(own) > 1],
    }
    roles = {role: names[0] for role, names in kinds.items() if len(names) == 1}
    rest = [name for name in columns if name not in roles.values()]
    numbers = [name for name in rest if all(map(_NUMBER.fullmatch, columns[name]))]
    if len(numbers) == 2 < len(rest) and _are_times(table, *(int(n) - 1 for n in numbers)):
        roles |= dict(zip(("start", "end"), numbers))
        rest = [name for name in rest if name not in numbers]
    # Rows that differ in length, with nothing but a path before, are lists of tags.
    if len(rest) > 1 and roles == {"path": "1"} and not numbers and delimiter != " ":
        lengths = {len(split_line(lines[line.number - 1], delimiter)) for line, _ in table.rows}
        if len(lengths) > 1:
            del table.header[2:], rest[1:]
            _even_out(table)
    return dataclasses.replace(table, roles=roles | ({"label": rest[0]} if len(rest) == 1 else {}))


def _are_times(table: Table, start: int, end: int) -> bool:
    pairs = [(cells[start], cells[end]) for _, cells in table.rows if cells[start] or cells[end]]
    try:
        rising = all(float(a.replace(",", ".")) < float(b.replace(",", ".")) for a, b in pairs)
    except ValueError:
        return False
    # Whole numbers may as well be a fold and a class.
    return rising and end == start + 1 and any(not (a + b).isdigit() for a, b in pairs)


def split_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str, list[str]]:
    candidates = []
    for number, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = split_line(line, delimiter)
            while cells and not cells[-1]:
                cells.pop()
            hits = len(known & {heading(cell) for cell in cells})
            size = len(cells) if not hits else 0
            score = (len(cells) > 1, hits, size, -number, len(cells))
            candidates.append((score, number, delimiter, cells))
    _, top, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    # The longest line may be a row with many tags, below a header of unknown names.
    if _recordings(cells):
        above = [(i, own) for _, i, mark, own in candidates[: 4 * top] if mark == delimiter]
        for number, own in above:
            if len(own) > 1:
                return number, delimiter, own
    return top, delimiter, cells


def _rows(table: Table, lines: list[str], at: int, width: int) -> Iterator[tuple[Line, list[str]]]:
    """The rows from the line `at` on, without empty ones and comments."""
    while at < len(lines):
        line = Line(table.path, at + 1)
        cells, count = _record(table, lines, at, width)
        at += count
        filled = [cell for cell in map(str.strip, cells) if cell]
        if not filled or (filled[0].startswith("# ") and not re.search(r"\.\w+$", filled[0])):
            continue
        if not (len(cells) == 1 < width and filled[0].startswith("#")):
            yield line, [cell.strip() for cell in cells]


def _record(table: Table, lines: list[str], at: int, width: int) -> tuple[list[str], int]:
    """The cells of the row that starts at a line, and how many lines it takes."""
    delimiter = table.delimiter
    literal = lines[at].split(None if delimiter == " " else delimiter)
    if '"' not in lines[at]:
        return literal, 1

    def parse(strict: bool) -> tuple[list[str], int]:
        text = (lines[i] + "\n" for i in range(at, len(lines)))
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)
        return next(reader), reader.line_num

    try:
        cells, count = parse(strict=False)
        if count == 1 and not cells[-1].endswith("\n"):
            swallowed_a_tab = delimiter == "\t" and len(cells) < len(literal) == width
            return (literal if swallowed_a_tab else cells), 1
        parse(strict=True)
        # Two stray quotes swallow the rows between them without complaint.
        inside = [line.split(delimiter) for line in lines[at + 1 : at + count]]
        named = any(_recordings(own) & _recordings(literal) for own in inside)
        complete = all(len(own) == width for own in [literal, *inside] if any(own))
        if not named and not (complete and (delimiter == "\t" or "\n" not in cells[-1])):
            return cells, count
    except csv.Error:
        pass
    if delimiter == "\t":  # Most programs that write tabs give quotes no meaning.
        return literal, 1
    raise table.error(
        Line(table.path, at + 1), "a quote opens and is not closed in its row. Close or remove it."
    )


def _recordings(cells: list[str]) -> set[int]:
    return {i for i, cell in enumerate(cells) if named_as_audio(cell.strip(' "'))}
