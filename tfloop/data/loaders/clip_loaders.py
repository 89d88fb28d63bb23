"""Batches of windows from a set of clips: random ones for training, or all that cover each clip."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.clips import windows
from tfloop.data.clips.clips import Clips
from tfloop.data.loaders.loader import BundleLoader, Request
from tfloop.data.loaders.packing import PADDING, pack_by_clip
from tfloop.data.readers.bucket import AccessPlan
from tfloop.data.rounding import divide_up
from tfloop.data.sampler import Placement, Sampler
from tfloop.data.transforms.base import Transform
from tfloop.data.transforms.chain import TransformChain
from tfloop.data.transforms.planner import Planner
from tfloop.data.transforms.sharing import SharingTransform


class _ClipLoader(BundleLoader):
    """The base of the loaders of clips. It holds the cutter, and chooses the batches' dtypes.

    Args:
        clips: The clips to load.
        request: What the batches are for, their size, and this worker's replicas.
        access: The sampler, and which clips this worker reads for each batch.
        transforms: The augmentations, in the order of applying them.
    """

    def __init__(
        self,
        clips: Clips,
        request: Request,
        access: AccessPlan,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self._clips = clips
        self._cutter = clips.cutter(access)
        self.sampler = access.sampler
        self.placement = request.placement
        self.spec = clips.spec
        self.fingerprint = clips.fingerprint()
        self.reader = self._cutter.reader
        self.parallel = self._cutter.parallel

        labels = None if request.use == "predict" else clips.labels
        self._has_labels = labels is not None
        self.has_unknown_labels = self._has_labels and clips.has_unknown_labels
        sent_as_stored = self._cutter.dtype != np.float32
        self.transforms = TransformChain(
            tuple(transforms),
            stored_scale=self._cutter.scale if sent_as_stored else None,
            unknown_label=self._unknown_label(request),
        )

        needs_floats = self.has_unknown_labels or clips.has_soft_labels
        all_zero_or_one = bool(labels and not needs_floats and np.all(labels.values == 1))
        exclusive = bool(clips.spec.classes and clips.spec.classes.kind.exclusive)
        self._sends_indices = all_zero_or_one and exclusive and not self.transforms.changes_labels
        # With many classes the labels outweigh a small window, so they too are sent as bytes.
        self._label_type: np.dtype = np.dtype(np.float32)
        if all_zero_or_one and sent_as_stored:
            self._label_type = np.dtype(np.uint8)

        window_bytes = math.prod(self._cutter.shape) * self._cutter.dtype.itemsize
        self.row_bytes = window_bytes + math.prod(clips.label_shape) * self._label_type.itemsize
        for transform, width in zip(transforms, self.transforms.plan_widths):
            if not isinstance(transform, SharingTransform):  # Its plan may be as large as a window.
                self.row_bytes += width * tf.float32.size
        window_spec = tf.TensorSpec([None, *self._cutter.shape], self._cutter.dtype)
        self.batch_spec = Batch(window_spec, self._label_spec())

    def ids(self) -> list[str]:
        return self._clips.ids()

    def _unknown_label(self, request: Request) -> float | None:
        """Returns the value that must replace NaN in the labels, or None if NaN can stay."""
        if not self.has_unknown_labels or request.ignore_label is None:
            return None
        if math.isnan(request.ignore_label):
            return None
        return request.ignore_label

    def _label_spec(self) -> tf.TensorSpec | None:
        if not self._has_labels:
            return None
        if self._sends_indices:
            return tf.TensorSpec([None, *self._clips.label_shape[:-1]], tf.int64)
        return tf.TensorSpec([None, *self._clips.label_shape], self._label_type)

    def _stack_with_labels(
        self, values: np.ndarray, clips: np.ndarray, starts: np.ndarray
    ) -> Batch:
        """Returns windows and their labels as stacked batches.

        Args:
            values: The windows of all the batches, one after the other.
            clips: The clip of each window, as [batches, rows].
            starts: The start of each window in its clip, in the order of `values`.
        """
        x = values.reshape(clips.shape + values.shape[1:])
        if not self._has_labels:
            return Batch(x)
        labels = self._clips.window_labels(clips.ravel(), starts, self._label_type)
        y = labels.reshape(clips.shape + labels.shape[1:])
        if self._sends_indices:
            y = y.argmax(axis=-1)
        return Batch(x, y)


class Plan(NamedTuple):
    """The random choices for some rows of a training batch.

    Attributes:
        clips: The clip of each row.
        crop_draws: The uniform draws that place each row's window in its clip.
        transform_plans: The transforms' choices for each row, as `Batch.plans` holds them.
    """

    clips: np.ndarray
    crop_draws: np.ndarray
    transform_plans: np.ndarray


class TrainingLoader(_ClipLoader):
    """Loads one random window of each clip, in a random order, with the plans to augment it.

    Args:
        clips: The clips to train on.
        request: The batch size, the seed, and this worker's replicas.
        transforms: The augmentations, in the order of applying them.
        balance: Whether to draw clips so that every class comes equally often.
    """

    def __init__(
        self, clips: Clips, request: Request, *, transforms: Sequence[Transform], balance: bool
    ) -> None:
        weights = clips.sampling_weights(balance=balance)
        sampler = Sampler(len(clips), request.batch_size, request.seed, weights, clips.spec.shuffle)
        self._extra_rows = sum(transform.extra_rows for transform in transforms)
        clips_read = functools.partial(_clips_read, sampler, request.placement, self._extra_rows)
        super().__init__(clips, request, AccessPlan(sampler, clips_read), transforms)
        self._planner = Planner(self.transforms, sampler)
        plans_spec = tf.TensorSpec([None, sum(self.transforms.plan_widths)])
        self.batch_spec = self.batch_spec._replace(plans=plans_spec)

    def plan(self, number: int, rows: slice) -> Plan:
        """Returns the plan for some rows of a batch, and for the extra rows that transforms need.

        It is drawn for the whole global batch, so it is the same on any number of workers.
        """
        clips = self.sampler.examples(number)
        size = len(clips)
        random = self.sampler.crop_random(number)
        crop_draws = random.random((size, windows.CROP_DRAWS))
        needed_rows = np.arange(size)[_with_extra_rows(rows, size, self._extra_rows)]
        transform_plans = self._planner.plan(number, size, needed_rows, random, windows.CROP_DRAWS)
        return Plan(clips[needed_rows], crop_draws[needed_rows], transform_plans)

    def load_stacked(self, numbers: range, rows: slice) -> Batch:
        plans = [self.plan(number, rows) for number in numbers]
        clips = np.array([plan.clips for plan in plans])
        crop_draws = np.concatenate([plan.crop_draws for plan in plans])
        crops = self._cutter.cut_at_random(clips.ravel(), crop_draws)
        batch = self._stack_with_labels(crops.values, clips, crops.starts)
        return batch._replace(plans=np.array([plan.transform_plans for plan in plans]))


def _with_extra_rows(rows: slice, size: int, extra_rows: int) -> slice | np.ndarray:
    """Returns an index of `rows` and the next `extra_rows` rows, wrapping around at `size`."""
    if not extra_rows:
        return rows
    start, stop, _ = rows.indices(size)
    return np.arange(start, stop + extra_rows) % size


def _clips_read(sampler: Sampler, placement: Placement, extra_rows: int, number: int) -> np.ndarray:
    """Returns the clips that this worker reads for a training batch."""
    clips = sampler.examples(number)
    return clips[_with_extra_rows(placement.rows(len(clips)), len(clips), extra_rows)]


class _CoveringOrder:
    """Assigns the windows that cover some clips to batches, for validation and prediction.

    Args:
        owners: The clip of each window, in rising order.
        request: Gives the batch size and this worker's placement.
        by_clip: Whether all windows of a clip must go to one replica. Else they come in order.
    """

    def __init__(self, owners: np.ndarray, request: Request, *, by_clip: bool) -> None:
        self._owners = owners
        self._placement = request.placement
        self._packed = None
        if by_clip:
            replicas = request.placement.replicas
            self._packed = pack_by_clip(owners, replicas, divide_up(request.batch_size, replicas))
            self.sampler = Sampler(self._packed.size, self._packed[0].size, seed=None)
        else:
            self.sampler = Sampler(len(owners), request.batch_size, seed=None)

    def windows_in(self, number: int, rows: slice) -> np.ndarray:
        """Returns the window index in each of these rows of a batch, or `PADDING` for none."""
        if self._packed is None:
            return self.sampler.examples(number)[rows]
        return self._packed[number].ravel()[rows]

    def clips_read(self, number: int) -> np.ndarray:
        """Returns the clips that this worker reads for a batch."""
        numbers = self.windows_in(number, self._placement.rows(self.sampler.rows(number)))
        return self._owners[numbers[numbers != PADDING]]


class CoveringLoader(_ClipLoader):
    """Loads the windows that cover each clip, in order, for validation and prediction.

    Args:
        clips: The clips to score.
        request: What the batches are for, their size, and this worker's replicas.
        pooled: Whether a clip's windows will be pooled. Otherwise each is an example of its own.
        transforms: Augmentations, for which a subclass must add the plans to the batches.
    """

    def __init__(
        self,
        clips: Clips,
        request: Request,
        *,
        pooled: bool = True,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self.clips = clips
        self.pooled = pooled
        self._cover = windows.cover(clips.lengths, clips.spec, every=not pooled)
        owners = self._cover.clips
        needs_pooling = pooled and len(owners) > len(clips)
        self._order = _CoveringOrder(owners, request, by_clip=needs_pooling)
        access = AccessPlan(self._order.sampler, self._order.clips_read)
        super().__init__(clips, request, access, transforms)
        self._cutter.keep_recent_clips(request.placement.local + 1)
        self._ends_clip = None  # For each window, whether it is the last of its clip.
        if needs_pooling:
            self._ends_clip = np.append(owners[1:] != owners[:-1], True)
            self.batch_spec = self.batch_spec._replace(
                clip=tf.TensorSpec([None], tf.int64), last=tf.TensorSpec([None], tf.bool)
            )

    def load_stacked(self, numbers: range, rows: slice) -> Batch:
        chosen = np.array([self._order.windows_in(number, rows) for number in numbers])
        is_window = chosen != PADDING
        # A row of padding has zeros as its values, and the last window's clip and labels.
        clips = self._cover.clips[chosen]
        starts = self._cover.starts[chosen].ravel()
        values = self._cutter.cut_at(np.where(is_window, clips, PADDING).ravel(), starts)
        batch = self._stack_with_labels(values, clips, starts)
        if self._ends_clip is None:
            return batch
        return batch._replace(clip=clips, last=self._ends_clip[chosen] & is_window)
