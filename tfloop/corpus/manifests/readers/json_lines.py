"""One JSON object a clip, as NeMo and Hugging Face's audio folders have them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tfloop.corpus.entries import Line
from tfloop.corpus.manifests.table import Table
from tfloop.errors import InputError

LAYOUT = "JSON"


def read(path: str, lines: list[str]) -> Table | None:
    start = "".join(lines[:9]).lstrip()
    if not re.match(r'(\[\s*)?\{\s*"', start) and not path.lower().endswith((".json", ".jsonl")):
        return None
    objects = [(Line(path, number), dict(_cells(own))) for number, own in _objects(path, lines)]
    header = list(dict.fromkeys(key for _, own in objects for key in own))
    rows = [(line, [own.get(key, "") for key in header]) for line, own in objects]
    return Table(path, ",", header, rows, LAYOUT)


def _objects(path: str, lines: list[str]) -> Iterator[tuple[int, dict]]:
    """With their line numbers. They may span lines, and stand in an array or under one key."""
    text, decoder, number, last = "\n".join(lines), json.JSONDecoder(strict=False), 1, 0
    between = re.compile(r"[\s,\[\]]*")
    at = between.match(text).end()  # type: ignore[union-attr]
    while at < len(text):
        number, last = number + text.count("\n", last, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: this is not JSON ({error.msg}).") from None
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {number}: each clip must be a JSON object, in braces.")
        inside = next(iter(value.values())) if len(value) == 1 else None
        wrapped = isinstance(inside, list) and all(isinstance(own, dict) for own in inside)
        yield from ((number, own) for own in (inside or () if wrapped else [value]))
        at = between.match(text, at).end()  # type: ignore[union-attr]


def _cells(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, own in value.items():
        if isinstance(own, dict):
            yield from _cells(own, f"{prefix}{key}.")
        elif isinstance(own, list):
            items = [str(item) for item in own if item is not None]
            yield prefix + key, json.dumps(items, ensure_ascii=False)
        else:
            yield prefix + key, "" if own is None or own != own else str(own).strip()
