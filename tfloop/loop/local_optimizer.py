"""A Keras optimizer as a pure function of one replica's values.

Keras's `apply` reduces the gradients itself, after clipping each replica's, and writes through
the strategy, which neither a condition nor XLA can hold. This is the one place that overrides
its private hooks, to leave just the optimizer's arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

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
        raise InputError("tfloop takes one plain optimizer, not a MultiOptimizer.")
    for feature, replacement in _OWN_FEATURES.items():
        if getattr(optimizer, feature, None):
            raise InputError(f"Use {replacement} instead of the optimizer's {feature}.")


def next_values(
    optimizer: keras.optimizers.Optimizer,
    weights: Sequence[keras.Variable],
    gradients: Sequence[tf.Tensor],
    values: Sequence[tf.Tensor],
    step_ok: tf.Tensor,
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """The `values` of `weights + optimizer.variables` after a step, and the learning rate used.

    Unless `step_ok`, the values are the old ones.
    """
    variables = [*weights, *optimizer.variables]
    before = {id(variable): value for variable, value in zip(variables, values)}
    guarded = dict(before)

    def guard(variable: Any, value: tf.Tensor) -> tf.Tensor:
        if value is not guarded[id(variable)]:
            guarded[id(variable)] = tf.where(step_ok, value, before[id(variable)])
        return guarded[id(variable)]

    local: Any = object.__new__(type("Local", (type(optimizer), _Local), {}))
    keys = {id(weight): optimizer._var_key(weight) for weight in weights}
    local.__dict__.update(optimizer.__dict__, _keys=keys, _guard=guard)
    with keras.StatelessScope(list(zip(variables, values)), initialize_variables=False) as scope:
        rate = tf.cast(tf.convert_to_tensor(local.learning_rate), tf.float32)
        local.apply(gradients, weights)
    return [guard(v, scope.get_current_value(v)) for v in variables], rate
