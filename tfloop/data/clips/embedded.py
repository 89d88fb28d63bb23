"""Clips whose windows have been through a frozen backbone, so that batches hold embeddings."""

from collections.abc import Sequence

import numpy as np

from tfloop.data.clips import windows
from tfloop.data.clips.clips import Clips
from tfloop.data.clips.cutter import WindowReader
from tfloop.data.readers.bucket import AccessPlan


class EmbeddedClips(Clips):
    """They are `clips` in all else, so a run is the same data with or without the cache.

    Args:
        places: Of `clips` among all that were embedded.
        owners: The clip of each window, as `windows.cover` gives them.
        parts: Together, a row for each window: its embedding, and then its loudest sample.
    """

    def __init__(
        self,
        clips: Clips,
        places: np.ndarray,
        owners: np.ndarray,
        parts: Sequence[np.ndarray],
    ) -> None:
        self.spec, self.lengths, self.labels = clips.spec, clips.lengths, clips.labels
        self.checksums, self._clips = clips.checksums, clips
        self._reader = _Rows(clips, places, owners, parts)

    def window_reader(self, visits: AccessPlan) -> WindowReader:
        return self._reader

    def ids(self) -> list[str]:
        return self._clips.ids()

    def sample(self, most: int) -> np.ndarray:
        """The embeddings of some clips, spread evenly, each of a window that is not silent."""
        clips = np.arange(0, len(self), -(-len(self) // most))
        return self._reader.at_random(clips, np.random.default_rng(0).random((len(clips), 4)))


class _Rows(WindowReader):
    def __init__(
        self,
        clips: Clips,
        places: np.ndarray,
        owners: np.ndarray,
        parts: Sequence[np.ndarray],
    ) -> None:
        super().__init__(clips.spec, int, None, False)
        self.shape, self._parts = (parts[0].shape[1] - 1,), parts
        self._edges, self._counts = np.cumsum([0, *map(len, parts)]), np.bincount(owners)
        self._firsts = self._counts.cumsum() - self._counts
        peaks = np.concatenate([part[:, -1] for part in parts])
        self._heard = peaks >= windows.QUIET * np.maximum.reduceat(peaks, self._firsts)[owners]
        self._firsts, self._counts = self._firsts[places], self._counts[places]

    def at(self, clips: np.ndarray, starts: np.ndarray) -> np.ndarray:
        places = np.clip(-(-starts // self.spec.hop), 0, self._counts[clips] - 1)
        x = self._rows(self._firsts[clips] + places)
        x[clips < 0] = 0
        return x

    def at_random(self, clips: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """As for audio, later draws replace a silent window."""
        tried = self._firsts[clips, None] + (draws * self._counts[clips, None]).astype(int)
        return self._rows(tried[np.arange(len(clips)), self._heard[tried].argmax(1)])

    def _rows(self, numbers: np.ndarray) -> np.ndarray:
        x = np.empty((len(numbers), *self.shape), self.dtype)
        homes = np.searchsorted(self._edges, numbers, "right") - 1
        for home in np.unique(homes).tolist():
            x[homes == home] = self._parts[home][numbers[homes == home] - self._edges[home], :-1]
        return x
