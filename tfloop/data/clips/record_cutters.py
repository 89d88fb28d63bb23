"""Windows of clips in TFRecords, read as directly as their form allows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfloop.data.clips import windows
from tfloop.data.clips.cutter import WindowReader
from tfloop.data.index.index import Index
from tfloop.data.readers import bucket
from tfloop.data.readers.bucket import AccessPlan
from tfloop.data.readers.local import KeepingReader, Reader
from tfloop.data.records import schema, wire
from tfloop.data.spec import DataSpec
from tfloop.decoding import sound
from tfloop.errors import InputError

# In bytes: the most that a set may hold as float32 to be kept, and what a clip costs beyond that.
_MOST_KEPT, _OVERHEAD = 256 << 20, 400
# Below this many bytes a clip, threads spend more on taking turns than they gain.
_WORTH_THREADS = 8 << 10
_SENT_AS_STORED = ("int8", "int16", "float16", "float32")
_GLANCES = 64


def window_reader(
    index: Index, records: np.ndarray, spec: DataSpec, visits: AccessPlan
) -> WindowReader:
    found, reader = spec.schema, bucket.reader_for(index, records, visits)
    strides, rates, lengths = (
        index.columns[name][records] for name in ("stride", "rate", "length")
    )
    small = 4 * int(lengths.sum()) * (found.bins or 1) + _OVERHEAD * len(records) <= _MOST_KEPT
    sizes = index.columns["size"][records]
    sent = found.dtype.name in _SENT_AS_STORED or (found.bins and found.dtype == np.uint8)
    at_rate = np.isin(rates, (0, found.sample_rate or 0)).all()
    alike = strides.min() == strides.max() > 0 and (
        found.bins or strides[0] == found.dtype.itemsize
    )
    if sent and at_rate and alike:
        if small and sizes.sum() <= _MOST_KEPT and not index.remote:
            reader = KeepingReader(reader, index, records, _WORTH_THREADS)
        return (_BandWindows if found.bins_first else _DirectWindows)(index, records, spec, reader)
    read = functools.partial(_clip, index, records, spec, reader, small)
    reader.allow_for(sizes.mean() + 4 * lengths.mean() * (found.bins or 1))
    parallel = sizes.mean() > _WORTH_THREADS or not strides.all()
    return WindowReader(spec, functools.cache(read) if small else read, reader, bool(parallel))


def _clip(
    index: Index, records: np.ndarray, spec: DataSpec, reader: Reader, whole: bool, number: int
) -> Any:
    record, found = int(records[number]), spec.schema
    start, span, stride, rate = (
        int(index.columns[k][record]) for k in ("start", "span", "stride", "rate")
    )
    if stride:
        clip = _StoredClip(index, record, spec, reader)
        sliceable = not (whole or found.bins_first) and rate in (0, found.sample_rate)
        return clip if sliceable else found.resampled(clip[0 : len(clip)], rate)
    data = reader.read(record)
    try:
        if start < 0:
            return found.clip(schema.parse(bytes(data)))
        if found.audio_format == "encoded":
            return sound.decode(bytes(data[start : start + span]), found.sample_rate)[0]
        numbers = wire.integers(np.frombuffer(data, np.uint8, span, start))
        return found.resampled(found.shaped(numbers), rate)
    except InputError as error:
        raise InputError(f"{index.where(record)}: {error}") from error


class _StoredClip:
    """A clip whose slices are read from its record when they are asked for."""

    def __init__(self, index: Index, record: int, spec: DataSpec, reader: Reader) -> None:
        self._record, self._schema, self._reader = record, spec.schema, reader
        self._start, self._stride, self._frames = (
            int(index.columns[name][record]) for name in ("start", "stride", "frames")
        )
        self.ndim, dtype = len(spec.input_shape), spec.schema.dtype
        # The index has the level of one channel's values, with their sign.
        noted = self._stride == dtype.itemsize and self.ndim == 1 and dtype.kind != "u"
        self.level = None
        if noted:
            level = index.columns["level"][record : record + 1]
            self.level = np.abs(spec.schema.shaped((-level).astype(dtype)))[0]

    def __len__(self) -> int:
        return self._frames

    def __getitem__(self, span: slice) -> np.ndarray:
        (first, stop, _), found, stride = span.indices(self._frames), self._schema, self._stride
        size = found.bins * found.dtype.itemsize if found.bins else stride
        frames = np.empty((stop - first, stride), np.uint8)
        view = frames.reshape(-1).data[: frames.size - stride + size]
        self._reader.read_part(self._record, self._start + first * stride, view)
        values = found.shaped(np.ascontiguousarray(frames[:, :size]).view(found.dtype).reshape(-1))
        channels = 1 if found.bins else size // found.dtype.itemsize
        return values if channels == 1 else values.reshape(-1, channels).mean(axis=1)


class _DirectWindows(WindowReader):
    """Reads each window's bytes straight into the batch, and leaves them as they are stored."""

    reader: Reader

    def __init__(self, index: Index, records: np.ndarray, spec: DataSpec, reader: Reader) -> None:
        self._index, self._records, self.dtype = index, records, spec.schema.dtype
        self._stride = int(index.columns["stride"][records[0]])
        self._frame_size = (spec.schema.bins or 1) * self.dtype.itemsize
        if self.dtype.kind == "i" and not spec.schema.bins:
            self.scale = 2.0 ** (1 - 8 * self.dtype.itemsize)
        read = functools.partial(_clip, index, records, spec, reader, False)
        super().__init__(spec, read, reader, self.bytes_read(spec) > _WORTH_THREADS)

    def bytes_read(self, spec: DataSpec) -> float:
        """For one window."""
        return spec.window * self._stride

    def at(self, clips: np.ndarray, starts: np.ndarray) -> np.ndarray:
        window, stride, notes = self.spec.window, self._stride, self._index.columns
        records, rows = self._records[clips], np.flatnonzero(clips >= 0)
        firsts = np.maximum(starts, 0)
        pads = 0 * starts if self.spec.schema.bins else firsts - starts
        counts = np.minimum(notes["frames"][records] - firsts, window - pads) * (clips >= 0)
        space = self.buffers.array((len(clips), window, stride), np.dtype(np.uint8))
        offsets = (notes["start"][records] + firsts * stride)[rows]
        if isinstance(self.reader, KeepingReader) and not self.parallel:
            rough = self.reader.gather(
                records[rows], offsets - pads[rows] * stride, window * stride
            )
            space[rows] = rough.reshape(-1, window, stride)
        else:
            begins, view = (rows * window + pads[rows]) * stride, space.reshape(-1).data
            ends = begins + (counts[rows] - 1) * stride + self._frame_size
            views = [view[begin:end] for begin, end in zip(begins.tolist(), ends.tolist())]
            self.reader.read_parts(records[rows], offsets, views)
        if stride > self._frame_size:  # The frames of a feature list have headers between them.
            spaced = space
            space = self.buffers.array((len(clips), window, self._frame_size), space.dtype)
            space[:] = spaced[..., : self._frame_size]
        x = space.view(self.dtype).reshape(len(clips), *self.spec.input_shape)
        for row in np.flatnonzero(counts < window).tolist():
            windows.pad(x[row], int(pads[row]), int(counts[row]))
        return x

    def at_random(self, clips: np.ndarray, draws: np.ndarray) -> np.ndarray:
        window, records = self.spec.window, self._records[clips]
        spare = self._index.columns["frames"][records] - window
        starts = windows.first_starts(spare, draws[:, 0])
        x = self.at(clips, starts)
        if self.spec.schema.bins or spare.max() <= 0:
            return x
        # A glance at some of the samples that `random_start` looks at clears nearly every window.
        step = sound.LEVEL_STEP
        places = (-starts % step)[:, None] + np.arange(
            0, window - step, step * -(-window // (step * _GLANCES))
        )
        seen = np.abs(np.take_along_axis(x, places, 1), dtype=float).max(1, initial=0)
        clear = seen >= 1.1 * windows.QUIET * self._index.columns["level"][records]

        def look_closely(rows: Sequence[int]) -> None:
            for row in rows:
                start = windows.random_start(self._clip(clips[row]), window, draws[row])
                if start != starts[row]:
                    x[row] = self.at(clips[row : row + 1], np.array([start]))[0]

        self.reader.share_out(look_closely, np.flatnonzero((spare > 0) & ~clear).tolist())
        return x


class _BandWindows(_DirectWindows):
    """For spectrograms that are stored band by band, so that a window is spread over its record.

    One read of it all is quicker than one for each band.
    """

    def __init__(self, index: Index, records: np.ndarray, spec: DataSpec, reader: Reader) -> None:
        super().__init__(index, records, spec, reader)
        reader.allow_for(self.bytes_read(spec))

    def bytes_read(self, spec: DataSpec) -> float:
        return float(self._index.columns["span"][self._records].mean())

    def at(self, clips: np.ndarray, starts: np.ndarray) -> np.ndarray:
        x = self.buffers.array((len(clips), *self.spec.input_shape), self.dtype)
        records = self._records[clips]
        offsets, spans = (self._index.columns[name][records] for name in ("start", "span"))
        x[clips < 0] = 0

        def fill(rows: Sequence[list[int]]) -> None:
            space, last = np.empty(spans.max(), np.uint8), -1
            for row, record, offset, span, start in rows:
                if record != last:
                    self.reader.read_part(last := record, offset, space.data[:span])
                    clip = space[:span].view(self.dtype).reshape(x.shape[2], -1).T
                windows.cut(clip, start, x[row])

        table = np.stack([np.arange(len(clips)), records, offsets, spans, starts], 1)
        self.reader.share_out(fill, table[clips >= 0].tolist())
        return x
