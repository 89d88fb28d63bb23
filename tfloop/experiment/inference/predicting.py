"""A stored model's scores or embeddings for TFRecords, audio files or data from Python."""

import contextlib
import copy
import dataclasses
import io
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import keras
import numpy as np
import tensorflow as tf

from tfloop import storage
from tfloop.analysis.disk_matrix import DiskMatrix
from tfloop.data import paths
from tfloop.data.clips import opening, windows
from tfloop.data.clips.clips import Clips, FileClips
from tfloop.data.feeds.feed import Feed
from tfloop.data.spec import DataSpec
from tfloop.data.tfrecords import ClipSource
from tfloop.decoding import formats
from tfloop.errors import InputError, log
from tfloop.experiment.inference import event_files, scoring
from tfloop.experiment.inference.results import Embeddings, Predictions
from tfloop.experiment.settings import PredictSettings
from tfloop.experiment.stored.model_loading import spec_of
from tfloop.experiment.stored.stored_model import StoredModel
from tfloop.loop.evaluator import joined
from tfloop.storage import files
from tfloop.tasks import MultiTask
from tfloop.util.progress import progress


@dataclasses.dataclass
class _Rows:
    """The rows that some data makes, and the feeds that give them."""

    feeds: Iterable[Feed]
    ids: list[str] | None
    spans: np.ndarray | None = None
    span_names: tuple[str, ...] = ()
    truth: Callable[[int], np.ndarray] | None = None

    def named(self, count: int) -> list[str]:
        return self.ids or list(map(str, range(count)))


def predict(stored: StoredModel, data: Any, settings: PredictSettings) -> Predictions:
    """For `data`, or without it for the files that the settings name."""
    picks = settings.top_k or settings.thresholded or settings.events
    if picks and stored.task.label_kind == "regression":
        raise InputError("--top_k, --thresholded and --events are for classes, not a regression.")
    if settings.events:
        return _events(stored, data, settings)
    with _output(settings.output) as file, contextlib.redirect_stdout(sys.stderr):
        result = _scores(stored, _rows(stored, data, settings))
        if file and not result.class_names:
            raise InputError("The model's outputs are no rows of numbers, so they fit no CSV file.")
        thresholds = _thresholds(stored) if settings.thresholded else None
        if file and (unscored := result.write_csv(file, settings.top_k, thresholds)):
            log.warning(f"{unscored:,} row(s) hold NaN.")
    return result


def _events(stored: StoredModel, data: Any, settings: PredictSettings) -> Predictions:
    if settings.top_k or settings.with_labels:
        raise InputError("--top_k and --with_labels are for a CSV file, not for --events.")
    sources = _sources(settings) if data is None else []
    if not sources or not all(map(formats.is_recording, sources)):
        raise InputError("--events is for audio files. For TFRecords there is --per_window.")
    kind, rate = settings.events or "", int(spec_of(stored.folder).schema.rate or 0)
    tables = event_files.targets(sources, kind, settings.output)
    with contextlib.redirect_stdout(sys.stderr):
        rows = _of_files(stored, sources, dataclasses.replace(settings, per_window=True))
        windows = _scores(stored, rows)
    event_files.write(windows, _thresholds(stored), kind, rate, tables)
    return windows


def _thresholds(stored: StoredModel) -> np.ndarray:
    if tuned := stored.thresholds:
        return tuned.values
    log.warning("These weights have no tuned thresholds, so 0.5 serves. `evaluate` tunes them.")
    return np.full(len(stored.class_names), 0.5)


def embed(stored: StoredModel, data: Any, settings: PredictSettings) -> Embeddings:
    """As `predict`. A clip of several windows gets the mean of their embeddings."""
    if settings.top_k or settings.thresholded or settings.with_labels or settings.events:
        raise InputError(
            "--top_k, --thresholded, --events and --with_labels are for scores, not --embeddings."
        )
    if settings.output and not settings.output.endswith(".npz"):
        raise InputError("--embeddings needs an --output that ends in .npz.")
    with _binary_output(settings.output) as file:
        stored, matrix = stored.embedder(), None
        rows = _rows(stored, data, settings)
        tell = progress(len(rows.ids) if rows.ids else None, "rows embedded")
        for feed in map(copy.copy, rows.feeds):
            feed.spec = feed.spec and dataclasses.replace(feed.spec, pooling="mean")
            for part in stored.evaluator.predict(feed):
                matrix = matrix or DiskMatrix(part.outputs.shape[1], np.float32)
                matrix.append(part.outputs)
                tell(len(matrix))
        if not matrix:
            raise InputError("The data set to embed holds no batch.")
        result = Embeddings(rows.named(len(matrix)), rows.spans, matrix)
        if file:
            result.write_npz(file)
    return result


def _rows(stored: StoredModel, data: Any, settings: PredictSettings) -> _Rows:
    if data is None:
        return _of_files(stored, _sources(settings), settings)
    if settings.per_window or settings.with_labels:
        raise InputError("per_window and with_labels are for files. Give their paths.")
    feed = stored.feed("predict", data, settings.batch_size)
    return _Rows([feed], scoring.ids_of(feed))


def _of_files(stored: StoredModel, sources: list[str], settings: PredictSettings) -> _Rows:
    spec = spec_of(stored.folder)
    if settings.output and storage.absolute(settings.output) in map(storage.absolute, sources):
        raise InputError(f"--output={settings.output} is one of the input files.")
    groups = [
        _open(list(group), audio, spec, settings)
        for audio, group in itertools.groupby(sources, formats.is_recording)
    ]
    ids, pooled = [name for clips in groups for name in clips.ids()], not settings.per_window
    feeds = (
        stored.feed("predict", ClipSource(c, pooled=pooled), settings.batch_size) for c in groups
    )
    truth = _truth(groups) if settings.with_labels else None
    if pooled:
        return _Rows(feeds, ids, truth=truth)
    lengths, rate = np.concatenate([clips.lengths for clips in groups]), spec.schema.rate
    clips, starts = windows.cover(lengths, spec, every=True)
    spans = np.stack([np.maximum(starts, 0), np.minimum(starts + spec.window, lengths[clips])], 1)
    names = ("start", "end") if rate else ("start_frame", "end_frame")
    spans = np.round(spans / rate, 6) if rate else spans
    return _Rows(
        feeds, [ids[c] for c in clips], spans, names, truth and (lambda row: truth(clips[row]))
    )


def _truth(groups: Sequence[Clips]) -> Callable[[int], np.ndarray]:
    if len(groups) > 1 or not (labels := groups[0].labels):
        raise InputError("--with_labels is for TFRecords. Audio files hold no labels.")
    return lambda clip: labels.dense(np.array([clip]))[0]


def _scores(stored: StoredModel, rows: _Rows) -> Predictions:
    ids, places = rows.ids, (rows.spans, rows.span_names)
    outputs = (part.outputs for feed in rows.feeds for part in stored.evaluator.predict(feed))
    first = next(outputs, None)
    if not isinstance(first, np.ndarray) or first.ndim > 2:
        whole = joined([] if first is None else [first, *outputs])
        if isinstance(stored.task, MultiTask):
            whole = {
                name: np.asarray(own)
                for name, own in stored.task.to_scores(
                    tf.nest.map_structure(tf.constant, whole)
                ).items()
            }
        count = len(keras.tree.flatten(whole)[0])
        return Predictions(rows.named(count), [], *places, whole)
    width, tell = first[0].size, progress(len(ids) if ids else None, "rows scored")
    scores = DiskMatrix(width, float)
    for part in itertools.chain([first], outputs):
        scores.append(scoring.scores_of(stored.task, part))
        tell(len(scores))
    names = stored.class_names if len(stored.class_names) == width else list(map(str, range(width)))
    return Predictions(
        rows.named(len(scores)),
        names,
        *places,
        scores,
        rows.truth,
        stored.task.label_kind == "regression",
    )


def _sources(settings: PredictSettings) -> list[str]:
    def among(names: Sequence[str]) -> list[str]:
        if not (recordings := list(filter(formats.is_recording, names))):
            return paths.records_among(names)
        formats.warn_of_others(sorted(set(names) - set(recordings)))
        return recordings

    return paths.expand(settings.files, "--files", among)


def _open(sources: list[str], audio: bool, spec: DataSpec, settings: PredictSettings) -> Clips:
    if audio:
        return FileClips(sources, spec, skip=settings.skip_damaged)
    return opening.open_with_spec(
        sources, settings, spec, opening.Part(unlabelled_too=True), settings.with_labels
    )


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[IO[str] | None]:
    if path in (None, "-"):
        yield sys.stdout if path else None
        return
    with _binary_output(path) as raw:
        assert raw
        text = io.TextIOWrapper(raw, encoding="utf-8", errors="surrogateescape", newline="")
        yield text
        text.detach()


@contextlib.contextmanager
def _binary_output(path: str | None) -> Iterator[Any]:
    if path is None:
        yield None
        return
    if storage.names_folder(path):
        raise InputError(f"--output={path} is a folder. Name a file.")
    # A pipe or a device is written to as it is; a file appears only when it is whole.
    with (
        storage.output(path) as target,
        open(target, "wb")
        if target.exists() and not target.is_file()
        else files.replacing(target.resolve()) as raw,
    ):
        yield raw
