"""Where the audio lies in each of many records, how long it is and how loud."""

import zlib
from typing import NamedTuple

import numpy as np

from tfloop.data.index import columns
from tfloop.data.records import wire
from tfloop.data.records.schema import Schema
from tfloop.data.records.wire import Examples, Spans, require
from tfloop.decoding import sound
from tfloop.decoding.sound import LEVEL_STEP

_SHORT = 600  # Up to this many values a record, one gather beats a loop over the records.
_FLOAT_TENSOR = (0x08, 0x01)  # How a serialized float32 tensor begins.


class AudioColumns(NamedTuple):
    """Each is one value, or one for each record."""

    frames: np.ndarray  # Samples or frames, at the record's own rate.
    rate: np.ndarray | int  # 0 if the record states none.
    content: np.ndarray  # A CRC.
    peak: np.ndarray | float = 0.0  # If the values are floats.
    level: np.ndarray | float = 0.0  # The peak of every 8th sample as stored, if `stride`.
    start: np.ndarray | int = -1  # Where the audio is, or -1 if only a parser can find it.
    span: np.ndarray | int = 0  # How many bytes it covers.
    stride: np.ndarray | int = 0  # Bytes from sample to sample or frame to frame; 0 if they vary.


def of_examples(schema: Schema, examples: Examples) -> AudioColumns:
    """Raises `Unusual` or `InputError` unless all of the records are of use, and plain."""
    features = examples.feature(schema.audio_key, sequence=schema.sequence)
    require(len(features.start) == examples.count)
    if schema.sequence:
        require(schema.bins and not schema.bins_first)
        require(schema.audio_format not in ("encoded", "tensor", "int64_list"))
        features = examples.frames(features)
    kind, values = examples.values(features)
    require(kind == schema.list_kind and len(values.start) == len(features.start))
    require((values.start > features.start) & (values.stop <= features.stop) & (values.sizes > 0))
    if schema.sequence:
        return _frame_lists(schema, examples, values)
    if schema.audio_format == "encoded":
        return _audio_files(examples, values)
    rate = _rates(schema, examples)
    if schema.audio_format == "int64_list":
        numbers, counts = examples.numbers(kind, values)
        require(schema.bins or np.abs(numbers).max() <= 2 ** (schema.pcm_bits - 1))
        content = _checksums(numbers.data.cast("B"), 8 * (counts.cumsum() - counts), 8 * counts)
        return AudioColumns(
            _frames(schema, counts), rate, content, 0, 0, values.start, values.sizes
        )
    if schema.audio_format == "tensor":
        require(examples.rows(values.start, 2) == _FLOAT_TENSOR)
        parts = examples.fields(values, skip=2)
        values = parts.chosen(parts.tag == wire.FOURTH)
        require(np.array_equal(values.record, np.arange(examples.count)))
    data, dtype, starts, sizes = examples.data, schema.dtype, values.start, values.sizes
    require(sizes % dtype.itemsize == 0)
    counts = sizes // dtype.itemsize
    return AudioColumns(
        _frames(schema, counts),
        rate,
        _checksums(memoryview(data), starts, sizes),
        _peaks(data, dtype, starts, counts) if dtype.kind == "f" else 0,
        0 if schema.bins else _peaks(data, dtype, starts, counts, LEVEL_STEP),
        starts,
        sizes,
        dtype.itemsize * (schema.bins or 1),
    )


def _frames(schema: Schema, counts: np.ndarray) -> np.ndarray:
    require((counts > 0) & (counts % (schema.bins or 1) == 0))
    return counts // (schema.bins or 1)


def _frame_lists(schema: Schema, examples: Examples, frames: Spans) -> AudioColumns:
    dtype, counts = schema.dtype, np.bincount(frames.record, minlength=examples.count)
    size, firsts = (schema.bins or 0) * dtype.itemsize, counts.cumsum() - counts
    require(counts > 0)
    require(frames.sizes == size)
    steps = np.diff(frames.start)[np.diff(frames.record) == 0]
    require(steps == steps[:1])
    stride, starts = int(steps[0]) if len(steps) else size, frames.start[firsts]
    values = examples.rows(frames.start, size).reshape(-1)
    content, floats = _checksums(values.data, size * firsts, size * counts), dtype.kind == "f"
    peak = np.maximum.reduceat(np.abs(values.view(dtype)), firsts * schema.bins) if floats else 0
    return AudioColumns(counts, 0, content, peak, 0, starts, stride * (counts - 1) + size, stride)


def _audio_files(examples: Examples, files: Spans) -> AudioColumns:
    view, rows = memoryview(examples.data), []
    for start, stop in zip(files.start.tolist(), files.stop.tolist()):
        if plain := sound.plain_wav(view[start:stop]):
            offset, frames, channels, rate = plain
            rows.append((frames, rate, start + offset, 2 * channels * frames, 2 * channels))
        else:
            rows.append((*sound.checked(examples.data[start:stop]), start, stop - start, 0))
    frames, rates, starts, spans, strides = np.array(rows).T
    require(frames > 0)
    levels, mono = np.zeros(len(rows)), strides == 2
    levels[mono] = _peaks(examples.data, np.dtype("<i2"), starts[mono], frames[mono], LEVEL_STEP)
    content = _checksums(view, files.start, files.sizes)
    return AudioColumns(frames, rates, content, 0, levels, starts, spans, strides)


def _rates(schema: Schema, examples: Examples) -> np.ndarray:
    rates = np.zeros(examples.count, np.int64)
    if schema.rate_key:
        kind, values = examples.values(examples.feature(schema.rate_key))
        require(kind != "bytes_list")
        numbers, counts = examples.numbers(kind, values)
        require((numbers >= 1) & (numbers < 2**31))
        rates[counts > 0] = numbers[(counts.cumsum() - counts)[counts > 0]]
    return rates


def _checksums(data: memoryview, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    spans = zip(starts.tolist(), (starts + sizes).tolist())
    return np.array([zlib.crc32(data[start:stop]) for start, stop in spans], np.int64)


def _peaks(
    data: bytes, dtype: np.dtype, starts: np.ndarray, counts: np.ndarray, step: int = 1
) -> np.ndarray:
    """The greatest magnitude among every `step`th value of each run."""
    if not len(starts):
        return np.zeros(0)
    counts, step = -(-counts // step), step * dtype.itemsize
    if counts.mean() <= _SHORT:
        at_any_byte: np.ndarray = np.ndarray(len(data) - dtype.itemsize + 1, dtype, data, 0, 1)
        values = at_any_byte[columns.ranges(starts, counts, step)]
        return np.maximum.reduceat(np.abs(values, dtype=float), counts.cumsum() - counts)
    runs = (np.ndarray(n, dtype, data, at, step).copy() for at, n in zip(starts, counts))
    return np.abs(np.array([(run.min(), run.max()) for run in runs], float)).max(1)
