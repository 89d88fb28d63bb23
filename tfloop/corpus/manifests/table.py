"""A table of recordings and labels, whatever kind of file it came from."""

import dataclasses
import re
from collections.abc import Sequence

from tfloop.corpus.entries import Line
from tfloop.errors import InputError, listing, nearest


def heading(name: str) -> str:
    """A column's name without case, spaces, punctuation or the unit 'seconds'."""
    return re.sub(r"[\W_]", "", re.sub(r"[(\[_ ](s|secs?|seconds)[)\]]?\s*$", "", name.casefold()))


@dataclasses.dataclass(frozen=True)
class Table:
    """A header, and the rows below it with their places. All rows are equally long.

    `roles` names the column of paths, labels and so on, where the layout settles it.
    """

    path: str
    delimiter: str
    header: list[str]
    rows: list[tuple[Line, list[str]]]
    layout: str = ""
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def error(self, line: Line, message: str) -> InputError:
        return InputError(f"{line.file}, line {line.number}: {message}")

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


def joined(tables: Sequence[Table]) -> Table:
    """All the rows in one table. Columns are matched by name, and are empty where one lacks."""
    first, header = tables[0], dict[str, str]()
    if len(tables) == 1:
        return first
    for table in tables:
        if table.layout != first.layout:
            kinds = [f"{each.path} is {each.layout or 'a plain table'}" for each in (first, table)]
            raise InputError(f"The manifests must be of one kind, but {' and '.join(kinds)}.")
        header |= {heading(name): name for name in table.header if heading(name) not in header}
    rows = []
    for table in tables:
        places = [table.find(name) if key else None for key, name in header.items()]
        for line, cells in table.rows:
            rows.append(
                (line._replace(named=True), ["" if i is None else cells[i] for i in places])
            )
    notes = list(dict.fromkeys(note for table in tables for note in table.notes))
    return dataclasses.replace(first, header=list(header.values()), rows=rows, notes=notes)
