"""A Keras optimizer as a pure function of one replica's values.

Keras's `apply` reduces the gradients itself, after clipping each replica's, and writes through
the strategy, which neither a condition nor XLA can hold. This is the one place that overrides
its private hooks, to leave just the optimizer's arithmetic.
"""

from collections.abc import Sequence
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

    def assign(self, variable: Any, value: Any) -> None:
        variable.assign(tf.cast(value, variable.dtype))

    def assign_add(self, variable: Any, value: Any) -> None:
        variable.assign_add(tf.cast(value, variable.dtype))

    def assign_sub(self, variable: Any, value: Any) -> None:
        variable.assign_sub(tf.cast(value, variable.dtype))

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
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """The `values` of `weights + optimizer.variables` after a step, and the learning rate used."""
    local: Any = object.__new__(type("Local", (type(optimizer), _Local), {}))
    local.__dict__.update(optimizer.__dict__, _keys={id(w): optimizer._var_key(w) for w in weights})
    variables = [*weights, *optimizer.variables]
    with keras.StatelessScope(list(zip(variables, values)), initialize_variables=False) as scope:
        rate = tf.cast(tf.convert_to_tensor(local.learning_rate), tf.float32)
        local.apply(gradients, weights)
    return [scope.get_current_value(variable) for variable in variables], rate
