"""Fills a batch with windows of clips."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfloop.data.clips import windows
from tfloop.data.clips.buffers import Buffers
from tfloop.data.readers.local import Reader
from tfloop.data.spec import DataSpec


class WindowReader:
    """Cuts windows from clips that `read` gives whole, or as objects that can be sliced.

    Attributes:
        shape, dtype: Of a window.
        scale: What turns their values into the model's inputs.
        parallel: Whether batches are worth making on several cores.
    """

    dtype, scale = np.dtype("float32"), 1.0

    def __init__(
        self, spec: DataSpec, read: Callable[[int], Any], reader: Reader | None, parallel: bool
    ) -> None:
        self.spec, self.reader, self.parallel, self._clip = spec, reader, parallel, read
        self.shape, self.buffers = spec.input_shape, Buffers()

    def remember(self, count: int) -> None:
        """Keeps the last few clips, since a long one spans many batches."""
        self._clip = functools.lru_cache(count)(self._clip)

    def at(self, clips: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The window of each clip from its start on; zeros where the clip's number is -1."""
        return self._cut(clips, lambda clip, row: int(starts[row]))

    def at_random(self, clips: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """A window of each clip, placed by its row of uniform draws."""
        window = self.spec.window
        return self._cut(clips, lambda clip, row: windows.random_start(clip, window, draws[row]))

    def _cut(self, clips: np.ndarray, start: Callable[[Any, int], int]) -> np.ndarray:
        x = self.buffers.array((len(clips), *self.spec.input_shape), self.dtype)

        def fill(rows: Sequence[tuple[int, int]]) -> None:
            last, clip = -1, None
            for row, number in rows:
                if number < 0:
                    x[row] = 0
                    continue
                last, clip = number, clip if number == last else self._clip(number)
                windows.cut(clip, start(clip, row), x[row])

        rows = list(enumerate(clips.tolist()))
        if self.reader:
            self.reader.share_out(fill, rows)
        else:
            fill(rows)
        return x
