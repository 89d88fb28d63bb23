"""The host's work on predictions: how many to ask for at once, and putting them in input order."""

import operator
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import map_present
from tfloop.errors import InputError
from tfloop.loop.steps.inference_step import NO_CLIP, ReplicaPrediction, Rows
from tfloop.util.nested import Nested

# Predictions stay on the devices until they have this size, or have taken this long.
_BLOCK_BYTES = 32 << 20
_BLOCK_SECONDS = 2
_MOST_BATCHES = 32


def next_block_length(
    predictions: Sequence[ReplicaPrediction], batches: int, seconds: float
) -> int:
    """Returns how many batches to predict next, given the size and the time of the last block."""
    leaves = tf.nest.flatten(predictions)
    bytes_per_batch = sum(getattr(leaf, "nbytes", 0) for leaf in leaves) / batches
    by_size = _BLOCK_BYTES // max(bytes_per_batch, 1)
    by_time = _BLOCK_SECONDS * batches // seconds
    return int(np.clip(min(by_size, by_time), 1, _MOST_BATCHES))


def from_all_workers(
    group: ReplicaGroup, predictions: list[ReplicaPrediction]
) -> list[ReplicaPrediction]:
    """Gathers the local replicas' `predictions` from all workers. Every worker must call it.

    The argument and the result are both ordered by batch, and within a batch by replica.
    """
    leaves = tf.nest.flatten(predictions)
    arrays = {str(index): leaf for index, leaf in enumerate(leaves) if leaf is not None}
    predictions_by_worker = []
    for received in group.exchange.arrays_to_all(arrays):
        received_leaves = [received.get(str(index)) for index in range(len(leaves))]
        predictions_by_worker.append(tf.nest.pack_sequence_as(predictions, received_leaves))

    ordered = []
    for start in range(0, len(predictions), group.local_replicas):
        for workers_predictions in predictions_by_worker:
            ordered += workers_predictions[start : start + group.local_replicas]
    return ordered


class ClipSorter:
    """Puts clips back in input order. On several replicas, a clip may end before an earlier one."""

    def __init__(self) -> None:
        self._waiting: dict[int, Rows] = {}  # One row each, by the clip's number.
        self._next_clip = 0

    def add(self, rows: Rows, clips: np.ndarray) -> None:
        """Stores the results of the clips that end in a batch of windows.

        For each row, `clips` has the number of the clip whose last window it is, or `NO_CLIP`.
        """
        for row in np.flatnonzero(clips != NO_CLIP):
            self._waiting[clips[row]] = map_present(operator.itemgetter(row), rows)

    def take_ready(self) -> Rows | None:
        """Removes and returns the clips that are next in input order, or None if there are none."""
        ready = []
        while self._next_clip in self._waiting:
            ready.append(self._waiting.pop(self._next_clip))
            self._next_clip += 1
        if not ready:
            return None
        fields = []
        for values in zip(*ready):
            is_present = values[0] is not None
            fields.append(np.stack(values) if is_present else None)
        return Rows(*fields)


def join_outputs(parts: list[Nested]) -> Nested:
    """Joins the outputs of several batches into one. Shorter sequences are padded with zeros."""
    if not parts:
        raise InputError("The data set to predict on holds no batch.")
    return tf.nest.map_structure(_concatenate_padded, *parts)


def _concatenate_padded(*arrays: np.ndarray) -> np.ndarray:
    """Concatenates arrays along axis 0, after zero-padding each other axis to its largest size."""
    if arrays[0].ndim == 1:
        return np.concatenate(arrays)
    largest_row = np.max([array.shape[1:] for array in arrays], axis=0)
    padded = []
    for array in arrays:
        missing = largest_row - array.shape[1:]
        widths = [(0, 0)] + [(0, size) for size in missing]
        padded.append(np.pad(array, widths))
    return np.concatenate(padded)
