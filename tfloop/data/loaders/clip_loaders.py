"""Batches of windows from a set of clips: random and augmented, or covering each clip."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.data import transforms
from tfloop.data.batch import DRAWS, Batch
from tfloop.data.clips import windows
from tfloop.data.clips.clips import Clips
from tfloop.data.loaders.loader import BundleLoader, Request
from tfloop.data.readers.bucket import AccessPlan
from tfloop.data.sampler import Placement, Sampler

_CROP_DRAWS = 4


class _ClipLoader(BundleLoader):
    """`chosen` gives the clips of this worker's share of a batch."""

    def __init__(
        self,
        clips: Clips,
        request: Request,
        sampler: Sampler,
        chosen: Callable[[int], np.ndarray],
        *,
        soft: bool = False,
        scaled: bool = False,
    ) -> None:
        self._clips, self.placement, self.sampler = clips, request.placement, sampler
        self._labels = None if request.use == "predict" else clips.labels
        spec, labels = clips.spec, self._labels
        self.spec, self.fingerprint = spec, clips.fingerprint()
        self.windows = clips.window_reader(AccessPlan(sampler, chosen))
        self.reader, self.parallel = self.windows.reader, self.windows.parallel
        shape, dtype = self.windows.shape, self.windows.dtype
        classes = len(spec.classes.names) if spec.classes else 0
        scaled = scaled or dtype != np.float32
        hard = not soft and labels is not None and bool(np.all(labels.values == 1))
        self.has_unknown_labels, self._unknown = (
            bool(labels and labels.unknown),
            request.ignore_label,
        )
        hard &= not self.has_unknown_labels
        self._indices = hard and spec.classes is not None and spec.classes.exclusive
        # With many classes the labels outweigh a small window, so they too travel as bytes.
        self._label_type = np.dtype(np.uint8 if hard and scaled else np.float32)
        y = tf.TensorSpec([None, classes], self._label_type)
        self.row_bytes = math.prod(shape) * dtype.itemsize + classes * y.dtype.size
        self.batch_spec = Batch(
            tf.TensorSpec([None, *shape], dtype),
            labels and (tf.TensorSpec([None], tf.int64) if self._indices else y),
            scale=tf.TensorSpec([None]) if scaled else None,
        )

    def ids(self) -> list[str]:
        return self._clips.ids()

    def _marked(self, batch: Batch) -> Batch:
        """With the task's value for unknown labels, in place of NaN, which mixup spreads."""
        if not self.has_unknown_labels or self._unknown is None:
            return batch
        return batch._replace(y=np.where(np.isnan(batch.y), np.float32(self._unknown), batch.y))

    def _labelled(self, x: np.ndarray, clips: np.ndarray, gains: Any = 1) -> Batch:
        """`x` has a window for each of `clips`, which are [batches, rows]."""
        y = scale = None
        if self._labels:
            y = self._labels.dense(clips.ravel(), self._label_type).reshape(*clips.shape, -1)
            y = y.argmax(2) if self._indices else y
        if self.batch_spec.scale is not None:
            scale = np.full(clips.shape, gains * self.windows.scale, np.float32)
        return Batch(x.reshape(*clips.shape, *x.shape[1:]), y, scale=scale)


class Plan(NamedTuple):
    """All that is random about some rows of a training batch. With mixup, one more row is read."""

    clips: np.ndarray
    crops: np.ndarray  # Uniform draws that place each window.
    gains: np.ndarray | None
    mix: np.ndarray | None
    draws: np.ndarray


class TrainingLoader(_ClipLoader):
    """One random window a clip."""

    def __init__(
        self, clips: Clips, request: Request, *, mixup: float, gain_db: float, balance: bool
    ) -> None:
        self._mixup, self._gain_db = mixup, gain_db
        weights = clips.labels.balancing_weights() if balance and clips.labels else None
        sampler = Sampler(len(clips), request.batch_size, request.seed, weights, clips.spec.shuffle)
        chosen = functools.partial(_training_clips, sampler, request.placement, bool(mixup))
        super().__init__(
            clips, request, sampler, chosen, soft=bool(mixup), scaled=bool(mixup or gain_db)
        )
        self.batch_spec = self.batch_spec._replace(
            draws=tf.TensorSpec([None, DRAWS]), mix=tf.TensorSpec([None]) if mixup else None
        )

    def plan(self, number: int, rows: slice) -> Plan:
        """It is drawn for the whole global batch, so it is the same on any number of workers."""
        chosen, random = self.sampler.examples(number), self.sampler.random(number)
        size, read = len(chosen), _rows_read(len(chosen), rows, bool(self._mixup))
        crops, levels = random.random((size, _CROP_DRAWS)), random.uniform(-1, 1, size)
        draws, mix = random.random((size, DRAWS), np.float32), None
        gains = 10 ** (levels[read] * self._gain_db / 20) if self._gain_db else None
        if self._mixup:
            shares = random.beta(self._mixup, self._mixup, size)[rows].astype(np.float32)
            mix = np.minimum(shares, 1 - shares)
        return Plan(chosen[read], crops[read], gains, mix, draws[rows])

    def load_stacked(self, numbers: range, rows: slice) -> Batch:
        plans = zip(*(self.plan(number, rows) for number in numbers))
        clips, crops, gains, mix, draws = (None if p[0] is None else np.array(p) for p in plans)
        assert clips is not None and crops is not None
        x = self.windows.at_random(clips.ravel(), crops.reshape(-1, _CROP_DRAWS))
        batch = self._labelled(x, clips, 1 if gains is None else gains)
        if mix is not None:
            y = transforms.mixed(batch.y.swapaxes(0, 1), mix.T[..., None]).swapaxes(0, 1)
            batch = batch._replace(y=y, mix=mix)
        return self._marked(batch)._replace(draws=draws)


def _rows_read(size: int, rows: slice, mixed: bool) -> Any:
    """An example is mixed with the next, so a worker then reads one clip beyond its share."""
    start, stop, _ = rows.indices(size)
    return np.arange(start, stop + 1) % size if mixed else rows


def _training_clips(sampler: Sampler, placement: Placement, mixed: bool, number: int) -> np.ndarray:
    chosen = sampler.examples(number)
    return chosen[_rows_read(len(chosen), placement.rows(len(chosen)), mixed)]


class CoveringLoader(_ClipLoader):
    """The windows that cover each clip. Unless `pooled`, each is an example of its own."""

    def __init__(self, clips: Clips, request: Request, *, pooled: bool = True) -> None:
        owners, self._starts = windows.cover(clips.lengths, clips.spec, not pooled)
        placement, lanes = request.placement, None
        sampler = Sampler(len(owners), request.batch_size, None)
        if pooled and len(owners) > len(clips):
            replicas = placement.replicas
            lanes = windows.lanes(owners, replicas, -(-request.batch_size // replicas))
            sampler = Sampler(lanes.size, lanes[0].size, None)

        def windows_in(number: int, rows: slice) -> np.ndarray:
            return (sampler.examples(number) if lanes is None else lanes[number].ravel())[rows]

        def chosen(number: int) -> np.ndarray:
            own = windows_in(number, placement.rows(sampler.rows(number)))
            return owners[own[own >= 0]]

        super().__init__(clips, request, sampler, chosen)
        self.windows.remember(placement.local + 1)
        self._owners, self._windows_in = owners, windows_in
        self._last = None if lanes is None else np.append(owners[1:] != owners[:-1], True)
        if lanes is not None:
            self.batch_spec = self.batch_spec._replace(
                clip=tf.TensorSpec([None], tf.int64), last=tf.TensorSpec([None], tf.bool)
            )

    def load_stacked(self, numbers: range, rows: slice) -> Batch:
        chosen = np.array([self._windows_in(number, rows) for number in numbers])
        clips, real = self._owners[chosen], chosen >= 0
        x = self.windows.at(np.where(real, clips, -1).ravel(), self._starts[chosen].ravel())
        batch = self._marked(self._labelled(x, clips))
        if self._last is None:
            return batch
        return batch._replace(clip=clips, last=self._last[chosen] & real)
