"""What the index notes of each record: its audio, its id and its labels as stored."""

import contextlib
import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfloop.data.index import audio_columns
from tfloop.data.index.audio_columns import AudioColumns
from tfloop.data.index.columns import VOCABULARY, Columns
from tfloop.data.records import schema, wire
from tfloop.data.records.schema import Schema
from tfloop.errors import InputError

_KINDS = ("", *wire.KINDS.values())
_AUDIO_TYPES = ("i8", "i4", "i8", "f8", "f8", "i8", "i8", "i4")


class _LabelLists(NamedTuple):
    kinds: np.ndarray  # For each record, its place in _KINDS.
    counts: np.ndarray  # Of numbers.
    numbers: np.ndarray
    word_counts: np.ndarray
    words: Sequence[bytes]


def note(
    found: Schema, data: bytes, starts: np.ndarray, sizes: np.ndarray
) -> tuple[Columns, dict[int, str]]:
    """The notes of the records that are of use, and what is wrong with each other one."""
    with contextlib.suppress(wire.Unusual, InputError):
        return note_at_once(found, data, starts, sizes), {}
    notes, faults = note_one_by_one(found, data, starts, sizes)
    if faults and notes:  # The others may still be plain, and so quicker to read.
        with contextlib.suppress(wire.Unusual):
            notes = note_at_once(found, data, *(np.delete(a, [*faults]) for a in (starts, sizes)))
    return notes, faults


def note_at_once(found: Schema, data: bytes, starts: np.ndarray, sizes: np.ndarray) -> Columns:
    examples = wire.Examples(data, starts, sizes)
    audio = audio_columns.of_examples(found, examples)
    labels, ids = _all_labels(found.label_key, examples), _all_ids(found.id_key, examples)
    return _notes(audio._replace(start=audio.start - starts), labels, ids)


def note_one_by_one(
    found: Schema, data: bytes, starts: np.ndarray, sizes: np.ndarray
) -> tuple[Columns, dict[int, str]]:
    """With protobuf's parser, which reads any encoding but cannot tell where the audio lies."""
    rows, faults = [], {}
    for row, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist())):
        try:
            example = schema.parse(data[start : start + size])
            audio, labels = found.measure(example), _labels(found.label_key, example)
            rows.append((audio, *labels, _id(found.id_key, example)))
        except InputError as error:
            faults[row] = str(error)
    if not rows:
        return {}, faults
    audio, kinds, numbers, words, ids = zip(*rows)
    lists = _LabelLists(
        np.array(kinds),
        np.array([len(row) for row in numbers]),
        np.concatenate(numbers),
        np.array([len(row) for row in words]),
        [word for row in words for word in row],
    )
    return _notes(AudioColumns(*map(np.array, zip(*audio))), lists, ids), faults


def misfits(found: Schema, notes: Columns) -> dict[int, str]:
    """The records whose labels are of another type than the first ones."""
    kinds, first = notes["label_kind"], _label_kind(notes)
    return {
        row: f"{found.label_key!r} is a {_KINDS[kinds[row]]}, but a {first} in earlier records."
        for row in np.flatnonzero((kinds > 0) & (kinds != _KINDS.index(first))).tolist()
    }


def without_labels(notes: Columns) -> Columns:
    return {**notes, **_label_notes(_no_labels(len(notes["frames"])))}


def _notes(audio: AudioColumns, labels: _LabelLists, ids: Sequence[bytes]) -> Columns:
    content = np.array(list(map(zlib.crc32, ids, audio.content.tolist())))
    columns = zip(audio._replace(content=content)._asdict().items(), _AUDIO_TYPES)
    return {
        **{name: np.full(len(ids), column, dtype) for (name, column), dtype in columns},
        **_label_notes(labels),
        "id_size": np.fromiter(map(len, ids), np.int32),
        "ids": np.frombuffer(b"".join(ids), np.uint8),
    }


def _label_notes(labels: _LabelLists) -> Columns:
    """Numbers are noted sparsely, which suits both indices and multi-hot rows."""
    ends, entries = labels.counts.cumsum(), np.flatnonzero(labels.numbers)
    rows = np.searchsorted(ends, entries, "right")
    numbers = {word: number for number, word in enumerate(dict.fromkeys(labels.words))}
    return {
        "label_kind": labels.kinds.astype(np.int8),
        "label_count": labels.counts.astype(np.int32),
        "label_set": np.bincount(rows, minlength=len(ends)).astype(np.int32),
        "label_place": (entries - (ends - labels.counts)[rows]).astype(np.int32),
        "label_value": labels.numbers[entries].astype(np.float32),
        "word_count": labels.word_counts.astype(np.int32),
        "word": np.fromiter(map(numbers.get, labels.words), np.int32),
        VOCABULARY: np.array([word.decode(errors="backslashreplace") for word in numbers], str),
    }


def _no_labels(count: int) -> _LabelLists:
    zeros = np.zeros(count, int)
    return _LabelLists(zeros, zeros, np.zeros(0), zeros, ())


def _all_labels(key: str | None, examples: wire.Examples) -> _LabelLists:
    lists = _no_labels(examples.count)
    if key is None:
        return lists
    features = examples.feature(key)
    wire.require(len(features.start) == examples.count)
    kind, values = examples.values(features)
    if kind == "bytes_list":
        words = values.chosen(values.sizes > 0)
        word_counts = np.bincount(words.record, minlength=examples.count)
        lists = lists._replace(word_counts=word_counts, words=examples.strings(words))
        counts = np.bincount(values.record, minlength=examples.count)
    else:
        numbers, counts = examples.numbers(kind, values)
        lists = lists._replace(counts=counts, numbers=numbers)
    return lists._replace(kinds=(counts > 0) * _KINDS.index(kind))


def _labels(key: str | None, example: Any) -> tuple[int, np.ndarray, list[bytes]]:
    if key is None:
        return 0, np.zeros(0), []
    if key not in example.context.feature:
        if key in example.feature_lists.feature_list:
            raise InputError(f"{key!r} has labels per frame, but tfloop takes labels per clip.")
        raise schema.missing(example, key, "label_key")
    feature = example.context.feature[key]
    values, kind = schema.values_of(feature), feature.WhichOneof("kind")
    place = _KINDS.index(kind) if values else 0
    if kind == "bytes_list":
        return place, np.zeros(0), [word for word in values if word]
    return place, np.array(values, float), []


def _all_ids(key: str | None, examples: wire.Examples) -> list[bytes]:
    if not key:
        return [b""] * examples.count
    kind, values = examples.values(examples.feature(key))
    wire.require(kind != "float_list" and np.array_equal(values.record, np.arange(examples.count)))
    if kind == "bytes_list":
        return examples.strings(values)
    numbers, counts = examples.numbers(kind, values)
    wire.require(counts == 1)
    return [b"%d" % number for number in numbers.tolist()]


def _id(key: str | None, example: Any) -> bytes:
    features = example.context.feature
    for value in schema.values_of(features[key])[:1] if key and key in features else ():
        return value if isinstance(value, bytes) else str(value).encode()
    return b""


def _label_kind(notes: Mapping[str, np.ndarray]) -> str:
    return _KINDS[notes["label_kind"][np.argmax(notes["label_kind"] > 0)]]


@dataclasses.dataclass(frozen=True)
class StoredLabels:
    """The places and values of the non-zero entries of each record's list of labels.

    That holds indices, multi-hot rows and, through a vocabulary, text, before it is known which
    they are.
    """

    type: str
    counts: np.ndarray
    rows: np.ndarray
    places: np.ndarray
    values: np.ndarray
    words: list[str]

    @classmethod
    def of(cls, notes: Mapping[str, np.ndarray]) -> "StoredLabels":
        kind = _label_kind(notes)
        if kind != "bytes_list":
            counts, places = (notes[key].astype(np.int64) for key in ("label_count", "label_place"))
            rows = np.repeat(np.arange(len(counts)), notes["label_set"])
            return cls(kind, counts, rows, places, notes["label_value"], [])
        # Words are numbered as they first appear, however the records were grouped for indexing.
        used, firsts, inverse = np.unique(notes["word"], return_index=True, return_inverse=True)
        order, counts = np.argsort(firsts), notes["word_count"].astype(np.int64)
        values = np.argsort(order)[inverse].astype(np.float32)
        entries = np.flatnonzero(values)
        rows = np.repeat(np.arange(len(counts)), counts)[entries]
        places, words = entries - (counts.cumsum() - counts)[rows], notes[VOCABULARY][used[order]]
        return cls(kind, counts, rows, places, values[entries], words.tolist())

    def listed(self) -> tuple[np.ndarray, np.ndarray]:
        """The record and the value of every entry of every list, zeros too."""
        values = np.zeros(self.counts.sum(), np.float32)
        values[(self.counts.cumsum() - self.counts)[self.rows] + self.places] = self.values
        return np.repeat(np.arange(len(self.counts)), self.counts), values


def ids_in(notes: Mapping[str, np.ndarray]) -> list[str]:
    """Each record's id; empty where it has none."""
    data, ends = notes["ids"].tobytes(), notes["id_size"].cumsum().tolist()
    return [data[a:b].decode(errors="backslashreplace") for a, b in zip([0, *ends], ends)]
