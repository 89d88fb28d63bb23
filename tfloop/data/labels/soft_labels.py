"""What is particular to the labels of model-labelled sets, which are probabilities."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels.label_set import LabelSet
from tfloop.data.labels.labels import Labels
from tfloop.data.labels.selection import DROPPED
from tfloop.label_kinds import LIKELY


def model_labelled(label_sets: Sequence[LabelSet]) -> np.ndarray:
    """Returns a mask of the records, set after set, whose labels are a model's probabilities."""
    sizes = [len(label_set.stored.counts) for label_set in label_sets]
    return np.repeat([label_set.probabilities is not None for label_set in label_sets], sizes)


def with_unlikely_classes(labels: StoredLabels, label_sets: Sequence[LabelSet]) -> StoredLabels:
    """Returns the labels with all classes of any model-labelled sets among their words.

    The records of such a set name only the classes that are likely, which may be none at all.
    """
    soft_sets = [label_set for label_set in label_sets if label_set.probabilities]
    if not soft_sets:
        return labels
    names = [name for label_set in soft_sets for name in label_set.names or ()]
    words = list(dict.fromkeys([*labels.words, *names]))
    return dataclasses.replace(labels, type="bytes_list", words=words)


def with_shares_of_chosen_classes(
    mapped: Labels, decoded: Labels, targets: Sequence[int], are_soft: np.ndarray
) -> Labels:
    """Makes the model-labelled rows add up to one again, after classes were merged or dropped.

    A merged class gets the sum of its parts. A clip that is likelier of the dropped classes than of
    the others gets no label.

    Args:
        mapped: The labels for the run's classes, in which merged ones have their maximum.
        decoded: The labels for the stored classes.
        targets: The run's class for each stored one, or `DROPPED`.
        are_soft: A mask of the model-labelled records.
    """
    records = np.flatnonzero(are_soft)
    stored = decoded.dense(records)
    sums = np.zeros((len(records), mapped.shape[1]), np.float32)
    for column, target in enumerate(targets):
        if target != DROPPED:
            sums[:, target] += stored[:, column]
    if DROPPED in targets:
        totals = sums.sum(axis=1, keepdims=True)
        sums = np.divide(sums, totals, out=np.zeros_like(sums), where=totals >= LIKELY)
    rows, columns = np.nonzero(sums)
    others = mapped.select(~are_soft[mapped.rows])
    joined = Labels.of(
        mapped.shape,
        np.concatenate([others.rows, records[rows]]),
        np.concatenate([others.columns, columns]),
        np.concatenate([others.values, sums[rows, columns]]),
    )
    return joined.with_unknown(mapped.unknown)
