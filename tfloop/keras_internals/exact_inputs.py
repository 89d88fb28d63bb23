"""Keeps mixed precision from rounding the samples on their way to an audio front end.

Under a mixed policy, every Keras layer casts its inputs to 16 bits, which spoils a waveform's quiet
bands. A front end can turn that off for itself, but two other kinds of layer get the samples first:

- The layers that *hold* it, such as a subclassed model. They must not cast their inputs.
  `keep_inputs_exact` sees to that for every model that tfloop is given, and
  `_keep_inputs_exact_in_owners` for a model that its author calls directly.
- The layers that *come before* it in a functional or sequential model, such as a `Flatten`. They
  must compute in float32, which `_compute_in_float32` sees to.

None of these changes anything unless half precision is in use.
"""

import inspect
from typing import Any

import keras

from tfloop.keras_internals.layers import layers_of

HALF_PRECISION = ("float16", "bfloat16")


class ExactInputLayer(keras.layers.Layer):
    """A layer whose inputs must not be rounded to half precision, by it or on their way to it."""

    def __init__(self, **keywords: Any) -> None:
        keywords["autocast"] = False
        super().__init__(**keywords)
        _keep_inputs_exact_in_owners()

    def symbolic_call(self, *arguments: Any, **keywords: Any) -> Any:
        """Adds the layer to a functional model, and makes the layers before it use float32."""
        inputs = keras.tree.flatten((arguments, keywords))[0]
        if isinstance(inputs, keras.KerasTensor) and inputs.dtype in HALF_PRECISION:
            _compute_in_float32(inputs, visited=set())
        return super().symbolic_call(*arguments, **keywords)


def keep_inputs_exact(model: keras.Layer) -> None:
    """Stops the model's layers that hold an `ExactInputLayer` from rounding their inputs."""
    layers = layers_of(model)
    if not _any_in_half_precision(layers):
        return
    for layer in layers:
        if any(isinstance(inner, ExactInputLayer) for inner in layers_of(layer)):
            layer.autocast = False


def _keep_inputs_exact_in_owners() -> None:
    """Stops the layers that are now being constructed from rounding their inputs.

    They are taken to be the owners of the `ExactInputLayer` that is being made. It is the only
    chance to reach them: Keras tells a layer nothing of its owners, and an owner casts its inputs
    before it runs any code of the layers in it.
    """
    owners = _layers_under_construction()
    is_mixed_globally = keras.config.dtype_policy().compute_dtype in HALF_PRECISION
    if is_mixed_globally or _any_in_half_precision(owners):
        for owner in owners:
            owner.autocast = False


def _layers_under_construction() -> list[keras.Layer]:
    """Returns the layers whose `__init__` is on the call stack and has called Keras's."""
    layers = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            instance = frame.f_locals.get("self")
            if isinstance(instance, keras.Layer) and hasattr(instance, "autocast"):
                layers.append(instance)
        frame = frame.f_back
    return layers


def _any_in_half_precision(layers: list[keras.Layer]) -> bool:
    """Returns whether the policy of any of the layers is to compute in 16 bits."""
    return any(layer.dtype_policy.compute_dtype in HALF_PRECISION for layer in layers)


def _compute_in_float32(tensor: keras.KerasTensor, visited: set[int]) -> None:
    """Gives a float32 policy to every mixed layer that a symbolic tensor has come through.

    `visited` holds the ids of the tensors that have been followed already.
    """
    history = getattr(tensor, "_keras_history", None)
    if history is None or id(tensor) in visited:
        return
    visited.add(id(tensor))
    operation = history.operation
    if isinstance(operation, keras.Layer):
        for layer in layers_of(operation):
            if layer.compute_dtype != layer.variable_dtype:
                layer.dtype_policy = "float32"
    elif type(operation).__name__ == "Cast" and operation.dtype in HALF_PRECISION:
        operation.dtype = "float32"  # Older Keras puts a layer's own cast into the graph.
    for earlier_tensor in operation._inbound_nodes[history.node_index].input_tensors:
        _compute_in_float32(earlier_tensor, visited)
