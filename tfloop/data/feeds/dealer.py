"""Cuts a worker's batch into the rows of each of its replicas."""

import enum
import functools
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present, rows_of

# With `PerWorker` data, the workers' row indices start this far apart, so that dropout differs.
_ROWS_OF_A_WORKER = 1 << 24

# Row indices or counts. They stay in NumPy where they can, so that a batch of a fixed size has
# parts of fixed sizes.
RowNumbers: TypeAlias = int | np.ndarray | tf.Tensor
AnyTensor: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor


class Delivery(enum.Enum):
    """What a worker's data set yields: global batches, its rows of them, or batches of its own."""

    WHOLE_BATCHES = "every global batch, of which it uses only its own rows"
    OWN_ROWS = "its own rows of every global batch, with that batch's size in `total`"
    OWN_BATCHES = "batches of its own, which are stand-ins where `real` is false"


class Dealer:
    """Divides batches among the local replicas, as `np.array_split` would.

    Args:
        group: The replicas.
        delivery: Whether the batches are global ones, this worker's rows of those, or its own.
        extra_rows: How many rows the batches have beyond this worker's share, for the transforms.
            Each replica gets as many beyond its own share.
    """

    def __init__(self, group: ReplicaGroup, delivery: Delivery, extra_rows: int) -> None:
        self._group = group
        self._delivery = delivery
        self._extra_rows = extra_rows

    def deal(self, batch: Batch) -> list[Batch]:
        """Returns each local replica's rows of a batch. It runs in a graph, on the host.

        A replica for which no row is left gets another's row as a dummy, with `real` false, since
        not every GPU kernel takes an empty batch.
        """
        group = self._group
        rows = batch._replace(total=None, real=None)
        if group.replicas == 1:
            return [rows._replace(first=tf.constant(0, tf.int64))]

        edges = self._edges(batch)
        local_edges = edges
        if self._delivery is not Delivery.WHOLE_BATCHES:
            local_edges = edges - edges[0]
        last_row = rows_of(batch) - (1 + self._extra_rows)
        starts = _minimum(local_edges[:-1], last_row)
        stops = _maximum(local_edges[1:], starts + 1)
        if self._extra_rows:
            stops = stops + self._extra_rows

        first_rows = tf.cast(edges, tf.int64)
        is_real = tf.greater(edges[1:], edges[:-1])
        if self._delivery is Delivery.OWN_BATCHES:
            first_rows += group.index * _ROWS_OF_A_WORKER
            is_real &= batch.real

        parts = []
        for replica in range(group.local_replicas):
            cut = functools.partial(take_rows, start=starts[replica], stop=stops[replica])
            part = map_present(cut, rows)
            parts.append(part._replace(first=first_rows[replica], real=is_real[replica]))
        return parts

    def _edges(self, batch: Batch) -> np.ndarray | tf.Tensor:
        """Returns the rows at which the local replicas' shares begin, and where the last ends.

        They are indices into the global batch or, with `PerWorker` data, into this worker's batch.
        """
        group = self._group
        total = batch.total if self._delivery is Delivery.OWN_ROWS else rows_of(batch)
        replicas_before = np.arange(group.local_replicas + 1, dtype=np.int32)
        if self._delivery is Delivery.OWN_BATCHES:
            sharing_replicas = group.local_replicas
        else:
            sharing_replicas = group.replicas
            replicas_before += group.first_replica
        per_replica = total // sharing_replicas
        left_over = total % sharing_replicas
        return replicas_before * per_replica + _minimum(replicas_before, left_over)


def take_rows(tensor: AnyTensor, start: RowNumbers, stop: RowNumbers) -> AnyTensor:
    """Returns the rows from `start` up to `stop` of a dense, ragged or sparse tensor."""
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[start:stop]
    other_axes = tensor.shape.rank - 1
    begin = tf.pad(tf.cast([start], tf.int64), [[0, other_axes]])
    size = tf.concat([tf.cast([stop - start], tf.int64), tensor.dense_shape[1:]], axis=0)
    part = tf.sparse.slice(tensor, begin, size)
    part.set_shape([None, *tensor.shape[1:]])
    return part


def _minimum(first: RowNumbers, second: RowNumbers) -> np.ndarray | tf.Tensor:
    """Returns the elementwise minimum: a tensor if either is one, and otherwise an array."""
    if tf.is_tensor(first) or tf.is_tensor(second):
        return tf.minimum(first, second)
    return np.minimum(first, second)


def _maximum(first: RowNumbers, second: RowNumbers) -> np.ndarray | tf.Tensor:
    """Returns the elementwise maximum: a tensor if either is one, and otherwise an array."""
    if tf.is_tensor(first) or tf.is_tensor(second):
        return tf.maximum(first, second)
    return np.maximum(first, second)
