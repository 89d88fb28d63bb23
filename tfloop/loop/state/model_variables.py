"""A model's variables: which of them differ between replicas, and what they hold for inference."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of, own_non_trainable_variables
from tfloop.loop.state.replica_values import ReplicaValues, Variable
from tfloop.loop.steps.replica_layers import draws_by_example, is_synchronized
from tfloop.run_dir.folder import members, numbered

# Replicas' seeds lie this far apart.
_SEED_STRIDE = 1_000_003
# The layers' seeds lie below this.
_SEED_LIMIT = 1 << 30
# With the run's seed and a layer's number, this names the stream that gives the layer's seed.
_LAYER_STREAM = 2


class MovingAverage(NamedTuple):
    """A trainable weight, and the variable that holds its moving average."""

    weight: keras.Variable
    average: tf.Variable


class _Substitute(NamedTuple):
    """A variable, and the value that each of its local copies is to hold temporarily."""

    variable: keras.Variable
    values: Sequence[np.ndarray | tf.Variable]


class ModelVariables:
    """A built model's variables under a strategy, sorted by how they behave across replicas.

    The trainable weights are the same on all replicas. What a layer changes by itself in the
    forward pass, such as a moving mean or a seed, is each replica's own.

    Args:
        group: The replicas.
        model: A built model, made under their strategy.
        invariant: The option `replica_invariant`.

    Attributes:
        values: Reads and writes the replicas' copies.
        per_replica: The variables that may differ between replicas: the non-trainable weights of
            the layers that are not frozen, and then the seeds.
        seeds: The states of the layers' random generators, each a seed and a counter.
        statistics: Those of the non-trainable weights in `per_replica` that hold floats.
        unsynchronized: The non-trainable weights in `per_replica` whose layers do not take their
            statistics over all replicas.
        synchronized: Whether some layer takes its statistics over all replicas.
        averages: The weights' moving averages, if training keeps any.
    """

    def __init__(self, group: ReplicaGroup, model: keras.Model, invariant: bool) -> None:
        require_in_scope(group, model.weights, "model")
        self.group = group
        self.model = model
        self.invariant = invariant
        self.values = ReplicaValues(group)

        # Frozen layers change nothing, and may be large.
        layers = [layer for layer in layers_of(model) if layer.trainable]
        owners = {
            id(variable): layer
            for layer in layers
            for variable in own_non_trainable_variables(layer)
        }
        changing = [weight for weight in model.non_trainable_weights if id(weight) in owners]
        self.seeds = [
            variable for variable in model.variables if variable.name == "seed_generator_state"
        ]
        self.per_replica = [*changing, *self.seeds]
        self.statistics = [weight for weight in changing if "float" in weight.dtype]
        self.unsynchronized = [
            weight for weight in changing if not is_synchronized(owners[id(weight)], invariant)
        ]
        self.synchronized = any(is_synchronized(layer, invariant) for layer in layers)
        self.averages: list[MovingAverage] = []

        # Layers that draw by example need the same seed on all replicas.
        self._common_seed_ids: set[int] = set()
        if invariant:
            for layer in filter(draws_by_example, layers_of(model)):
                self._common_seed_ids.update(map(id, layer.variables))
        self._substituted = False

    def first_replica_values(self, variables: Sequence[Variable]) -> list[np.ndarray]:
        """Returns the first local replica's values, as arrays that later steps do not change."""
        return [self.values.first(variable) for variable in variables]

    def spread_seeds(self, seed: int | None) -> None:
        """Seeds the layers' random generators on each replica. Every worker must call it.

        The seeds follow from `seed`. With None, the first replica keeps the model's own. Replicas
        get different seeds, except in layers that draw by example under `replica_invariant`.
        """
        local_states = numbered("seeds", self.first_replica_values(self.seeds))
        chiefs_states = members("seeds", self.group.exchange.arrays_from_chief(local_states))
        for number, (variable, state) in enumerate(zip(self.seeds, chiefs_states)):
            if seed is not None:
                random = np.random.default_rng([seed, _LAYER_STREAM, number])
                state = np.array([random.integers(_SEED_LIMIT), 0])
            self.values.assign(variable, self.seeds_for_replicas(variable, state))

    def seeds_for_replicas(self, variable: keras.Variable, first: np.ndarray) -> list[np.ndarray]:
        """Returns a state of a random generator for every replica, given that of the first."""
        stride = 0 if id(variable) in self._common_seed_ids else _SEED_STRIDE
        return [first + np.array([replica * stride, 0]) for replica in range(self.group.replicas)]

    @contextlib.contextmanager
    def for_inference(self) -> Iterator[None]:
        """Inside the `with` block, makes the model hold the values that inference uses.

        These are the weights' moving averages, if there are any, and the replicas' mean of
        statistics such as BatchNormalization's. Every worker must call it. Nested in itself or in
        `with_weights`, it changes nothing.
        """
        if self._substituted:
            yield
            return
        substitutes = [
            _Substitute(weight, self.group.copies(average)) for weight, average in self.averages
        ]
        if self.group.replicas > 1:
            for variable, mean in zip(self.statistics, self.values.means(self.statistics)):
                value = mean.astype(variable.value.dtype.as_numpy_dtype)
                substitutes.append(self._on_all_replicas(variable, value))
        with self._temporarily_assigned(substitutes):
            yield

    @contextlib.contextmanager
    def with_weights(self, weights: Sequence[np.ndarray]) -> Iterator[None]:
        """Inside the `with` block, makes the model hold `weights`, ordered as `model.weights`."""
        substitutes = [
            self._on_all_replicas(variable, value)
            for variable, value in zip(self.model.weights, weights)
        ]
        with self._temporarily_assigned(substitutes):
            yield

    def _on_all_replicas(self, variable: keras.Variable, value: np.ndarray) -> _Substitute:
        return _Substitute(variable, [value] * self.group.local_replicas)

    @contextlib.contextmanager
    def _temporarily_assigned(self, substitutes: Sequence[_Substitute]) -> Iterator[None]:
        """Gives variables other values inside the `with` block, and then restores their own."""
        # Seeds too: a layer may draw random numbers in inference, and training must not notice.
        variables = [substitute.variable for substitute in substitutes] + self.seeds
        copies = [copy for variable in variables for copy in self.group.copies(variable)]
        old_values = [copy.read_value() for copy in copies]
        self._substituted = True
        try:
            for variable, values in substitutes:
                for copy, value in zip(self.group.copies(variable), values):
                    copy.assign(value)
            yield
        finally:
            self._substituted = False
            for copy, old_value in zip(copies, old_values):
                copy.assign(old_value)


def require_in_scope(group: ReplicaGroup, variables: Sequence[keras.Variable], owner: str) -> None:
    """Raises InputError if any of `variables` was not made under the group's strategy.

    `owner` names what they belong to, for the message: "model" or "optimizer".
    """
    for variable in variables:
        in_scope = len(group.copies(variable)) == group.local_replicas
        if in_scope and group.replicas > 1:
            in_scope = group.strategy.extended.variable_created_in_scope(variable.value)
        if not in_scope:
            raise InputError(
                f"The {owner} was not made under the Trainer's strategy. Make the model, the "
                "optimizer and the Trainer inside `with strategy.scope():`."
            )
