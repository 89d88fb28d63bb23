"""Scores a detector, or a clip classifier, on recordings whose events are known."""

import dataclasses
import math
import tempfile
from collections.abc import Iterable, Sequence

import numpy as np

from tfloop.analysis.detection import decoding, evaluation, tuning
from tfloop.analysis.detection.decoding import Decoding
from tfloop.analysis.detection.event_scores import EventScores
from tfloop.analysis.detection.recordings import ScoredRecording
from tfloop.analysis.evaluation import Evaluation
from tfloop.analysis.events import Event
from tfloop.data import cache
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips.clips import RecordClips
from tfloop.data.detection.recordings import Recordings
from tfloop.data.records.keys import Annotation
from tfloop.experiment.detection import finding, scanning, truth
from tfloop.experiment.detection.finding import RecordingEvents
from tfloop.experiment.detection.scanning import ScoredWindow
from tfloop.experiment.predictor import Predictor
from tfloop.experiment.settings import COLLAR_SECONDS
from tfloop.experiment.stored.stored_run import Thresholds
from tfloop.storage import atomic

_LONGEST_CLASSIFIER_FRAME = 0.05  # In seconds.
# Short events are tuned with a collar of this share of their median length, or of so many frames.
_TUNING_COLLAR_SHARE = 0.2
_LEAST_TUNING_COLLAR_FRAMES = 2


class Scan:
    """A model's scores along annotated recordings, which can be tuned on and evaluated.

    Making one runs the model, so every worker must do that.

    Args:
        predictor: A detector, or a clip classifier.
        pieces: The recordings' records.
        batch_size: How many windows are scored at a time.
        class_names: Those of the model's classes that are scored, in order. By default all are.
    """

    def __init__(
        self,
        predictor: Predictor,
        pieces: RecordClips,
        batch_size: int,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self.recordings = Recordings(pieces)
        self.class_names = list(class_names or predictor.class_names)
        self._columns = [predictor.class_names.index(name) for name in self.class_names]
        annotated = truth.annotated(self.recordings, self._columns)
        spec = pieces.spec
        self._windows: list[list[ScoredWindow]] = []  # Only a clip classifier has these.
        if spec.frame:
            frame_seconds = spec.frame_seconds
            frames = scanning.frames_of_each(predictor, self.recordings, batch_size)
        else:
            hop_seconds = spec.hop / self.recordings.rate
            frame_seconds = hop_seconds / math.ceil(hop_seconds / _LONGEST_CLASSIFIER_FRAME)
            scored = scanning.windows_of_each(predictor, self.recordings, batch_size)
            self._windows = [list(windows) for windows in scored]
            frames = (iter([_as_frames(windows, frame_seconds)]) for windows in self._windows)
        self._scored = []
        for scores, recording in zip(_stored_in_a_file(frames, self._columns), annotated):
            self._scored.append(ScoredRecording(recording, scores, frame_seconds))

    @property
    def has_events(self) -> bool:
        """Whether any of the recordings has a true event with its times."""
        return any(scored.annotated.events for scored in self._scored)

    def tune(self, max_false_alarms: float | None, collar: float | None = None) -> Thresholds:
        """Returns a detector's settings with the best event F1, or the best recall in a budget.

        Args:
            max_false_alarms: The budget for an hour, or None.
            collar: The collar in seconds. By default it is the usual one, or less for short events.
        """
        if collar is None:
            collar = self.fitting_collar()
        tuned = tuning.tune(self._scored, len(self.class_names), collar, max_false_alarms)
        fingerprint = self.recordings.fingerprint()
        return Thresholds(np.array(tuned.thresholds), fingerprint, tuned.to_json())

    def fitting_collar(self) -> float:
        """Returns the usual collar, or a fifth of the median event if that is less."""
        lengths = self.recordings.annotations.of_kind(Annotation.EVENT).seconds
        if not len(lengths):
            return COLLAR_SECONDS
        least = _LEAST_TUNING_COLLAR_FRAMES * self._scored[0].frame_seconds
        fitting = max(_TUNING_COLLAR_SHARE * float(np.median(lengths)), least)
        return min(fitting, COLLAR_SECONDS)

    def find(self, chosen: Decoding) -> list[RecordingEvents]:
        """Returns each recording's events. `chosen` has settings for all the model's classes."""
        found = []
        for events, path, offset in zip(
            self._events(chosen), self.recordings.ids(), self.recordings.offsets.tolist()
        ):
            found.append(RecordingEvents(path, events).later_by(offset))
        return found

    def evaluate(self, chosen: Decoding, collar: float, resamples: int) -> Evaluation[EventScores]:
        """Compares the events that these settings find with the true ones."""
        return evaluation.evaluate_events(
            self._scored,
            self._events(chosen),
            self.class_names,
            collar,
            resamples,
            decoding=self._for_scored_classes(chosen),
            read_audio=truth.audio_reader(self.recordings),
        )

    def _events(self, chosen: Decoding) -> list[list[Event]]:
        chosen = self._for_scored_classes(chosen)
        found = []
        for windows in self._windows:
            its_scores = (ScoredWindow(span, scores[self._columns]) for span, scores in windows)
            found.append(finding.in_windows(its_scores, chosen))
        if found:
            return found
        for scored in self._scored:
            seconds = scored.annotated.seconds
            found.append(
                decoding.decode([scored.frame_scores], scored.frame_seconds, chosen, seconds)
            )
        return found

    def _for_scored_classes(self, chosen: Decoding) -> Decoding:
        settings = {}
        for name, values in dataclasses.asdict(chosen).items():
            settings[name] = tuple(values[column] for column in self._columns)
        return Decoding(**settings)


def frame_metrics(predictor: Predictor, pieces: RecordClips, batch_size: int) -> dict[str, float]:
    """Returns a detector's loss and its AUCs over frames, as validation computes them."""
    batch_size = scanning.fitting_batch_size(predictor, pieces.spec, batch_size)
    metrics = predictor.metrics(predictor.feed("evaluate", ClipSource(pieces), batch_size))
    return {name: metrics[name] for name in ("auc_roc", "auc_pr", "loss") if name in metrics}


def _as_frames(windows: Sequence[ScoredWindow], frame_seconds: float) -> np.ndarray:
    """Gives each frame of a recording the highest scores of the windows that hold it."""
    last = windows[-1]
    frames = np.zeros((math.ceil(last.span[1] / frame_seconds), len(last.scores)), np.float32)
    for span, scores in windows:
        first, stop = np.round(span / frame_seconds).astype(int)
        frames[first:stop] = np.maximum(frames[first:stop], scores)
    return frames


def _stored_in_a_file(
    recordings: Iterable[Iterable[np.ndarray]], columns: list[int]
) -> list[np.ndarray]:
    """Writes some columns of each recording's chunks to a temporary file, and maps it to memory."""
    folder = cache.directory()
    frames = 0
    ends = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for chunks in recordings:
            for chunk in chunks:
                with atomic.writing(folder):
                    file.write(chunk[:, columns].astype(np.float32).tobytes())
                frames += len(chunk)
            ends.append(frames)
        with atomic.writing(folder):
            file.flush()
        all_frames = np.memmap(file, np.float32, mode="r", shape=(frames, len(columns)))
    return np.split(all_frames, ends[:-1])
