"""Opens what `predict` is given: TFRecords, audio files, or data from Python."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfloop import storage
from tfloop.audio_files import formats
from tfloop.data import paths
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import opening, windows
from tfloop.data.clips.clips import Clips, FileClips
from tfloop.data.feeds.feed import Feed
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError
from tfloop.experiment.detection import scanning
from tfloop.experiment.inference.predictions import RowInfo
from tfloop.experiment.predictor import Predictor, ids_of
from tfloop.experiment.settings import PredictSettings


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Data that is ready to be scored.

    Attributes:
        feeds: The batches to score. One feed after the other, they yield all examples in order.
        rows: The id, time span and labels of each example. Its `ids` are empty if there are none.
    """

    feeds: Iterable[Feed]
    rows: RowInfo

    def rows_with_ids(self, count: int) -> RowInfo:
        """Returns `self.rows`. If that has no ids, it gets "0", "1" and so on, for `count` rows."""
        if self.rows.ids:
            return self.rows
        return dataclasses.replace(self.rows, ids=[str(row) for row in range(count)])


def from_python(predictor: Predictor, data: Any, settings: PredictSettings) -> Inputs:
    """Opens anything that `Trainer.predict` takes."""
    if settings.per_window or settings.with_labels or settings.hop_seconds:
        raise InputError("per_window, with_labels and hop_seconds are for files. Give their paths.")
    feed = predictor.feed("predict", data, settings.batch_size)
    return Inputs([feed], RowInfo(ids_of(feed) or []))


def open_files(file_names: list[str], spec: DataSpec, settings: PredictSettings) -> list[Clips]:
    """Opens a mix of audio files and TFRecords, and reads them as the run's data `spec` says."""
    if settings.output and storage.absolute(settings.output) in map(storage.absolute, file_names):
        raise InputError(f"--output={settings.output} is one of the input files.")
    spec = scanning.with_hop(spec, settings.hop_seconds)
    clip_sets: list[Clips] = []
    for are_recordings, consecutive_files in itertools.groupby(file_names, formats.is_recording):
        if are_recordings:
            clip_sets.append(FileClips(list(consecutive_files), spec, skip=settings.skip_damaged))
        else:
            clip_sets.append(_open_records(list(consecutive_files), spec, settings))
    return clip_sets


def from_clips(predictor: Predictor, clip_sets: list[Clips], settings: PredictSettings) -> Inputs:
    """Makes a clip classifier's inputs from what `open_files` returned."""
    ids = [name for clips in clip_sets for name in clips.ids()]
    rows = RowInfo(ids, labels_of=_label_reader(clip_sets) if settings.with_labels else None)
    if settings.per_window:
        lengths = np.concatenate([clips.lengths for clips in clip_sets])
        rows = _rows_of_windows(rows, lengths, clip_sets[0].spec)
    sources = [ClipSource(clips, pooled=not settings.per_window) for clips in clip_sets]
    # Each feed is made only when its turn comes, since it holds threads and buffers.
    feeds = (predictor.feed("predict", source, settings.batch_size) for source in sources)
    return Inputs(feeds, rows)


def find_files(settings: PredictSettings) -> list[str]:
    """Returns the files that `--files` names."""
    return paths.expand(settings.files, "--files", paths.recordings_or_records_among)


def _open_records(file_names: list[str], spec: DataSpec, settings: PredictSettings) -> Clips:
    every_record = opening.Part(unlabelled_too=True)
    return opening.open_with_spec(
        file_names, settings, spec, every_record, labelled=settings.with_labels
    )


def _label_reader(clip_sets: Sequence[Clips]) -> Callable[[int], np.ndarray]:
    """Returns a function from a clip's index to its true labels, with a value for each class."""
    labels = clip_sets[0].labels
    # There are several sets only if some of the files are recordings.
    if len(clip_sets) > 1 or not labels:
        raise InputError("--with_labels is for TFRecords. Audio files hold no labels.")
    return lambda clip: labels.dense(np.array([clip]))[0]


def _rows_of_windows(clip_rows: RowInfo, lengths: np.ndarray, spec: DataSpec) -> RowInfo:
    """Returns the id, start, end and labels of each window, from the ids and labels of the clips.

    `lengths` has each clip's length in samples or frames. Starts and ends are in seconds if the
    rate is known.
    """
    clips, starts = windows.cover(lengths, spec, every=True)
    spans = windows.spans(starts, lengths[clips], spec)
    span_names = ("start", "end") if spec.schema.rate else ("start_frame", "end_frame")
    rows = RowInfo([clip_rows.ids[clip] for clip in clips], spans, span_names)
    labels_of_clip = clip_rows.labels_of
    if labels_of_clip is None:
        return rows
    return dataclasses.replace(rows, labels_of=lambda row: labels_of_clip(clips[row]))
