"""Small helpers for building and inspecting TensorFlow graphs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

_CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall"}


def traced(
    function: Callable[..., Any], *arguments: Any, xla: bool = False
) -> tf.types.experimental.PolymorphicFunction:
    """Returns `function` as a `tf.function` without AutoGraph, with its first arguments bound.

    TensorFlow warns when one function is traced often, as a method is for several replicas or
    trainers. A partial has its own count of traces, which avoids that false alarm. With `xla`, the
    function is compiled with XLA.
    """
    bound = functools.partial(function, *arguments)
    bound.__name__ = function.__name__  # type: ignore[attr-defined]
    return tf.function(bound, jit_compile=xla or None, autograph=False)


def plain_variable(value: np.ndarray, device: str) -> tf.Variable:
    """Makes a non-trainable variable on one device, unmirrored even in a strategy's scope."""
    with tf.init_scope(), tf.device(device):
        return ResourceVariable(value, trainable=False)


def can_read_clock() -> bool:
    """Tells whether a graph may hold `tf.timestamp`, which raises under op determinism."""
    return not is_op_determinism_enabled()


def ops_of(graph: tf.Graph) -> set[str]:
    """Returns the op types in a graph and its functions, except the function-call ops."""
    ops = {node.op for node in _all_nodes(graph.as_graph_def())}
    return ops - _CALL_OPS


def has_fixed_shapes(graph: tf.Graph) -> bool:
    """Tells whether the shape of every tensor in a graph and in its functions is fully known."""
    for node in _all_nodes(graph.as_graph_def(add_shapes=True)):
        for shape in node.attr["_output_shapes"].list.shape:
            if not tf.TensorShape(shape).is_fully_defined():
                return False
    return True


def _all_nodes(definition: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    """Returns the nodes of a graph and of all functions in its library."""
    nodes = list(definition.node)
    for function in definition.library.function:
        nodes += function.node_def
    return nodes
