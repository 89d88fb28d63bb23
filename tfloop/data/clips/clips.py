"""Sets of clips: in TFRecords, or in audio files."""

import abc
import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tfloop import storage
from tfloop.audio_files import energy, sound
from tfloop.data.clips import record_cutters
from tfloop.data.clips.cutter import SlicingCutter, WindowCutter
from tfloop.data.clips.windows import SliceableClip
from tfloop.data.index import record_columns
from tfloop.data.index.index import Index
from tfloop.data.labels.labels import Labels
from tfloop.data.readers.bucket import AccessPlan
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, MissingPackage, listing, log
from tfloop.settings import limits
from tfloop.util.content_hashes import content_hash

_LONGEST_WHOLE = 1 << 21  # An audio file with more samples than this is decoded piece by piece.
_MOST_LISTED_PROBLEMS = 10


class Clips(abc.ABC):
    """A set of clips, numbered from 0, from which a loader gets windows and their labels.

    Attributes:
        spec: How the clips are read.
        lengths: The length of each clip, in samples or frames.
        checksums: A checksum of each clip's audio and id. It is empty if they are not known.
        labels: The labels of the clips, if they were read.
        has_soft_labels: Whether `window_labels` may give fractions that `labels` does not show.
    """

    spec: DataSpec
    lengths: np.ndarray
    checksums = np.zeros(0)
    labels: Labels | None = None
    has_soft_labels = False

    def __len__(self) -> int:
        return len(self.lengths)

    @abc.abstractmethod
    def cutter(self, access: AccessPlan) -> WindowCutter:
        """Returns a cutter of windows from these clips. `access` is the order of reading them."""

    @abc.abstractmethod
    def ids(self) -> list[str]:
        """Returns the name of each clip."""

    def read_as(self, other: DataSpec) -> "Clips":
        """Returns the same clips and labels, at the rate, window and pooling of another run."""
        rate = other.schema.sample_rate
        own_rate = self.spec.schema.sample_rate
        clips = copy.copy(self)
        clips.spec = dataclasses.replace(self.spec, window=other.window, pooling=other.pooling)
        hop = self.spec.stated_hop
        if rate and own_rate and rate != own_rate:
            clips.spec = dataclasses.replace(clips.spec, schema=self.spec.schema.resampled_to(rate))
            clips._resample(rate)
            hop = hop and max(round(hop * rate / own_rate), 1)
        clips.spec = dataclasses.replace(clips.spec, stated_hop=hop and min(hop, other.window))
        return clips

    def _resample(self, rate: int) -> None:
        """Changes the lengths, and all else but the spec that depends on the sample rate."""
        raise NotImplementedError(f"{type(self).__name__} cannot be read at another rate.")

    @property
    def has_unknown_labels(self) -> bool:
        """Whether the labels of a window may hold NaN."""
        return bool(self.labels and self.labels.unknown)

    def sampling_weights(self, *, balance: bool) -> np.ndarray | None:
        """Returns how often training draws each clip, or None if it takes each once in a pass."""
        if balance and self.labels:
            return self.labels.balancing_weights()
        return None

    @property
    def label_shape(self) -> tuple[int, ...]:
        """The shape of one window's labels, whose last axis is the classes."""
        if not self.spec.classes:
            return (0,)
        return (len(self.spec.classes.names),)

    def window_labels(self, clips: np.ndarray, starts: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """Returns the labels of the window at each start in each clip, with NaN where unknown.

        Here every window has the labels of its whole clip. Clips whose labels change over time
        override this and `label_shape`. Unless some are unknown, loaders check `labels` for whether
        all values are 0 or 1, in which case they are sent as bytes or as class indices.
        """
        assert self.labels
        return self.labels.dense(clips, dtype)

    def fingerprint(self) -> str:
        """Returns the clip count and a hash of the clips and labels, which ignores file paths."""
        outline = [self.lengths]
        content = [self.checksums]
        unknown_cells: Iterable[np.ndarray] = ()
        if self.labels:
            outline += [self.labels.rows, self.labels.columns]
            content.append(self.labels.values)
            if self.labels.unknown:
                unknown_cells = self.labels.unknown.coordinates()
        outline_hash = content_hash([np.concatenate(outline).astype("<i8")])
        values_hash = content_hash(itertools.chain(content, unknown_cells))
        return f"{len(self)} clips, checksum {outline_hash}-{values_hash}"


class RecordClips(Clips):
    """The clips in some of the records of an index.

    Args:
        index: All the records.
        spec: How they are read.
        records: The number in the index of each clip's record, in rising order.
        labels: The labels of all records in the index, if they were read.

    Attributes:
        model_labelled: A mask of the clips whose stored labels are a model's scores.
    """

    def __init__(
        self, index: Index, spec: DataSpec, records: np.ndarray, labels: Labels | None
    ) -> None:
        self.index = index
        self.spec = spec
        self.records = records
        self.lengths = index.columns["length"][records]
        self.checksums = index.columns["content"][records]
        self.model_labelled = np.zeros(len(records), bool)
        if labels:
            self.labels = labels.of_clips(records)

    def cutter(self, access: AccessPlan) -> WindowCutter:
        return record_cutters.cutter_for(self.index, self.records, self.spec, access)

    def _resample(self, rate: int) -> None:
        count = len(self.index)
        self.index = self.index.resampled_to(rate)
        if len(self.index) != count:
            raise InputError(f"Some records of {listing(self.index.paths, 3)} fail at {rate} Hz.")
        self.lengths = self.index.columns["length"][self.records]

    def subset(self, places: np.ndarray) -> "RecordClips":
        """Returns the clips at these indices, which must be in ascending order."""
        subset = RecordClips(self.index, self.spec, self.records[places], labels=None)
        subset.checksums = self.checksums[places]
        subset.model_labelled = self.model_labelled[places]
        if self.labels:
            subset.labels = self.labels.of_clips(places)
        return subset

    def not_finite(self) -> list[str]:
        """Describes, for messages, the file and position of each clip with NaN or infinity."""
        peaks = self.index.columns["peak"][self.records]
        return [self.index.where(record) for record in self.records[~np.isfinite(peaks)]]

    def ids(self) -> list[str]:
        """Returns each clip's stored id or, where it has none, its file and its number there."""
        stored_ids = record_columns.ids_in(self.index.columns)
        return [stored_ids[record] or self._file_and_number(record) for record in self.records]

    def _file_and_number(self, record: int) -> str:
        path, number = self.index.place(record)
        return f"{os.path.basename(path)}:{number}"


class FileClips(Clips):
    """Audio files as clips, resampled to a run's rate.

    Args:
        paths: The files, as paths or URLs.
        spec: The run's spec, which must be for waveforms.
        skip: If true, unreadable files are left out with a warning. Otherwise, or if no file can
            be read, they raise InputError.
    """

    def __init__(self, paths: Sequence[str], spec: DataSpec, *, skip: bool) -> None:
        rate = spec.schema.sample_rate
        if not rate:
            raise InputError(
                f"This model was trained on stored features ({spec.schema.audio_key!r}), not on "
                "audio, so it cannot score audio files. Give it TFRecords like its training data."
            )
        self.spec = spec
        self._paths: list[str] = []
        self._facts: dict[str, sound.Facts] = {}
        self._loss_warner = energy.FirstLossWarner()
        problems = []
        for path in paths:
            try:
                facts = sound.examine(_audio_file(path))
                self._facts[path] = facts
                if not facts.frames:
                    raise InputError("it holds no samples")
                fault = limits.rate_fault(facts.rate, rate)
                if fault:
                    raise InputError(fault)
            except MissingPackage:
                raise
            except InputError as error:
                problems.append(_problem_with(path, error))
                continue
            self._paths.append(path)
        if problems:
            _report_unreadable(problems, refuse=not skip or not self._paths)
        sound.warn_of_flaws(self._facts)
        self._resample(rate)

    def _resample(self, rate: int) -> None:
        files = [self._facts[path] for path in self._paths]
        self.lengths = np.array([max(1, round(file.frames * rate / file.rate)) for file in files])

    def cutter(self, access: AccessPlan) -> WindowCutter:
        # A stream is read in order, and so by one thread.
        has_streams = self.lengths.max() > _LONGEST_WHOLE
        return SlicingCutter(self.spec, self.open_clip, reader=None, parallel=not has_streams)

    def ids(self) -> list[str]:
        return self._paths

    def open_clip(self, number: int) -> SliceableClip:
        """Returns a file's samples: as an array or, if it is long, as a stream."""
        path = self._paths[number]
        rate = self.spec.schema.sample_rate
        on_loss = functools.partial(self._loss_warner.warn, path)
        if self.lengths[number] > _LONGEST_WHOLE:
            return sound.Stream(_audio_file(path), rate, self._facts[path], on_loss)
        return sound.decode(_audio_file(path), rate, facts=self._facts[path], on_loss=on_loss)[0]


def _audio_file(path: str) -> str | bytes:
    """Returns what the decoder takes: a local path, or the downloaded bytes of a URL."""
    if storage.is_url(path):
        return storage.read(path)
    return path


def _problem_with(path: str, error: InputError) -> str:
    """Returns an error's message, with the path in front unless it is named already."""
    if path in str(error):
        return str(error)
    return f"{path}: {error}"


def _report_unreadable(problems: list[str], *, refuse: bool) -> None:
    """Lists the unreadable files: by raising InputError if `refuse`, and else in a warning."""
    lines = listing(problems, _MOST_LISTED_PROBLEMS, "\n  ")
    message = f"Cannot read {len(problems)} audio file(s):\n  {lines}"
    if refuse:
        raise InputError(f"{message}\n--skip_damaged scores the others.")
    log.warning(message)
