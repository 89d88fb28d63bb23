"""JSON with one object for each clip, as NeMo and Hugging Face's audio folders have it."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from tfloop.corpus.clip import Line
from tfloop.corpus.manifests.readers.reader import ManifestFile, Reader
from tfloop.corpus.manifests.table import Table, TableKind, error_at

_KIND = TableKind("JSON", uses_offsets=True)
_LINES_SEARCHED = 9
_FIRST_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"')
_START_OF_VALUE = re.compile(r"[^\s,\[\]]")  # An array's brackets and commas are passed over.


class JsonReader(Reader):
    """Reads objects that follow each other, or that stand in an array or under a single key.

    Each key is a column. A nested one is named by its path of keys, as in "audio.path".
    """

    suffixes = (".json", ".jsonl")

    def recognizes(self, file: ManifestFile) -> bool:
        beginning = "".join(file.lines[:_LINES_SEARCHED])
        return bool(_FIRST_OBJECT.match(beginning)) or file.path.lower().endswith(self.suffixes)

    def read(self, file: ManifestFile) -> Table:
        numbered_rows = []
        for line_number, value in _top_level_objects(file):
            for clip in _unwrapped(value):
                numbered_rows.append((line_number, _flattened(clip)))
        header = list(dict.fromkeys(key for _, cells in numbered_rows for key in cells))
        table = Table(file.path, header, _KIND)
        for line_number, cells in numbered_rows:
            table.add_row(line_number, [cells.get(key, "") for key in header])
        return table


def _top_level_objects(file: ManifestFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each outermost object, which may span lines, with the number of its first line."""
    text = "\n".join(file.lines)
    decoder = json.JSONDecoder(strict=False)
    line_number = 1
    counted_up_to = 0
    next_value = _START_OF_VALUE.search(text)
    while next_value:
        start = next_value.start()
        line_number += text.count("\n", counted_up_to, start)
        counted_up_to = start
        line = Line(file.path, line_number)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise error_at(line, f"this is not JSON ({error.msg}).") from None
        if not isinstance(value, dict):
            raise error_at(line, "each clip must be a JSON object, in braces.")
        yield line_number, value
        next_value = _START_OF_VALUE.search(text, end)


def _unwrapped(value: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the clips in an object such as {"data": [{...}, ...]}, or else the object itself."""
    if len(value) == 1:
        (inside,) = value.values()
        if isinstance(inside, list) and all(isinstance(item, dict) for item in inside):
            return inside
    return [value]


def _flattened(clip: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Flattens a JSON object to text cells by column name: {"a": {"b": 1}} gives {"a.b": "1"}."""
    cells = {}
    for key, value in clip.items():
        if isinstance(value, dict):
            cells.update(_flattened(value, prefix=f"{prefix}{key}."))
        else:
            cells[prefix + key] = _as_cell(value)
    return cells


def _as_cell(value: Any) -> str:
    """Returns a JSON value as text. An array becomes a JSON list of strings, and null or NaN ""."""
    if isinstance(value, list):
        items = [str(item) for item in value if item is not None]
        return json.dumps(items, ensure_ascii=False)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).strip()
