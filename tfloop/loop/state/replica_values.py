"""Moves the values of variables between the replicas and the hosts, and takes their mean.

A *stack* is an array that holds one variable's value on several replicas, with a row for each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.loop.state import layer_state
from tfloop.run_dir.folder import members, numbered

Variable: TypeAlias = keras.Variable | tf.Variable


class ReplicaValues:
    """Reads and writes the replicas' copies of variables, as NumPy arrays. It all runs eagerly.

    Every worker must call the methods that say so, since those exchange values between workers.
    """

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        self._local = slice(group.first_replica, group.first_replica + group.local_replicas)
        # How many batches each local replica has had, if the workers have shards of their own.
        self._batch_counts: np.ndarray | None = None

    def first(self, variable: Variable) -> np.ndarray:
        """Returns the first local replica's value, as an array that later steps do not change."""
        return _on_host(self._group.copies(variable)[0])

    def assign(self, variable: Variable, values: Sequence[np.ndarray] | np.ndarray) -> None:
        """Assigns `values[i]` to replica i's copy of a variable, for this worker's replicas.

        `values` has an item for each replica of all workers.
        """
        for copy, value in zip(self._group.copies(variable), values[self._local]):
            copy.assign(np.asarray(value).astype(copy.dtype.as_numpy_dtype))

    def stacks_on_chief(self, variables: Sequence[Variable]) -> list[np.ndarray]:
        """Gathers each variable's values on all replicas into an array [replicas, *its shape].

        Every worker must call it. The chief gets the arrays, and the other workers an empty list.
        """
        if not variables:
            return []
        local_stacks = numbered("values", [self._local_stack(variable) for variable in variables])
        received = self._group.exchange.arrays_to_chief(local_stacks)
        stacks_by_worker = [members("values", arrays) for arrays in received]
        return [np.concatenate(stacks) for stacks in zip(*stacks_by_worker)]

    def totals(self, variables: Sequence[Variable]) -> list[np.ndarray]:
        """Returns each variable's sum over all replicas, in float64. Every worker must call it."""
        local_totals = [_weighted_sum(self._local_values(variable)) for variable in variables]
        return self._sum_over_workers(local_totals)

    def means(self, variables: Sequence[Variable]) -> list[np.ndarray]:
        """Returns each variable's mean over all replicas, in float64. Every worker must call it.

        Only sums travel, so the cost does not grow with the number of workers.
        """
        total_weight = float(self._group.replicas)
        if self._batch_counts is not None:
            total_weight = self._group.exchange.total(self._batch_counts).sum()
        local_values = [self._local_values(variable) for variable in variables]
        return _means(local_values, self._batch_counts, total_weight, self._sum_over_workers)

    # The replicas' weights in a mean.

    def count_batches(self, count: int, *, own_shard: bool) -> None:
        """Counts this worker's batches, from the first time that it reads a shard of its own.

        The workers' numbers of batches can then differ, and a replica weighs as much in a mean as
        it had batches. Otherwise a worker with an empty shard would pull the mean of the layers'
        statistics towards their initial values.
        """
        if own_shard and self._batch_counts is None:
            self._batch_counts = np.zeros(self._group.local_replicas)
        if self._batch_counts is not None:
            self._batch_counts += count

    def batch_counts(self) -> np.ndarray | None:
        """Returns every replica's number of batches, if counted. Every worker must call it."""
        if self._batch_counts is None:
            return None
        counts = np.zeros(self._group.replicas)
        counts[self._local] = self._batch_counts
        return self._group.exchange.total(counts)

    def restore_batch_counts(self, counts: np.ndarray | None) -> None:
        """Restores a result of `batch_counts`, unless it is for another number of replicas."""
        self._batch_counts = None
        if counts is not None and len(counts) == self._group.replicas:
            self._batch_counts = counts[self._local].copy()

    def _local_values(self, variable: Variable) -> list[np.ndarray]:
        return [_on_host(copy) for copy in self._group.copies(variable)]

    def _local_stack(self, variable: Variable) -> np.ndarray:
        return np.stack(self._local_values(variable))

    def _sum_over_workers(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Returns each array's sum over all workers, by one exchange for all of them."""
        if self._group.workers == 1 or not arrays:
            return arrays
        joined = np.concatenate([array.ravel() for array in arrays])
        ends = np.cumsum([array.size for array in arrays])
        sums = np.split(self._group.exchange.total(joined), ends)
        return [total.reshape(array.shape) for total, array in zip(sums, arrays)]


def merged(stack: np.ndarray, batch_counts: np.ndarray | None) -> np.ndarray:
    """Reduces `stack`, a variable's values of shape [replicas, ...], to one value of its dtype.

    For floats it is the replicas' mean, weighted by `batch_counts` if those are given. Other types
    have no mean, and take the value of the first replica that had the most batches.
    """
    if batch_counts is None:
        batch_counts = np.ones(len(stack))
    if stack.dtype.kind != "f":
        return stack[batch_counts.argmax()]
    (mean,) = _means([list(stack)], batch_counts, batch_counts.sum())
    return mean.astype(stack.dtype)


def _means(
    values_by_variable: Sequence[Sequence[np.ndarray]],
    weights: np.ndarray | None,
    total_weight: float,
    add_other_replicas: Callable[[list[np.ndarray]], list[np.ndarray]] | None = None,
) -> list[np.ndarray]:
    """Returns each variable's weighted mean over the replicas, in float64.

    Args:
        values_by_variable: For each variable, its values on some or all of the replicas.
        weights: The weight of each of those replicas, or None for 1.
        total_weight: The weight of all replicas together.
        add_other_replicas: If those are not all replicas, adds the others' weighted sums.
    """
    sums = [_weighted_sum(values, weights) for values in values_by_variable]
    if add_other_replicas:
        sums = add_other_replicas(sums)
    return [total / total_weight for total in sums]


def _weighted_sum(values: Sequence[np.ndarray], weights: np.ndarray | None = None) -> np.ndarray:
    """Returns the sum of some arrays in float64, each times its weight if there are weights."""
    terms = [np.asarray(value, np.float64) for value in values]
    if weights is not None:
        terms = [weight * term for weight, term in zip(weights, terms)]
    return np.asarray(functools.reduce(np.add, terms))


def _on_host(variable: tf.Variable) -> np.ndarray:
    """Returns a variable's value, copied once from a GPU and not at all on a CPU.

    On a CPU the array shares the variable's buffer. TensorFlow sees that the buffer is in use, and
    writes the next value into a new one.
    """
    with tf.device(variable.device):
        return layer_state.storable(variable.read_value())
