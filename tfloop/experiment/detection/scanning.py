"""Runs a model along whole recordings, in memory that does not grow with their length."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import windows
from tfloop.data.clips.clips import Clips
from tfloop.data.detection import joining
from tfloop.data.detection.excerpts import Excerpts
from tfloop.data.rounding import divide_up
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError
from tfloop.experiment.predictor import Predictor
from tfloop.util.progress import progress_bar

_MOST_SAMPLES_ON_A_REPLICA = 1 << 22


class ScoredWindow(NamedTuple):
    """A window's start and end in seconds, and a clip classifier's probabilities for it."""

    span: np.ndarray
    scores: np.ndarray


class _Window(NamedTuple):
    """A window's recording, its first sample there, and the model's probabilities for it."""

    clip: int
    start: int
    scores: np.ndarray


def with_hop(spec: DataSpec, hop_seconds: float | None) -> DataSpec:
    """Returns the spec with the distance between windows that --hop_seconds states, if any."""
    if hop_seconds is None:
        return spec
    rate = spec.schema.rate
    if not rate:
        raise InputError("--hop_seconds needs a run that knows its sample rate or its frame rate.")
    hop = max(round(hop_seconds * rate), 1)
    if hop > spec.window:
        raise InputError(
            f"--hop_seconds={hop_seconds:g} would skip audio, since the run's window lasts only "
            f"{spec.window / rate:g} s."
        )
    return dataclasses.replace(spec, stated_hop=hop)


def frames_of_each(
    predictor: Predictor, recordings: Clips, batch_size: int
) -> Iterator[Iterator[np.ndarray]]:
    """Yields a detector's probabilities for each recording, as chunks [frames, classes].

    A recording's chunks must be taken before the next recording is asked for.
    """
    frame = recordings.spec.frame
    assert frame
    places = joining.cover(recordings.lengths, recordings.spec)
    scored = _scored_windows(predictor, Excerpts(recordings, places), batch_size)
    for clip, its_windows in itertools.groupby(scored, key=lambda window: window.clip):
        in_frames = ((window.start // frame, window.scores) for window in its_windows)
        yield joining.joined(in_frames, divide_up(int(recordings.lengths[clip]), frame))


def windows_of_each(
    predictor: Predictor, recordings: Clips, batch_size: int
) -> Iterator[Iterator[ScoredWindow]]:
    """Yields a clip classifier's windows for each recording, as `predict` places them.

    A recording's windows must be taken before the next recording is asked for.
    """
    places = windows.cover(recordings.lengths, recordings.spec, every=True)
    scored = _scored_windows(predictor, Excerpts(recordings, places), batch_size)
    spans = iter(windows.spans(places.starts, recordings.lengths[places.clips], recordings.spec))
    for _, its_windows in itertools.groupby(scored, key=lambda window: window.clip):
        yield (ScoredWindow(next(spans), window.scores) for window in its_windows)


def fitting_batch_size(predictor: Predictor, spec: DataSpec, wanted: int) -> int:
    """Returns the wanted number of windows in a batch, or fewer if they are long."""
    on_a_replica = max(_MOST_SAMPLES_ON_A_REPLICA // spec.window, 1)
    return min(wanted, on_a_replica * predictor.group.replicas)


def _scored_windows(predictor: Predictor, excerpts: Excerpts, batch_size: int) -> Iterator[_Window]:
    batch_size = fitting_batch_size(predictor, excerpts.spec, batch_size)
    feed = predictor.feed("predict", ClipSource(excerpts), batch_size)
    places = zip(*excerpts.places)
    with progress_bar(len(excerpts), "windows scored") as advance:
        for outputs in predictor.outputs(feed):
            for scores, (clip, start) in zip(predictor.to_scores(outputs), places):
                yield _Window(int(clip), int(start), scores)
            advance(len(outputs))
