"""What the index notes of each record: its length, a checksum, its id and its labels as stored."""

import dataclasses
import zlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfloop.data.records import schema
from tfloop.data.records.index import Visitor
from tfloop.data.records.schema import Schema
from tfloop.errors import InputError


class Cataloguer(Visitor):
    """Labels are noted sparsely, as the places and values of the non-zero entries of their list.

    That holds indices, multi-hot rows and, through a vocabulary, text, before it is known which
    they are.
    """

    def __init__(self, found: Schema) -> None:
        self._schema = found
        self.recipe = dataclasses.asdict(found)
        integers = ("length", "label_count", "label_row", "label_place", "id_end", "content")
        self._columns: dict[str, Any] = {name: array("q") for name in integers}
        self._columns.update(label_value=array("f"), peak=array("d"), ids=array("B"))
        self._words: dict[bytes, int] = {}
        self._label_type = ""

    def visit(self, record: bytes) -> None:
        example, columns = schema.parse(record), self._columns
        length, peak, content = self._schema.measure(example)
        labels = self._labels(example)
        row = len(columns["length"])
        for place, value in enumerate(labels):
            if value:
                columns["label_row"].append(row)
                columns["label_place"].append(place)
                columns["label_value"].append(value)
        columns["label_count"].append(len(labels))
        columns["length"].append(length)
        columns["peak"].append(peak)
        if (key := self._schema.id_key) and key in example.context.feature:
            for value in schema.values_of(example.context.feature[key])[:1]:
                name = value if isinstance(value, bytes) else str(value).encode()
                columns["ids"].frombytes(name)
                content = zlib.crc32(name, content)
        columns["content"].append(content)
        columns["id_end"].append(len(columns["ids"]))

    def notes(self) -> dict[str, np.ndarray]:
        words = [word.decode(errors="backslashreplace") for word in self._words]
        return {
            **{name: np.asarray(column) for name, column in self._columns.items()},
            "words": np.array(words, str),
            "label_type": np.array(self._label_type),
        }

    def _labels(self, example: Any) -> Sequence[float]:
        key = self._schema.label_key
        if key is None:
            return ()
        if key not in example.context.feature:
            if key in example.feature_lists.feature_list:
                raise InputError(f"{key!r} has labels per frame, but tfloop takes labels per clip.")
            raise schema.missing(example, key, "label_key")
        feature = example.context.feature[key]
        values, kind = schema.values_of(feature), feature.WhichOneof("kind")
        if values:
            self._label_type = self._label_type or kind
            if kind != self._label_type:
                raise InputError(
                    f"{key!r} is a {kind}, but a {self._label_type} in earlier records."
                )
        if kind == "bytes_list":
            return [self._words.setdefault(word, len(self._words)) for word in values if word]
        return values


@dataclasses.dataclass(frozen=True)
class StoredLabels:
    """The labels that a `Cataloguer` noted."""

    type: str
    counts: np.ndarray
    rows: np.ndarray
    places: np.ndarray
    values: np.ndarray
    words: list[str]

    @classmethod
    def of(cls, notes: Mapping[str, np.ndarray]) -> "StoredLabels":
        columns = {f"{n}s": notes[f"label_{n}"] for n in ("count", "row", "place", "value")}
        return cls(type=str(notes["label_type"]), words=notes["words"].tolist(), **columns)

    def listed(self) -> tuple[np.ndarray, np.ndarray]:
        """The record and the value of every entry of every list, zeros too."""
        values = np.zeros(self.counts.sum(), np.float32)
        values[(self.counts.cumsum() - self.counts)[self.rows] + self.places] = self.values
        return np.repeat(np.arange(len(self.counts)), self.counts), values


def ids_in(notes: Mapping[str, np.ndarray]) -> list[str]:
    """Each record's id; empty where it has none."""
    data, ends = notes["ids"].tobytes(), notes["id_end"].tolist()
    return [data[a:b].decode(errors="backslashreplace") for a, b in zip([0, *ends], ends)]
