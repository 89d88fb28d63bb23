"""One pass of a classifier over labelled data: its probabilities, the truth and the loss."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfloop.data.feeds import Feed, LoaderFeed
from tfloop.errors import InputError
from tfloop.loop.evaluator import Evaluator
from tfloop.metrics.shapes import positives
from tfloop.progress import progress
from tfloop.report.disk_matrix import DiskMatrix
from tfloop.report.scored import Scored
from tfloop.tasks import Task


def scores_of(task: Task, outputs: np.ndarray) -> np.ndarray:
    """As float64 rows."""
    rows = outputs[:, None] if outputs.ndim == 1 else outputs
    return np.asarray(task.to_scores(tf.constant(rows, tf.float64)))


def ids_of(feed: Feed) -> list[str] | None:
    return feed.loader.ids() if isinstance(feed, LoaderFeed) else None


def score(
    evaluator: Evaluator, feed: Feed, kind: str, names: Sequence[str]
) -> tuple[Scored, float]:
    """`kind` is that of the labels. The second result is the mean loss."""
    labels, scores, ids = DiskMatrix(len(names), bool), DiskMatrix(len(names), float), ids_of(feed)
    total, units, tell = 0.0, 0.0, progress(len(ids) if ids else None, "clips scored")
    exclusive = Scored(kind, names, [], labels, scores).exclusive
    for rows in evaluator.predict(feed):
        labels.append(positives(rows.y, len(names), exclusive).numpy())
        scores.append(scores_of(evaluator.task, rows.outputs))
        total, units = total + rows.losses.sum(dtype=float), units + rows.units.sum(dtype=float)
        tell(len(scores))
    if not len(scores):
        raise InputError("The data to evaluate on holds no batch.")
    ids = ids or [str(number) for number in range(len(scores))]
    return Scored(kind, names, ids, labels, scores), total / units
