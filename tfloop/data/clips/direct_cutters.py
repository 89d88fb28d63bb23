"""Cutters that copy a window's bytes from its record, and leave the values as they are stored."""

from collections.abc import Sequence

import numpy as np

from tfloop.audio_files.sound import LEVEL_STEP
from tfloop.data.clips import windows
from tfloop.data.clips.buffers import Buffers
from tfloop.data.clips.cutter import Crops, WindowCutter
from tfloop.data.clips.stored_clips import ClipOpener
from tfloop.data.index.index import Index
from tfloop.data.readers.base import Reader
from tfloop.data.readers.local import KeepingReader
from tfloop.data.rounding import divide_up
from tfloop.data.spec import DataSpec

# Below this many bytes a clip, switching between threads costs more than they gain.
WORTH_THREADS = 8 << 10

_QUICK_CHECK_SAMPLES = (
    64  # How many of a window's samples the quick check for silence reads, at most.
)
_QUICK_CHECK_MARGIN = 1.1  # So that rounding cannot pass a window that the full check rejects.
_BYTE = np.dtype(np.uint8)


class DirectCutter(WindowCutter):
    """Reads each window's bytes straight into the batch.

    The frames of all records must lie the same number of bytes apart, and need no resampling. A
    waveform's frame is one sample.
    """

    reader: Reader

    def __init__(self, index: Index, records: np.ndarray, spec: DataSpec, reader: Reader) -> None:
        self._columns = index.columns
        self._records = records
        self._window = spec.window
        self._is_waveform = not spec.schema.bins
        self._stride = int(index.columns["stride"][records[0]])
        self._frame_size = (spec.schema.bins or 1) * spec.schema.dtype.itemsize
        self._opener = ClipOpener(index, records, spec, reader)
        self._buffers = Buffers()
        self.shape = spec.input_shape
        self.dtype = spec.schema.dtype
        self.reader = reader
        self.parallel = spec.window * self._stride > WORTH_THREADS
        if self._is_waveform and self.dtype.kind == "i":
            bits = 8 * self.dtype.itemsize
            self.scale = 2.0 ** (1 - bits)

    def cut_at(self, clips: np.ndarray, starts: np.ndarray) -> np.ndarray:
        records = self._records[clips]
        is_clip = clips >= 0
        first_frames = np.maximum(starts, 0)
        silences = np.zeros_like(starts)  # How many zeros come before each clip.
        if self._is_waveform:
            silences = first_frames - starts
        available = self._columns["frames"][records] - first_frames
        counts = np.minimum(available, self._window - silences) * is_clip
        offsets = self._columns["start"][records] + first_frames * self._stride

        frames = self._buffers.array((len(clips), self._window, self._stride), _BYTE)
        rows = np.flatnonzero(is_clip)
        self._read_into(frames, rows, records[rows], offsets[rows], silences[rows], counts[rows])
        values = self._without_gaps(frames).view(self.dtype).reshape(len(clips), *self.shape)
        for row in np.flatnonzero(counts < self._window).tolist():
            windows.pad(values[row], int(silences[row]), int(counts[row]))
        return values

    def cut_at_random(self, clips: np.ndarray, draws: np.ndarray) -> Crops:
        """Cuts each clip's window at its first draw, and cuts silent ones again at later draws."""
        records = self._records[clips]
        spare = self._columns["frames"][records] - self._window
        starts = windows.uniform_starts(spare, draws[:, 0])
        crops = Crops(self.cut_at(clips, starts), starts)
        if not self._is_waveform or spare.max() <= 0:
            return crops

        def recut_if_silent(rows: Sequence[int]) -> None:
            for row in rows:
                clip = self._opener.open(clips[row])
                start = windows.random_start(clip, self._window, draws[row])
                if start != starts[row]:
                    starts[row] = start
                    crops.values[row] = self.cut_at(clips[row : row + 1], starts[row : row + 1])[0]

        may_be_silent = (spare > 0) & ~self._surely_audible(crops, records)
        self.reader.share_out(recut_if_silent, np.flatnonzero(may_be_silent).tolist())
        return crops

    def _surely_audible(self, crops: Crops, records: np.ndarray) -> np.ndarray:
        """Returns a mask of the windows that are certainly loud enough for `windows.random_start`.

        It reads only a few of the samples that that function checks, which is enough for nearly
        every window. False means that the window needs the full check.
        """
        spacing = LEVEL_STEP * divide_up(self._window, LEVEL_STEP * _QUICK_CHECK_SAMPLES)
        first_indices = -crops.starts % LEVEL_STEP
        indices = first_indices[:, None] + np.arange(0, self._window - LEVEL_STEP, spacing)
        samples = np.take_along_axis(crops.values, indices, axis=1)
        peaks = np.abs(samples, dtype=float).max(axis=1, initial=0)
        return peaks >= _QUICK_CHECK_MARGIN * windows.QUIET * self._columns["level"][records]

    def _read_into(
        self,
        frames: np.ndarray,
        rows: np.ndarray,
        records: np.ndarray,
        offsets: np.ndarray,
        silences: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        """Reads the stored part of each window. The rest of its row stays uninitialized.

        Args:
            frames: The batch's bytes, as [rows, window, stride].
            rows: The rows to fill. Each of the arrays below has one entry for each of them.
            records: The record to read from.
            offsets: The byte offset in the record of the first frame to read.
            silences: The index in the window where that frame goes, after any leading silence.
            counts: How many frames to read.
        """
        window = self._window
        stride = self._stride
        if isinstance(self.reader, KeepingReader) and not self.parallel:
            gathered = self.reader.gather(records, offsets - silences * stride, window * stride)
            frames[rows] = gathered.reshape(-1, window, stride)
            return
        begins = (rows * window + silences) * stride
        ends = begins + (counts - 1) * stride + self._frame_size
        memory = frames.reshape(-1).data
        views = [memory[begin:end] for begin, end in zip(begins.tolist(), ends.tolist())]
        self.reader.read_parts(records, offsets, views)

    def _without_gaps(self, frames: np.ndarray) -> np.ndarray:
        """Returns the bytes of frames without the headers that a feature list has between them."""
        if self._stride <= self._frame_size:
            return frames
        packed = self._buffers.array((len(frames), self._window, self._frame_size), _BYTE)
        packed[:] = frames[..., : self._frame_size]
        return packed


class BandCutter(DirectCutter):
    """Cuts spectrograms that are stored band by band, so that a window is spread over its record.

    It reads the whole spectrogram, since one read is quicker than one for each band.
    """

    def __init__(self, index: Index, records: np.ndarray, spec: DataSpec, reader: Reader) -> None:
        super().__init__(index, records, spec, reader)
        bytes_per_read = float(index.columns["span"][records].mean())
        self.parallel = bytes_per_read > WORTH_THREADS
        reader.allow_for(bytes_per_read)

    def cut_at(self, clips: np.ndarray, starts: np.ndarray) -> np.ndarray:
        values = self._buffers.array((len(clips), *self.shape), self.dtype)
        values[clips < 0] = 0
        bins = self.shape[1]
        records = self._records[clips]
        offsets = self._columns["start"][records]
        spans = self._columns["span"][records]

        def fill(jobs: Sequence[list[int]]) -> None:
            stored = np.empty(spans.max(), np.uint8)
            open_record = None
            for row, record, offset, span, start in jobs:
                if record != open_record:  # The windows of a clip follow each other.
                    self.reader.read_part(record, offset, stored.data[:span])
                    clip = stored[:span].view(self.dtype).reshape(bins, -1).T
                    open_record = record
                windows.cut(clip, start, values[row])

        jobs = np.stack([np.arange(len(clips)), records, offsets, spans, starts], axis=1)
        self.reader.share_out(fill, jobs[clips >= 0].tolist())
        return values
