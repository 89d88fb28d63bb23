"""`Predictor`: a trained model on its devices, with all that is needed to score data with it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfloop import label_kinds
from tfloop.analysis.disk_matrix import DiskMatrix
from tfloop.analysis.scores import Scores
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips.clips import Clips
from tfloop.data.feeds.feed import Feed, LoaderFeed
from tfloop.data.loaders.clip_loaders import CoveringLoader
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError
from tfloop.experiment.classifier_inputs import ClassifierInputs
from tfloop.label_kinds import LabelKind
from tfloop.loop import out_of_memory
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.feed_factory import FeedFactory
from tfloop.loop.steps.inference_step import Rows
from tfloop.metrics.shapes import positives
from tfloop.run_dir.folder import RunFolder
from tfloop.tasks import Task, unknown
from tfloop.tracking.display import Display
from tfloop.util.progress import progress_bar


class ScoresAndLoss(NamedTuple):
    """A model's scores for labelled clips, and its mean loss on them."""

    scores: Scores
    loss: float


class Predictor:
    """Runs a model over data without training it.

    Evaluation, prediction, comparison, export and the end of training all go through this class.
    A caller turns its data into batches with `feed`, and passes the result to `outputs`, `metrics`
    or `score`. Each of those makes one pass over the data.

    Args:
        model: The model, with its weights.
        task: Turns the model's outputs into scores, and defines the loss and the metrics.
        group: The replicas that hold the model.
        spec: How the training clips were read, if tfloop read them itself.
        folder: The folder of the model's run. `TFRecords` are read with the spec stored there.
        tf32: False makes GPUs compute without TF32, whatever the process allows.
    """

    def __init__(
        self,
        model: keras.Model,
        task: Task,
        group: ReplicaGroup,
        *,
        spec: DataSpec | None = None,
        folder: RunFolder | None = None,
        tf32: bool = True,
    ) -> None:
        self.model = model
        self.task = task
        self.spec = spec
        self.group = group
        self._tf32 = tf32
        self._evaluator = Evaluator(group, model, task, tf32=tf32)
        self._feeds = FeedFactory(group, model, task, seed=None, folder=folder)

    @property
    def kind(self) -> LabelKind | None:
        """The kind of labels, such as multilabel, or None if the task has no built-in kind."""
        return label_kinds.BY_NAME.get(self.task.label_kind or "")

    @property
    def gives_values(self) -> bool:
        """Whether the scores are a regression's values, and not class probabilities."""
        return self.kind is not None and not self.kind.has_classes

    @property
    def gives_frames(self) -> bool:
        """Whether the model is a detector, which has scores for each frame of a window."""
        return self.kind is not None and self.kind.has_frames

    @property
    def class_names(self) -> list[str]:
        """The names of the scores' columns. They are numbers for data that had no names."""
        if self.spec and self.spec.classes:
            return self.spec.classes.names
        return [str(number) for number in range(getattr(self.task, "num_classes", 0))]

    def feed(self, use: str, data: Any, batch_size: int) -> Feed:
        """Makes a feed of any data that a `Trainer` takes. `use` is "evaluate" or "predict"."""
        return self._feeds.feed(use, data, batch_size)

    def task_for(self, feed: Feed) -> Task:
        """Returns the task whose `ignore_label` matches the feed's unknown labels."""
        return self._evaluator.task_for(feed)

    def rows(self, feed: Feed, between_blocks: Callable[[], None]) -> Iterator[Rows]:
        """Yields the outputs of one pass, with the labels and losses if the feed has labels."""
        return self._evaluator.predict(feed, between_blocks)

    def outputs(
        self, feed: Feed, between_blocks: Callable[[], None] = lambda: None
    ) -> Iterator[Any]:
        """Yields the model's outputs as arrays, for some examples at a time, in input order.

        `between_blocks` is called between the compiled calls, and may raise to end the pass.
        """
        for rows in self.rows(feed, between_blocks):
            yield rows.outputs

    def to_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Turns outputs into float64 scores, with a row for each example."""
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        return np.asarray(self.task.to_scores(tf.constant(outputs, tf.float64)))

    def scores_of(
        self, clips: Clips, batch_size: int, between_blocks: Callable[[], None] = lambda: None
    ) -> Iterator[np.ndarray]:
        """Yields the scores [clips, `class_names`] of some clips at a time, in their order.

        The clips may have been opened for another run. They are read again at this model's rate,
        with its window and its pooling. The model must not be a detector.
        """
        assert self.spec and not self.gives_frames
        feed = self.feed("predict", ClipSource(clips.read_as(self.spec)), batch_size)
        return map(self.to_scores, self.outputs(feed, between_blocks))

    def metrics(self, feed: Feed) -> dict[str, float]:
        """Returns the loss and the task's Keras metrics by name, over a labelled feed."""
        with out_of_memory.explained_for_inference():
            return self._evaluator.evaluate(feed, Display(enabled=False))

    def score(self, feed: Feed) -> ScoresAndLoss:
        """Returns the scores, labels and mean loss of a labelled feed's clips.

        Clips of which no label is known are left out. `self.kind` must not be None.
        """
        assert self.kind
        ids = ids_of(feed)
        table = _ScoreTable(self.kind, self.class_names, self.task_for(feed))
        with progress_bar(len(ids) if ids else None, "clips scored") as advance:
            for rows in self.rows(feed, between_blocks=lambda: None):
                table.add(rows, self.to_scores(rows.outputs))
                advance(len(rows.outputs))
        return table.result(ids)

    def embedder(self) -> "Predictor":
        """Returns a predictor that outputs embeddings: the inputs of the classifying layer."""
        embedder = copy.copy(self)
        embedder.task = ClassifierInputs(self.task)
        embedder._evaluator = Evaluator(self.group, self.model, embedder.task, tf32=self._tf32)
        return embedder

    def weights(self) -> list[np.ndarray]:
        """Returns the values of the model's weights."""
        return self._evaluator.variables.first_replica_values(self.model.weights)

    def with_weights(
        self, weights: Sequence[np.ndarray]
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager inside which the model has `weights` in place of its own."""
        return self._evaluator.variables.with_weights(weights)


def stop_if_signalled(group: ReplicaGroup, activity: str) -> None:
    """Raises Interrupted on all workers if any had a stop signal. Every worker must call it.

    `activity` follows the word "while" in the message.
    """
    signal = int(group.exchange.largest([signals.received()])[0])
    if signal:
        raise signals.interruption(signal, f"while {activity}. The same command goes on.")


def ids_of(feed: Feed) -> list[str] | None:
    """Returns the ids of a feed's examples in order, or None if they have none."""
    if isinstance(feed, LoaderFeed):
        return feed.loader.ids()
    return None


def clips_of(feed: Feed) -> Clips | None:
    """Returns the clips of a feed for evaluation or prediction, or None if it has other data."""
    if isinstance(feed, LoaderFeed) and isinstance(feed.loader, CoveringLoader):
        return feed.loader.clips
    return None


class _ScoreTable:
    """Collects the labels, scores and losses of one pass, in bounded memory."""

    def __init__(self, kind: LabelKind, class_names: Sequence[str], task: Task) -> None:
        self._kind = kind
        self._class_names = class_names
        self._task = task
        self._width = len(class_names)
        self._labels = DiskMatrix(self._width, bool if kind.has_classes else float)
        self._scores = DiskMatrix(self._width, float)
        self._known: DiskMatrix | None = None
        if task.ignore_label is not None:
            self._known = DiskMatrix(self._width, bool)
        self._kept: list[np.ndarray] = []  # For each clip, whether any of its labels is known.
        self._loss_total = 0.0
        self._loss_units = 0.0

    def add(self, rows: Rows, scores: np.ndarray) -> None:
        """Appends some clips' labels, scores and losses, skipping clips with no known label."""
        labels = tf.constant(rows.y)
        known = self._task.known_labels(labels)
        labels = unknown.zero_unknown(labels, known)
        if self._kind.has_classes:
            labels = positives(labels, self._width, self._kind.exclusive)
        kept = np.ones(len(scores), bool)
        if known is not None:
            kept = np.any(known, axis=1)
        self._kept.append(kept)
        self._labels.append(labels.numpy().reshape(-1, self._width)[kept])
        self._scores.append(scores[kept])
        if self._known is not None and known is not None:
            self._known.append(np.broadcast_to(known, (len(scores), self._width))[kept])
        self._loss_total += rows.losses.sum(dtype=float)
        self._loss_units += rows.units.sum(dtype=float)

    def result(self, ids: Sequence[str] | None) -> ScoresAndLoss:
        """Returns the collected scores and the mean loss. Raises InputError if there are none.

        `ids` has an id for every clip, skipped ones too. Without it, a clip's index is its id.
        """
        if not self._kept:
            raise InputError("The data to evaluate on holds no batch.")
        if not len(self._scores):
            raise InputError("The data to evaluate on holds no known label.")
        kept_indices = np.flatnonzero(np.concatenate(self._kept)).tolist()
        kept_ids = [ids[index] if ids else str(index) for index in kept_indices]
        scores = Scores(
            self._kind.name, self._class_names, kept_ids, self._labels, self._scores, self._known
        )
        return ScoresAndLoss(scores, self._loss_total / self._loss_units)
