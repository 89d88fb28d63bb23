"""Batches of windows from a set of clips: random and augmented, or covering each clip."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cores import available_cores
from tfloop.data import windows
from tfloop.data.batch import DRAWS, Batch
from tfloop.data.clips import Clips
from tfloop.data.loader import Loader, Request
from tfloop.data.sampler import Sampler

_MOST_THREADS, _CROP_DRAWS = 8, 4


class _ClipLoader(Loader):
    def __init__(self, clips: Clips, request: Request, soft: bool) -> None:
        self._clips, self.placement = clips, request.placement
        self._labels = None if request.use == "predict" else clips.labels
        spec, labels = clips.spec, self._labels
        self.spec, self.fingerprint = spec, clips.fingerprint()
        classes = len(spec.classes.names) if spec.classes else 0
        self.threads = max(1, min(_MOST_THREADS, available_cores() - 1)) if clips.slow else 1
        exclusive = spec.classes is not None and spec.classes.exclusive
        self._indices = (
            exclusive and not soft and labels is not None and bool(np.all(labels.values == 1))
        )
        y = tf.TensorSpec([None], tf.int64) if self._indices else tf.TensorSpec([None, classes])
        self.batch_spec = Batch(tf.TensorSpec([None, *spec.input_shape]), labels and y)

    def ids(self) -> list[str]:
        return self._clips.ids()

    def _blank(self, rows: int) -> np.ndarray:
        return np.zeros((rows, *self._clips.spec.input_shape), np.float32)

    def _targets(self, clips: np.ndarray) -> Any:
        if self._labels is None:
            return None
        rows = self._labels.dense(clips)
        return rows.argmax(1) if self._indices else rows


class TrainingLoader(_ClipLoader):
    """One random window a clip. All that is random is drawn for the whole global batch."""

    def __init__(
        self, clips: Clips, request: Request, *, mixup: float, gain_db: float, balance: bool
    ) -> None:
        super().__init__(clips, request, soft=bool(mixup))
        self._mixup, self._gain_db = mixup, gain_db
        weights = clips.labels.balancing_weights() if balance and clips.labels else None
        self.sampler = Sampler(len(clips), request.batch_size, request.seed, weights)
        self.batch_spec = self.batch_spec._replace(draws=tf.TensorSpec([None, DRAWS]))

    def load_rows(self, number: int, rows: slice) -> Batch:
        chosen, random = self.sampler.examples(number), self.sampler.random(number)
        size = len(chosen)
        crops, gains = random.random((size, _CROP_DRAWS)), random.uniform(-1, 1, size)
        draws = random.random((size, DRAWS), np.float32)
        own = np.arange(size)[rows]
        # An example is mixed with the next, so a worker reads one clip beyond its share.
        read = np.append(own, (own[-1:] + 1) % size) if self._mixup else own
        x, y = self._blank(len(read)), self._targets(chosen[read])
        for out, row in zip(x, read):
            clip = self._clips.read(chosen[row])
            windows.cut(clip, windows.random_start(clip, len(out), crops[row]), out)
        if self._gain_db:
            x *= (10 ** (gains[read, None] * self._gain_db / 20)).astype(np.float32)
        if self._mixup:
            shares = random.beta(self._mixup, self._mixup, size)[own].astype(np.float32)
            x, y = (_mixed(values, np.minimum(shares, 1 - shares)) for values in (x, y))
        return Batch(x, y, draws=draws[own])


def _mixed(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    mixed = values[1:] - values[:-1]
    mixed *= shares.reshape(-1, *[1] * (values.ndim - 1))
    mixed += values[:-1]
    return mixed


class CoveringLoader(_ClipLoader):
    """The windows that cover each clip. Unless `pooled`, each is an example of its own."""

    def __init__(self, clips: Clips, request: Request, *, pooled: bool = True) -> None:
        super().__init__(clips, request, soft=False)
        self._owners, self._starts = windows.cover(clips.lengths, clips.spec, not pooled)
        replicas = request.placement.replicas
        # A long clip spans many batches, and should be decoded once.
        self._read = functools.lru_cache(request.placement.local + 1)(clips.read)
        self._lanes = None
        if pooled and len(self._owners) > len(clips):
            self._lanes = windows.lanes(self._owners, replicas, -(-request.batch_size // replicas))
            self._last = np.append(self._owners[1:] != self._owners[:-1], True)
            self.sampler = Sampler(self._lanes.size, self._lanes[0].size, None)
            flags = {
                "clip": tf.TensorSpec([None], tf.int64),
                "last": tf.TensorSpec([None], tf.bool),
            }
            self.batch_spec = self.batch_spec._replace(**flags)
        else:
            self.sampler = Sampler(len(self._owners), request.batch_size, None)

    def load_rows(self, number: int, rows: slice) -> Batch:
        lanes = self._lanes
        chosen = (self.sampler.examples(number) if lanes is None else lanes[number].ravel())[rows]
        x, clips = self._blank(len(chosen)), self._owners[chosen]
        for out, window, clip in zip(x, chosen.tolist(), clips.tolist()):
            if window >= 0:
                windows.cut(self._read(clip), int(self._starts[window]), out)
        batch = Batch(x, self._targets(clips))
        if self._lanes is None:
            return batch
        return batch._replace(clip=clips, last=self._last[chosen] & (chosen >= 0))
