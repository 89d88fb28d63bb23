"""A Keras optimizer as a pure function of one replica's values.

Keras's `apply` reduces the gradients itself, after clipping each replica's, and writes through
the strategy, which neither a condition nor XLA can hold. This is the one place that overrides
its private hooks, to leave just the optimizer's arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfloop.errors import InputError

_OWN_FEATURES = {
    "gradient_accumulation_steps": "Trainer(accum_steps=...)",
    "use_ema": "Trainer(ema_decay=...)",
    "loss_scale_factor": "the mixed_float16 policy, under which tfloop scales the loss itself,",
}


class _Local(keras.optimizers.Optimizer):
    """Comes between a concrete optimizer and Keras's TensorFlow base class."""

    _keys: dict[int, Any]
    _guard: Callable[[Any, tf.Tensor], tf.Tensor]
    _group_rate: tf.Tensor

    def _get_current_learning_rate(self) -> tf.Tensor:
        return self._group_rate

    def assign(self, variable: Any, value: Any) -> None:
        # Guarded at once: were the weights to need the unguarded slots, XLA would copy each slot.
        variable.assign(self._guard(variable, tf.cast(value, variable.dtype)))

    def assign_add(self, variable: Any, value: Any) -> None:
        self.assign(variable, variable + tf.cast(value, variable.dtype))

    def assign_sub(self, variable: Any, value: Any) -> None:
        self.assign(variable, variable - tf.cast(value, variable.dtype))

    def _var_key(self, variable: Any) -> Any:
        return self._keys[id(variable)]

    def _apply_weight_decay(self, variables: Any) -> None:
        for variable in variables if self.weight_decay is not None else ():
            if self._use_weight_decay(variable):
                rate = tf.cast(self.learning_rate, variable.dtype)
                variable.assign_sub(variable * self.weight_decay * rate)

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        for gradient, variable in zip(grads, variables):
            self.update_step(gradient, variable, learning_rate)


def check(optimizer: Any) -> None:
    """Refuses what an optimizer cannot do rightly on several replicas."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise InputError(f"The optimizer must be a Keras 3 optimizer object, not {optimizer!r}.")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise InputError(
            "LossScaleOptimizer looks at one replica's gradients alone. Pass its inner_optimizer: "
            "tfloop does dynamic loss scaling itself under the mixed_float16 precision policy."
        )
    if type(optimizer).__name__ == "MultiOptimizer":
        raise InputError(
            "tfloop takes one plain optimizer, not a MultiOptimizer. To give some layers another "
            "rate or a later start, pass Trainer(parameter_groups=[tfloop.ParameterGroup(...)])."
        )
    for feature, replacement in _OWN_FEATURES.items():
        if getattr(optimizer, feature, None):
            raise InputError(f"Use {replacement} instead of the optimizer's {feature}.")


def counters(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """Its variables that may serve all weights at once, such as the number of steps."""
    return [v for v in optimizer.variables if v.ndim == 0 and v is not optimizer._learning_rate]


class Part(NamedTuple):
    """Some weights, by their places, that share a multiple of the rate and a first step."""

    places: list[int]
    scale: float
    counters: Sequence[tf.Variable]  # In place of the optimizer's own, if they began later.


def step(
    optimizer: keras.optimizers.Optimizer,
    weights: Sequence[keras.Variable],
    gradients: Sequence[tf.Tensor],
    parts: Sequence[Part],
    own: Callable[[Sequence[Any]], list[tf.Variable]],
    step_ok: tf.Tensor,
) -> tf.Tensor:
    """Changes one replica's copies, which `own` gives, if `step_ok`. Returns the learning rate."""
    variables, shared = [*weights, *optimizer.variables], counters(optimizer)
    usual = dict(zip(map(id, variables), own(variables)))
    every = [*usual.values(), *(copy for part in parts for copy in own(part.counters))]
    old = {id(copy): copy.read_value() for copy in every}
    with _holding(variables, [old[id(copy)] for copy in usual.values()]):
        rate = tf.convert_to_tensor(optimizer.learning_rate)
    changes: dict[str, Any] = {}
    if optimizer.global_clipnorm and len(parts) > 1:  # That norm is over all parts.
        gradients, changes = optimizer._clip_gradients(gradients), {"global_clipnorm": None}
    new = {}
    for part in parts:
        copies = {**usual, **dict(zip(map(id, shared), own(part.counters)))}.values()
        before = [old[id(copy)] for copy in copies]
        changes["_group_rate"] = rate if part.scale == 1 else rate * part.scale
        pairs = [(gradients[place], weights[place]) for place in part.places]
        after = _next_values(optimizer, changes, pairs, variables, before, step_ok)
        new.update({id(c): (c, a) for c, b, a in zip(copies, before, after) if a is not b})
    for copy, value in new.values():
        copy.assign(value)
    return tf.cast(rate, tf.float32)


def _next_values(
    optimizer: keras.optimizers.Optimizer,
    changes: dict[str, Any],
    pairs: Sequence[tuple[tf.Tensor, keras.Variable]],
    variables: Sequence[keras.Variable],
    values: Sequence[tf.Tensor],
    step_ok: tf.Tensor,
) -> list[tf.Tensor]:
    """The `values` of `variables` after a step; or, unless `step_ok`, the old ones."""
    before = {id(variable): value for variable, value in zip(variables, values)}
    guarded = dict(before)

    def guard(variable: Any, value: tf.Tensor) -> tf.Tensor:
        if value is not guarded[id(variable)]:
            guarded[id(variable)] = tf.where(step_ok, value, before[id(variable)])
        return guarded[id(variable)]

    local: Any = object.__new__(type("Local", (type(optimizer), _Local), {}))
    keys = {id(weight): optimizer._var_key(weight) for _, weight in pairs}
    local.__dict__.update(optimizer.__dict__, _keys=keys, _guard=guard, **changes)
    with _holding(variables, values) as scope:
        local.apply(*map(list, zip(*pairs)))
    return [guard(v, scope.get_current_value(v)) for v in variables]


def _holding(variables: Sequence[keras.Variable], values: Sequence[tf.Tensor]) -> Any:
    return keras.StatelessScope(list(zip(variables, values)), initialize_variables=False)
