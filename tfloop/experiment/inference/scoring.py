"""One pass of a classifier over labelled data: its probabilities, the truth and the loss."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfloop.analysis.disk_matrix import DiskMatrix
from tfloop.analysis.scores import Scores
from tfloop.data.feeds.feed import Feed, LoaderFeed
from tfloop.errors import InputError
from tfloop.loop.evaluator import Evaluator
from tfloop.metrics.shapes import positives
from tfloop.tasks import Task, unknown
from tfloop.util.progress import progress


def scores_of(task: Task, outputs: np.ndarray) -> np.ndarray:
    """As float64 rows."""
    rows = outputs[:, None] if outputs.ndim == 1 else outputs
    return np.asarray(task.to_scores(tf.constant(rows, tf.float64)))


def ids_of(feed: Feed) -> list[str] | None:
    return feed.loader.ids() if isinstance(feed, LoaderFeed) else None


def score(
    evaluator: Evaluator, feed: Feed, kind: str, names: Sequence[str]
) -> tuple[Scores, float]:
    """`kind` is that of the labels. The second result is the mean loss."""
    task, width, ids = evaluator.task_for(feed), len(names), ids_of(feed)
    labels, scores = (
        DiskMatrix(width, float if kind == "regression" else bool),
        DiskMatrix(width, float),
    )
    known = None if task.ignore_label is None else DiskMatrix(width, bool)
    total, units, tell = 0.0, 0.0, progress(len(ids) if ids else None, "clips scored")
    told = []  # Whether anything is known of each clip.
    for rows in evaluator.predict(feed):
        mask = task.known_labels(y := tf.constant(rows.y))
        y = unknown.zeroed(y, mask)
        told.append(np.ones(len(y), bool) if mask is None else np.any(mask, 1))
        truth = y if kind == "regression" else positives(y, width, kind == "multiclass")
        labels.append(truth.numpy().reshape(-1, width)[told[-1]])
        scores.append(scores_of(task, rows.outputs)[told[-1]])
        if known is not None and mask is not None:
            known.append(np.broadcast_to(mask, (len(y), width))[told[-1]])
        total, units = total + rows.losses.sum(dtype=float), units + rows.units.sum(dtype=float)
        tell(len(scores))
    if not len(scores):
        raise InputError(f"The data to evaluate on holds no {'known label' if told else 'batch'}.")
    kept = [ids[i] if ids else str(i) for i in np.flatnonzero(np.concatenate(told))]
    return Scores(kind, names, kept, labels, scores, known), total / units
