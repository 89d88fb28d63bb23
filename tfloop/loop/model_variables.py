"""A model's variables: which differ between replicas, and their way to and from arrays."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError
from tfloop.loop import layer_state
from tfloop.loop.replica_layers import draws_by_example, is_synchronized, layers_of
from tfloop.run.folder import members, numbered
from tfloop.run.resuming import require_shapes

# Replicas' seeds lie this far apart.
_SEED_STRIDE = 1_000_003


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

    def spread_seeds(self, seed: int | None) -> None:
        """Gives each replica its own random numbers; without `seed` the first keeps the model's."""
        for number, (variable, stacked) in enumerate(zip(self.seeds, self.stacked(self.seeds))):
            first = stacked[0]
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
            means = [_mean(stacked) for stacked in self.stacked(self.statistics)]
            new += [(v, [m] * self.group.local_replicas) for v, m in zip(self.statistics, means)]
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
        """The first local replica's values."""
        return [layer_state.storable(copy.numpy()) for copy in self.group.own(variables, 0)]

    def stacked(self, variables: Sequence[Any]) -> list[np.ndarray]:
        """For each variable, the values of all replicas of all workers, unreduced."""
        if not variables:
            return []
        local = [
            np.stack([layer_state.storable(c.numpy()) for c in self.group.copies(v)])
            for v in variables
        ]
        parts = [members("v", part) for part in self.group.gather(numbered("v", local))]
        return [np.concatenate(values) for values in zip(*parts)]

    def capture(
        self, shared: Mapping[str, Sequence[Any]], counters: Sequence[Any]
    ) -> dict[str, np.ndarray]:
        """All that a checkpoint holds of the devices. Changes nothing; every worker calls it."""
        layers, counts = self.stacked(self.per_replica), self.stacked(counters)
        own = layer_state.capture(self.model)
        if not self.group.is_chief:
            return {}
        means = {id(v): _mean(stacked) for v, stacked in zip(self.per_replica, layers)}
        weights = self.model.weights
        arrays = numbered(
            "weights", [means.get(id(v), w) for v, w in zip(weights, self.first(weights))]
        )
        for kind, variables in shared.items():
            arrays.update(numbered(kind, self.first(variables)))
        return {**arrays, **own, **numbered("layers", layers), **numbered("metrics", counts)}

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
        for kind, variables in separate.items():
            for variable, stacked in zip(variables, members(kind, arrays)):
                same = len(stacked) == self.group.replicas
                self._assign_each(variable, stacked if same else self._regroup(variable, stacked))
        layer_state.refresh(self.model)

    def _regroup(self, variable: Any, stacked: np.ndarray) -> Sequence[np.ndarray]:
        replicas = self.group.replicas
        if any(variable is seed for seed in self.seeds):
            return self._seeds_from(variable, stacked[0])
        if variable.aggregation == "sum":
            return [stacked.sum(0), *[np.zeros_like(stacked[0])] * (replicas - 1)]
        return [_mean(stacked)] * replicas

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


def _mean(stacked: np.ndarray) -> np.ndarray:
    if stacked.dtype.kind != "f":
        return stacked[0]
    return stacked.mean(0, dtype=np.float64).astype(stacked.dtype)
