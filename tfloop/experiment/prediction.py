"""A stored model's scores for TFRecords, audio files or data from Python."""

import contextlib
import io
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any

import keras
import numpy as np

from tfloop import storage
from tfloop.data import paths, reading, sound, windows
from tfloop.data.clips import Clips, FileClips
from tfloop.data.feeds import Feed
from tfloop.data.spec import DataSpec
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, log
from tfloop.experiment import scoring
from tfloop.experiment.flags import PredictSettings
from tfloop.experiment.model_loading import spec_of
from tfloop.experiment.results import Predictions
from tfloop.experiment.stored_model import StoredModel
from tfloop.loop.evaluator import joined
from tfloop.progress import progress
from tfloop.report.disk_matrix import DiskMatrix
from tfloop.run import files


def predict(stored: StoredModel, data: Any, settings: PredictSettings) -> Predictions:
    """For `data`, or without it for the files that the settings name."""
    with _output(settings.output) as file, contextlib.redirect_stdout(sys.stderr):
        if data is None:
            result = _of_files(stored, settings)
        elif settings.per_window:
            raise InputError("per_window is for files. Give their paths.")
        else:
            feed = stored.feed("predict", data, settings.batch_size)
            result = _of_feeds(stored, iter([feed]), scoring.ids_of(feed))
        if file and not result.class_names:
            raise InputError("The model's outputs are no rows of numbers, so they fit no CSV file.")
        if file and (unscored := result.write_csv(file, settings.top_k)):
            log.warning(f"{unscored:,} row(s) hold NaN.")
    return result


def _of_files(stored: StoredModel, settings: PredictSettings) -> Predictions:
    sources, spec = paths.expand(settings.files, "--files", _inputs_among), spec_of(stored.folder)
    if settings.output and storage.absolute(settings.output) in map(storage.absolute, sources):
        raise InputError(f"--output={settings.output} is one of the input files.")
    groups = [
        _open(list(group), audio, spec, settings)
        for audio, group in itertools.groupby(sources, _is_audio)
    ]
    ids, pooled = [name for clips in groups for name in clips.ids()], not settings.per_window
    feeds = (
        stored.feed("predict", ClipSource(c, pooled=pooled), settings.batch_size) for c in groups
    )
    if pooled:
        return _of_feeds(stored, feeds, ids)
    lengths, rate = np.concatenate([clips.lengths for clips in groups]), spec.schema.rate
    clips, starts = windows.cover(lengths, spec, every=True)
    spans = np.stack([np.maximum(starts, 0), np.minimum(starts + spec.window, lengths[clips])], 1)
    names = ("start", "end") if rate else ("start_frame", "end_frame")
    return _of_feeds(
        stored, feeds, [ids[c] for c in clips], np.round(spans / rate, 6) if rate else spans, names
    )


def _of_feeds(
    stored: StoredModel,
    feeds: Iterator[Feed],
    ids: list[str] | None,
    spans: np.ndarray | None = None,
    span_names: tuple[str, ...] = (),
) -> Predictions:
    outputs = (rows.outputs for feed in feeds for rows in stored.evaluator.predict(feed))
    first = next(outputs, None)
    if not isinstance(first, np.ndarray) or first.ndim > 2:
        whole = joined([] if first is None else [first, *outputs])
        count = len(keras.tree.flatten(whole)[0])
        return Predictions(ids or list(map(str, range(count))), [], spans, span_names, whole)
    width, tell = first[0].size, progress(len(ids) if ids else None, "rows scored")
    scores = DiskMatrix(width, float)
    for part in itertools.chain([first], outputs):
        scores.append(scoring.scores_of(stored.task, part))
        tell(len(scores))
    names = stored.class_names if len(stored.class_names) == width else list(map(str, range(width)))
    return Predictions(ids or list(map(str, range(len(scores)))), names, spans, span_names, scores)


def _is_audio(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in sound.AUDIO_SUFFIXES


def _inputs_among(names: Sequence[str]) -> list[str]:
    return [name for name in names if _is_audio(name)] or paths.records_among(names)


def _open(sources: list[str], audio: bool, spec: DataSpec, settings: PredictSettings) -> Clips:
    if audio:
        return FileClips(sources, spec, skip=settings.skip_damaged)
    return reading.follow(sources, settings, spec, reading.Part(), False)


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[IO[str] | None]:
    if path in (None, "-"):
        yield sys.stdout if path else None
        return
    if storage.names_folder(path or ""):
        raise InputError(f"--output={path} is a folder. Name a file.")
    # A pipe or a device is written to as it is; a file appears only when it is whole.
    with (
        storage.output(path or "") as target,
        open(target, "wb")
        if target.exists() and not target.is_file()
        else files.replacing(target.resolve()) as raw,
    ):
        text = io.TextIOWrapper(raw, encoding="utf-8", errors="surrogateescape", newline="")
        yield text
        text.detach()
