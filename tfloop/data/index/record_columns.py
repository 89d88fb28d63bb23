"""Fills the index's columns about the content of records: their audio, labels and ids.

The functions take a buffer `data`, and the `starts` and `sizes` of the records in it.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.data.index import audio_columns, label_columns
from tfloop.data.index.audio_columns import AudioColumns
from tfloop.data.index.columns import Columns
from tfloop.data.index.label_columns import LabelLists
from tfloop.data.records import wire
from tfloop.data.records.schema import Schema, first_value, parse, values_of
from tfloop.errors import InputError, MissingPackage

_VALUE_SEPARATOR = "\0\x1f\0"  # It has three bytes, so that no binary hash is likely to hold it.


@dataclasses.dataclass(frozen=True)
class ExactValuesSchema(Schema):
    """A schema under which the column of ids holds all values of the feature `id_key`.

    Groups and folds are indexed so, since the columns of labels round large integers to float32.
    """

    exact_values: bool = True  # It gives such an index a cache entry of its own.


class Indexed(NamedTuple):
    """What came of indexing some records."""

    columns: Columns  # Of the usable records.
    faults: dict[int, str]  # What is wrong with each other one, by its position among the records.


def index_records(schema: Schema, data: bytes, starts: np.ndarray, sizes: np.ndarray) -> Indexed:
    """Returns the index columns of the usable records in `data`, and the faults of the others.

    `starts` and `sizes` locate the records. They are parsed all at once in NumPy if possible, and
    else one by one with protobuf's parser.
    """
    with contextlib.suppress(wire.NeedsParser, InputError):
        return Indexed(index_in_numpy(schema, data, starts, sizes), faults={})
    columns, faults = index_with_parser(schema, data, starts, sizes)
    if faults and columns:
        # The usable records may still be encoded as usual. Training reads them more quickly if
        # the index says where their audio lies.
        usable_starts = np.delete(starts, list(faults))
        usable_sizes = np.delete(sizes, list(faults))
        with contextlib.suppress(wire.NeedsParser):
            columns = index_in_numpy(schema, data, usable_starts, usable_sizes)
    return Indexed(columns, faults)


def index_in_numpy(schema: Schema, data: bytes, starts: np.ndarray, sizes: np.ndarray) -> Columns:
    """Indexes all records at once. Raises `NeedsParser` or `InputError` if any is unusual."""
    examples = wire.Examples(data, starts, sizes)
    audio = audio_columns.of_examples(schema, examples)
    audio = audio._replace(start=audio.start - starts)
    labels = label_columns.of_examples(schema.label_key, examples)
    ids = _ids_of_examples(schema.id_key, examples)
    return _as_columns(audio, labels, ids)


def index_with_parser(
    schema: Schema, data: bytes, starts: np.ndarray, sizes: np.ndarray
) -> Indexed:
    """Indexes the records one by one with protobuf's parser.

    That reads any encoding and names each fault, but cannot tell where the audio lies.
    """
    summaries = []
    label_lists = []
    ids = []
    faults = {}
    for position, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist())):
        try:
            example = parse(data[start : start + size])
            summary = schema.summarize(example)
            labels = label_columns.of_parsed_example(schema.label_key, example)
        except MissingPackage:
            raise
        except InputError as error:
            faults[position] = str(error)
            continue
        summaries.append(summary)
        label_lists.append(labels)
        ids.append(_id_of_parsed_example(schema, example))
    if not summaries:
        return Indexed({}, faults)
    audio = AudioColumns(
        frames=np.array([summary.frames for summary in summaries]),
        rate=np.array([summary.rate for summary in summaries]),
        content=np.array([summary.content for summary in summaries]),
        peak=np.array([summary.peak for summary in summaries]),
    )
    return Indexed(_as_columns(audio, LabelLists.joined(label_lists), ids), faults)


def ids_in(columns: Columns) -> list[str]:
    """Returns each record's id from an index's columns, with "" where a record has none."""
    data = columns["ids"].tobytes()
    stops = columns["id_size"].cumsum().tolist()
    starts = [0, *stops]
    return [
        data[start:stop].decode(errors="backslashreplace") for start, stop in zip(starts, stops)
    ]


def distinct_ids_in(columns: Columns) -> list[str]:
    """Returns each record's id. A record without one gets an id that no other has."""
    return [stored_id or f"\0{record}" for record, stored_id in enumerate(ids_in(columns))]


def exact_values_in(columns: Columns) -> list[list[str]]:
    """Returns each record's values that are not empty, from an index by an `ExactValuesSchema`."""
    return [list(filter(None, text.split(_VALUE_SEPARATOR))) for text in ids_in(columns)]


def _as_columns(audio: AudioColumns, labels: LabelLists, ids: Sequence[bytes]) -> Columns:
    """Puts some records' audio, labels and ids into the form in which the index stores them."""
    # Each audio's CRC is continued over the record's id.
    audio_and_id_crcs = list(map(zlib.crc32, ids, audio.content.tolist()))
    audio = audio._replace(content=np.array(audio_and_id_crcs))
    columns = {}
    for name, values in audio._asdict().items():
        columns[name] = np.full(len(ids), values, audio_columns.DTYPES[name])
    columns.update(labels.as_columns())
    columns["id_size"] = np.fromiter(map(len, ids), np.int32)
    columns["ids"] = np.frombuffer(b"".join(ids), np.uint8)
    return columns


def _ids_of_examples(key: str | None, examples: wire.Examples) -> list[bytes]:
    """Reads the ids of many records at once. Each must have one string or one integer."""
    if not key:
        return [b""] * examples.count
    list_type, values = examples.values(examples.feature(key))
    wire.require(list_type != "float_list")
    wire.require(np.array_equal(values.record, np.arange(examples.count)))
    if list_type == "bytes_list":
        return examples.strings(values)
    numbers, counts = examples.numbers(list_type, values)
    wire.require(counts == 1)
    return [b"%d" % number for number in numbers.tolist()]


def _id_of_parsed_example(schema: Schema, example: tf.train.SequenceExample) -> bytes:
    """Returns a parsed record's entry in the column of ids, which is b"" if it has no id."""
    value = first_value(example, schema.id_key)
    if value is None:
        return b""
    if isinstance(schema, ExactValuesSchema):
        values = values_of(example.context.feature[schema.id_key])
        return _VALUE_SEPARATOR.encode().join(map(_as_text, values))
    return _as_text(value)


def _as_text(value: bytes | float) -> bytes:
    if isinstance(value, bytes):
        return value
    return str(value).encode()
