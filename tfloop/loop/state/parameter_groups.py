"""Staged training: layers with a learning rate and a first step of their own."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError
from tfloop.keras_internals import local_optimizer
from tfloop.keras_internals.layers import layers_of
from tfloop.loop.config import require_count

NO_GROUPS = "none"


class ParameterGroup:
    """Some layers of a model, for `Trainer(parameter_groups=[...])`. The rest train as usual.

    Args:
        layers: A layer or several, each with all that it holds. Leave them trainable.
        learning_rate_scale: Their multiple of the optimizer's rate, in weight decay too.
        start_step: For this many steps they act as if they were not trainable, and get no
            gradient. Corrections for the optimizer's first steps then count from there.
    """

    layers: tuple[keras.Layer, ...]
    learning_rate_scale: float
    start_step: int

    def __init__(
        self,
        layers: keras.Layer | Iterable[keras.Layer],
        *,
        learning_rate_scale: float = 1.0,
        start_step: int = 0,
    ) -> None:
        several = isinstance(layers, Iterable) and not isinstance(layers, keras.Layer | str)
        self.layers = tuple(layers) if several else (layers,)
        if not self.layers or not all(isinstance(layer, keras.Layer) for layer in self.layers):
            raise InputError(f"A ParameterGroup takes Keras layers, not {layers!r}.")
        require_count("start_step", start_step, least=0)
        if isinstance(learning_rate_scale, str) or not 0 <= learning_rate_scale < math.inf:
            raise InputError(
                f"learning_rate_scale must be at least 0, not {learning_rate_scale!r}."
            )
        self.learning_rate_scale, self.start_step = float(learning_rate_scale), int(start_step)


class Stages:
    """The groups of a built model, and what follows from them at each step.

    Attributes:
        counters: For each step at which groups start late, their own copies of the optimizer's
            counters, which go into checkpoints.
    """

    def __init__(
        self, groups: Sequence[ParameterGroup], model: keras.Model, optimizer: Any, on: ReplicaGroup
    ) -> None:
        self._groups, self._model = groups, model
        self._owners: dict[int, ParameterGroup] = {}
        inside = {id(layer) for layer in layers_of(model)}
        for group in groups:
            if strays := [layer.name for layer in group.layers if id(layer) not in inside]:
                raise InputError(f"The layer {strays[0]} of a ParameterGroup is not in the model.")
            weights = [weight for layer in group.layers for weight in layer.trainable_weights]
            if not weights and not all(layer.trainable for layer in group.layers):
                raise InputError(
                    f"The ParameterGroup of {group.layers[0].name} has no trainable weights. Leave "
                    "its layers trainable: start_step holds them still."
                )
            for weight in weights:
                if self._owners.setdefault(id(weight), group) is not group:
                    raise InputError(f"{weight.path} is in two parameter groups.")
        if not self.trained(0):
            raise InputError("No weight would train at first: every one has a later start_step.")
        counters = local_optimizer.counters(optimizer)
        first = [v.numpy() * (v is not optimizer.iterations) for v in counters]
        self.counters = {
            start: [on.local_variable(value) for value in first]
            for start in sorted({group.start_step for group in groups} - {0})
        }

    def start(self, step: int) -> int:
        """The first step of the stage that holds `step`."""
        return max((start for start in self.counters if start <= step), default=0)

    def steps_left(self, step: int) -> int | None:
        """In that stage; None in the last."""
        return min((start - step for start in self.counters if start > step), default=None)

    def waiting(self, step: int) -> list[keras.Layer]:
        """The layers that have not started, with all those in them."""
        late = (
            layer for group in self._groups if group.start_step > step for layer in group.layers
        )
        return list({id(part): part for layer in late for part in layers_of(layer)}.values())

    def trained(self, step: int) -> list[keras.Variable]:
        return [w for w in self._model.trainable_weights if self._rule(w)[1] <= step]

    def parts(self, weights: Sequence[keras.Variable]) -> list[local_optimizer.Part]:
        """Those weights, as the optimizer is to take them."""
        return [
            local_optimizer.Part(places, scale, self.counters.get(start, ()))
            for (scale, start), places in self._by_rule(weights).items()
        ]

    def _by_rule(self, weights: Sequence[keras.Variable]) -> dict[tuple[float, int], list[int]]:
        places: dict[tuple[float, int], list[int]] = {}
        for place, weight in enumerate(weights):
            places.setdefault(self._rule(weight), []).append(place)
        return places

    def _rule(self, weight: keras.Variable) -> tuple[float, int]:
        """A weight's multiple of the rate, and its first step."""
        group = self._owners.get(id(weight))
        return (group.learning_rate_scale, group.start_step) if group else (1.0, 0)

    def described(self) -> str:
        """In words that change when the groups do."""
        by_rule = self._by_rule(self._model.weights)
        by_rule.pop((1.0, 0), None)
        parts = [
            f"weights {_spans(places)} at {scale!r} times the rate from step {start}"
            for (scale, start), places in by_rule.items()
        ]
        return "; ".join(parts) or NO_GROUPS


def _spans(numbers: list[int]) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
