"""A model's variables: which differ between replicas, and their way to and from arrays."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of
from tfloop.loop.state import layer_state
from tfloop.loop.state.metric_set import MetricSet
from tfloop.loop.steps.replica_layers import draws_by_example, is_synchronized
from tfloop.run_dir.folder import members, numbered
from tfloop.run_dir.resuming import require_shapes

# Replicas' seeds lie this far apart.
_SEED_STRIDE = 1_000_003
# The array of a checkpoint with the batches that each replica has had of `PerWorker` data.
_BATCHES = "replica_batches"


class ModelVariables:
    """A built model's variables under a strategy."""

    def __init__(self, group: ReplicaGroup, model: keras.Model, invariant: bool) -> None:
        self.group, self.model, self.invariant = group, model, invariant
        require_in_scope(group, model.weights, "model")
        # Frozen layers change nothing, and may be large.
        layers = [layer for layer in layers_of(model) if layer.trainable]
        owners = {id(v): layer for layer in layers for v in layer._non_trainable_variables}
        changing = [weight for weight in model.non_trainable_weights if id(weight) in owners]
        self.seeds = [v for v in model.variables if v.name == "seed_generator_state"]
        self.statistics = [v for v in changing if "float" in v.dtype]
        self.per_replica = [*changing, *self.seeds]
        self.unsynchronized = [v for v in changing if not is_synchronized(owners[id(v)], invariant)]
        self.synchronized = any(is_synchronized(layer, invariant) for layer in layers)
        # Layers that draw by example need the same seed on all replicas.
        drawing = filter(draws_by_example, layers_of(model) if invariant else ())
        self._common_seeds = {id(v) for layer in drawing for v in layer.variables}
        self.averages: list[tuple[Any, Any]] = []  # Pairs of a weight and its moving average.
        self._swapped = False
        # How many batches each local replica has had, if the workers have shards of their own.
        self._batches: np.ndarray | None = None

    def note_batches(self, count: int, *, own_shard: bool) -> None:
        """Counts this worker's batches, once the workers' numbers of batches can differ.

        A replica's statistics then weigh as much as it had batches. Otherwise a worker with an
        empty shard would pull the mean towards their initial values.
        """
        if own_shard and self._batches is None:
            self._batches = np.zeros(self.group.local_replicas)
        if self._batches is not None:
            self._batches += count

    def spread_seeds(self, seed: int | None) -> None:
        """Gives each replica its own random numbers; without `seed` the first keeps the model's."""
        own = numbered("seeds", self.first(self.seeds))
        chiefs = members("seeds", self.group.exchange.arrays_from_chief(own))
        for number, (variable, first) in enumerate(zip(self.seeds, chiefs)):
            if seed is not None:
                first = np.array([np.random.default_rng([seed, 2, number]).integers(1 << 30), 0])
            self._assign_each(variable, self._seeds_from(variable, first))

    @contextlib.contextmanager
    def for_inference(self) -> Iterator[None]:
        """Puts in the averaged weights and the replicas' mean statistics for a while."""
        if self._swapped:
            yield
            return
        new: list[Any] = [(weight, self.group.copies(average)) for weight, average in self.averages]
        if self.group.replicas > 1:
            for variable, mean in zip(self.statistics, self._mean_statistics()):
                new.append((variable, [mean] * self.group.local_replicas))
        with self._holding(new):
            yield

    @contextlib.contextmanager
    def with_weights(self, weights: Sequence[np.ndarray]) -> Iterator[None]:
        """Puts in stored weights for a while."""
        copies = self.group.local_replicas
        with self._holding([(v, [w] * copies) for v, w in zip(self.model.weights, weights)]):
            yield

    @contextlib.contextmanager
    def _holding(self, new: Sequence[tuple[Any, Sequence[Any]]]) -> Iterator[None]:
        # Seeds too: a layer may draw random numbers in inference, and training must not notice.
        copies = [c for v in [*(v for v, _ in new), *self.seeds] for c in self.group.copies(v)]
        live = [copy.read_value() for copy in copies]
        self._swapped = True
        try:
            for copy, value in zip(copies, (value for _, values in new for value in values)):
                copy.assign(value)
            yield
        finally:
            self._swapped = False
            for copy, value in zip(copies, live):
                copy.assign(value)

    def first(self, variables: Sequence[Any]) -> list[np.ndarray]:
        """Returns the first local replica's values, as arrays that later steps do not change."""
        return [_on_host(copy) for copy in self.group.own(variables, 0)]

    def capture(
        self,
        shared: Mapping[str, Sequence[Any]],
        metrics: MetricSet,
        copied: Mapping[int, np.ndarray],
    ) -> dict[str, np.ndarray]:
        """Gives the chief all that a checkpoint holds of the devices. Every worker calls it.

        Args:
            shared: Besides the weights, the variables that are the same on all replicas, by kind.
            metrics: The running metrics.
            copied: The values that are on the host already, by the `id` of their variables.
        """
        layers = self._stacked(self.per_replica)
        counts = self._metric_state(metrics)
        batches = self._batches_of_all_replicas()
        layers_own = layer_state.capture(self.model)
        if not self.group.is_chief:
            return {}
        means = {id(v): _mean(stacked, batches) for v, stacked in zip(self.per_replica, layers)}
        at_hand = {**copied, **means}
        arrays = {} if batches is None else {_BATCHES: batches}
        for kind, variables in {"weights": self.model.weights, **shared}.items():
            values = [at_hand[id(v)] if id(v) in at_hand else self.first([v])[0] for v in variables]
            arrays.update(numbered(kind, values))
        return {**arrays, **layers_own, **numbered("layers", layers), **numbered("metrics", counts)}

    def _mean_statistics(self) -> list[np.ndarray]:
        """Returns the mean of each statistic over all replicas."""
        if self._batches is None:
            means = [total / self.group.replicas for total in self._totals(self.statistics)]
        else:
            shares = self._batches / self.group.exchange.total(self._batches).sum()
            local = [np.tensordot(shares, self._local_rows(v), axes=1) for v in self.statistics]
            means = self._summed_over_workers(local)
        dtypes = [variable.value.dtype.as_numpy_dtype for variable in self.statistics]
        return [mean.astype(dtype) for mean, dtype in zip(means, dtypes)]

    def _batches_of_all_replicas(self) -> np.ndarray | None:
        if self._batches is None:
            return None
        batches = np.zeros(self.group.replicas)
        batches[self._own_replicas] = self._batches
        return self.group.exchange.total(batches)

    @property
    def _own_replicas(self) -> slice:
        first = self.group.first_replica
        return slice(first, first + self.group.local_replicas)

    def _metric_state(self, metrics: MetricSet) -> list[np.ndarray]:
        """Gives the chief the metrics' variables, with a row for each replica.

        A histogram has just one row, the sum. Whole numbers add up exactly in any order, so the
        run goes on to the bit, and the checkpoint does not grow with the number of replicas.
        """
        totals = self._totals(metrics.histograms)
        values = {id(variable): total[None] for variable, total in zip(metrics.histograms, totals)}
        others = [variable for variable in metrics.variables if id(variable) not in values]
        values.update(zip(map(id, others), self._stacked(others)))
        if not self.group.is_chief:
            return []
        return [values[id(variable)] for variable in metrics.variables]

    def _stacked(self, variables: Sequence[Any]) -> list[np.ndarray]:
        """Gives the chief, for each variable, the values of all replicas. Others get no item."""
        if not variables:
            return []
        local = numbered("values", [self._local_rows(variable) for variable in variables])
        workers = [members("values", part) for part in self.group.exchange.arrays_to_chief(local)]
        return [np.concatenate(rows) for rows in zip(*workers)]

    def _totals(self, variables: Sequence[Any]) -> list[np.ndarray]:
        """Returns each variable's sum over all replicas, in float64."""
        return self._summed_over_workers([self._local_total(variable) for variable in variables])

    def _summed_over_workers(self, local: list[np.ndarray]) -> list[np.ndarray]:
        if self.group.workers == 1 or not local:
            return local
        total = self.group.exchange.total(np.concatenate([sums.ravel() for sums in local]))
        ends = np.cumsum([sums.size for sums in local])
        return [part.reshape(sums.shape) for part, sums in zip(np.split(total, ends), local)]

    def _local_total(self, variable: Any) -> np.ndarray:
        values = [np.asarray(_on_host(copy), np.float64) for copy in self.group.copies(variable)]
        return np.asarray(functools.reduce(np.add, values))

    def _local_rows(self, variable: Any) -> np.ndarray:
        return np.stack([_on_host(copy) for copy in self.group.copies(variable)])

    def restore(
        self,
        arrays: Mapping[str, np.ndarray],
        shared: Mapping[str, Sequence[Any]],
        counters: Sequence[Any],
    ) -> None:
        """The reverse of `capture`, also on another number of replicas."""
        alike = {"weights": self.model.weights, **shared}
        separate = {"layers": self.per_replica, "metrics": counters}
        for kind, variables in {**alike, **separate}.items():
            stored = [a.shape[kind in separate :] for a in members(kind, arrays)]
            require_shapes(kind, stored, variables)
        layer_state.restore(self.model, arrays)
        for kind, variables in alike.items():
            for variable, value in zip(variables, members(kind, arrays)):
                self._assign_each(variable, [value] * self.group.replicas)
        batches = arrays.get(_BATCHES)
        for kind, variables in separate.items():
            for variable, stacked in zip(variables, members(kind, arrays)):
                if len(stacked) != self.group.replicas:
                    stacked = self._regroup(variable, stacked, batches)
                self._assign_each(variable, stacked)
        self._batches = None
        if batches is not None and len(batches) == self.group.replicas:
            self._batches = batches[self._own_replicas].copy()
        layer_state.refresh(self.model)

    def _regroup(self, variable: Any, stacked: np.ndarray, batches: np.ndarray | None) -> Any:
        """Returns a value for each replica, from those of another number of replicas."""
        replicas = self.group.replicas
        if any(variable is seed for seed in self.seeds):
            return self._seeds_from(variable, stacked[0])
        if variable.aggregation == "sum":
            return [stacked.sum(0), *[np.zeros_like(stacked[0])] * (replicas - 1)]
        return [_mean(stacked, batches)] * replicas

    def _seeds_from(self, variable: Any, first: np.ndarray) -> list[np.ndarray]:
        stride = 0 if id(variable) in self._common_seeds else _SEED_STRIDE
        return [first + np.array([r * stride, 0]) for r in range(self.group.replicas)]

    def _assign_each(self, variable: Any, values: Any) -> None:
        for copy, value in zip(self.group.copies(variable), values[self.group.first_replica :]):
            copy.assign(np.asarray(value).astype(copy.dtype.as_numpy_dtype))


def require_in_scope(group: ReplicaGroup, variables: Sequence[keras.Variable], what: str) -> None:
    if any(len(group.copies(variable)) != group.local_replicas for variable in variables) or (
        group.replicas > 1
        and not all(group.strategy.extended.variable_created_in_scope(v.value) for v in variables)
    ):
        raise InputError(
            f"The {what} was not made under the Trainer's strategy. Make the model, the optimizer "
            "and the Trainer inside `with strategy.scope():`."
        )


def _on_host(variable: tf.Variable) -> np.ndarray:
    """Returns a variable's value, copied once from a GPU and not at all on a CPU.

    On a CPU the array shares the variable's buffer. TensorFlow sees that the buffer is in use, and
    writes the next value into a new one.
    """
    with tf.device(variable.device):
        return layer_state.storable(variable.read_value())


def _mean(stacked: np.ndarray, batches: np.ndarray | None) -> np.ndarray:
    """Returns the mean of the replicas' values, weighted by their batches if those were counted."""
    if stacked.dtype.kind != "f":
        return stacked[0 if batches is None else batches.argmax()]
    return np.average(stacked.astype(np.float64), axis=0, weights=batches).astype(stacked.dtype)
