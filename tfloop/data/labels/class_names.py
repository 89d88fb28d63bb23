"""The names of the classes, from a list or from a file."""

import csv
import io
import os
from collections.abc import Sequence

from tfloop.errors import InputError
from tfloop.storage.text import read_text

_COLUMNS = ("display_name", "name", "class_name", "label", "class", "category")


def read(given: Sequence[str]) -> list[str]:
    path = ",".join(given)
    # Other URLs may be the names themselves, as in an ontology.
    stored = path.startswith(("s3://", "gs://")) or os.path.isfile(path)
    if not stored and not path.lower().endswith((".txt", ".csv", ".tsv")):
        return list(given)
    text = read_text(path, "file of class names")
    tabular = path.lower().endswith((".csv", ".tsv"))
    names = (
        _from_table(text, path) if tabular else [n.strip() for n in text.split("\n") if n.strip()]
    )
    if not names:
        raise InputError(f"{path} (--class_names) holds no names.")
    return names


def _from_table(text: str, path: str) -> list[str]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    rows = [
        [cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter)
    ]
    rows = [row for row in rows if any(row)]
    header = [cell.lower().replace(" ", "_") for cell in rows[0]] if rows else []
    column = next((header.index(name) for name in _COLUMNS if name in header), None)
    if column is None:
        if len(header) > 1:
            raise InputError(
                f"{path} (--class_names) needs a column named one of {', '.join(_COLUMNS)}."
            )
        return [row[0] for row in rows]
    rows = rows[1:]
    if any(len(row) != len(header) for row in rows):
        raise InputError(f"The rows of {path} (--class_names) do not all fit its header.")
    if "index" in header:
        by_index = {row[header.index("index")]: row for row in rows}
        if set(by_index) != set(map(str, range(len(rows)))):
            raise InputError(f"The index column of {path} must run from 0 to {len(rows) - 1}.")
        rows = [by_index[str(i)] for i in range(len(rows))]
    return [row[column] for row in rows]
