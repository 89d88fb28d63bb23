"""Several sets of clips as one, with targets that a teacher has had a part in."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tfloop.data.clips.clips import Clips
from tfloop.data.clips.cutter import Crops, WindowCutter
from tfloop.data.labels.labels import Labels
from tfloop.data.readers.bucket import AccessPlan
from tfloop.label_kinds import LIKELY, LabelKind
from tfloop.util.content_hashes import content_hash


class JoinedClips(Clips):
    """The clips of several sets, one set after the other, without labels.

    The sets may be stored in different ways, but their windows must have one shape. The first set
    gives the spec.
    """

    def __init__(self, sets: Sequence[Clips]) -> None:
        self.spec = sets[0].spec
        if len(sets) > 1:  # A shuffle in blocks is laid out for the records of one set.
            self.spec = dataclasses.replace(self.spec, shuffle=None)
        self.lengths = np.concatenate([clips.lengths for clips in sets])
        self.checksums = np.concatenate([clips.checksums for clips in sets])
        self._sets = sets

    def cutter(self, access: AccessPlan) -> WindowCutter:
        if len(self._sets) == 1:
            return self._sets[0].cutter(access)
        return _JoinedCutter(self._sets, access)

    def ids(self) -> list[str]:
        return [name for clips in self._sets for name in clips.ids()]


class TaughtClips(JoinedClips):
    """Joined sets of clips that are trained on `targets`, an array [clips, classes].

    `labels` has only each clip's likely classes. It serves to count and to balance the classes.
    """

    has_soft_labels = True

    def __init__(self, sets: Sequence[Clips], targets: np.ndarray) -> None:
        super().__init__(sets)
        assert self.spec.classes
        self.labels = _likely_classes(targets, self.spec.classes.kind)
        self._targets = targets

    def window_labels(self, clips: np.ndarray, starts: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        return self._targets[clips].astype(dtype, copy=False)

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}{content_hash([self._targets])}"


def _likely_classes(targets: np.ndarray, kind: LabelKind) -> Labels:
    """Returns the labels of 0 and 1 nearest to the targets. A regression's stay as they are."""
    if not kind.has_classes:
        rows, columns = np.nonzero(targets)
        return Labels(targets.shape, rows, columns, targets[rows, columns])
    if kind.exclusive:
        rows = np.arange(len(targets))
        columns = targets.argmax(axis=1)
    else:
        rows, columns = np.nonzero(targets >= LIKELY)
    return Labels(targets.shape, rows, columns, np.ones(len(rows), np.float32))


class _JoinedCutter(WindowCutter):
    """Has each clip's window cut by the cutter of its own set."""

    def __init__(self, sets: Sequence[Clips], access: AccessPlan) -> None:
        edges = np.cumsum([0, *map(len, sets)]).tolist()
        self._ranges = [range(first, stop) for first, stop in itertools.pairwise(edges)]
        self._cutters = []
        for clips, numbers in zip(sets, self._ranges):
            self._cutters.append(clips.cutter(_access_within(access, numbers)))
        largest = self._cutters[np.argmax(np.diff(edges))]
        self.shape = largest.shape
        self.reader = largest.reader
        self.parallel = any(cutter.parallel for cutter in self._cutters)
        # Windows go to the devices as they are stored only if all sets store them alike.
        if len({(cutter.dtype, cutter.scale) for cutter in self._cutters}) == 1:
            self.dtype = largest.dtype
            self.scale = largest.scale

    def cut_at(self, clips: np.ndarray, starts: np.ndarray) -> np.ndarray:
        values = np.zeros((len(clips), *self.shape), self.dtype)
        for cutter, rows, numbers in self._by_set(clips):
            values[rows] = self._rescaled(cutter.cut_at(numbers, starts[rows]), cutter)
        return values

    def cut_at_random(self, clips: np.ndarray, draws: np.ndarray) -> Crops:
        values = np.empty((len(clips), *self.shape), self.dtype)
        starts = np.empty(len(clips), int)
        for cutter, rows, numbers in self._by_set(clips):
            crops = cutter.cut_at_random(numbers, draws[rows])
            values[rows] = self._rescaled(crops.values, cutter)
            starts[rows] = crops.starts
        return Crops(values, starts)

    def _by_set(self, clips: np.ndarray) -> Iterator[tuple[WindowCutter, np.ndarray, np.ndarray]]:
        """Yields each set's cutter, a mask of its clips among `clips`, and their numbers in it."""
        for cutter, numbers in zip(self._cutters, self._ranges):
            rows = _are_within(clips, numbers)
            if rows.any():
                yield cutter, rows, clips[rows] - numbers.start

    def _rescaled(self, values: np.ndarray, cutter: WindowCutter) -> np.ndarray:
        """Returns one cutter's values on the scale that is common to all."""
        if cutter.scale == self.scale:
            return values
        return values * np.float32(cutter.scale)


def _access_within(access: AccessPlan, numbers: range) -> AccessPlan:
    """Returns the order in which the set is read that holds the clips with these numbers."""

    def chosen(batch: int) -> np.ndarray:
        clips = access.chosen(batch)
        return clips[_are_within(clips, numbers)] - numbers.start

    return access._replace(chosen=chosen)


def _are_within(clips: np.ndarray, numbers: range) -> np.ndarray:
    return (clips >= numbers.start) & (clips < numbers.stop)
