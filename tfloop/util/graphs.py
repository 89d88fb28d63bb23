"""Small helpers for making graphs and for looking into them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.ops.resource_variable_ops import ResourceVariable


def traced(function: Callable[..., Any], *arguments: Any, xla: bool = False) -> Any:
    """Returns `function` as a `tf.function`, with its first arguments bound.

    As a partial it has its own count of traces, so that TensorFlow does not take one trace for
    each of several replicas or trainers for retracing, and warn.
    """
    bound = functools.partial(function, *arguments)
    bound.__name__ = function.__name__  # type: ignore[attr-defined]
    return tf.function(bound, jit_compile=xla or None, autograph=False)


def plain_variable(value: np.ndarray, device: str) -> tf.Variable:
    """Makes a variable on one device. In a strategy's scope, `tf.Variable` would be mirrored."""
    with tf.init_scope(), tf.device(device):
        return ResourceVariable(value, trainable=False)


def can_read_clock() -> bool:
    """Tells whether a graph may hold `tf.timestamp`, which raises under op determinism."""
    return not is_op_determinism_enabled()


def ops_of(graph: tf.Graph) -> set[str]:
    """Returns the kinds of op in a graph and in the functions that it calls."""
    ops = {node.op for node in _nodes(graph.as_graph_def())}
    return ops - {"PartitionedCall", "StatefulPartitionedCall"}


def has_fixed_shapes(graph: tf.Graph) -> bool:
    """Tells whether the shape of every tensor in a graph and in its functions is fully known."""
    nodes = _nodes(graph.as_graph_def(add_shapes=True))
    shapes = [shape for node in nodes for shape in node.attr["_output_shapes"].list.shape]
    return all(tf.TensorShape(shape).is_fully_defined() for shape in shapes)


def _nodes(definition: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    nodes = list(definition.node)
    for function in definition.library.function:
        nodes += function.node_def
    return nodes
