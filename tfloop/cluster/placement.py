"""Corrections to where TensorFlow would place a graph's ops, each of which saves a copy."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
_MOST_NUMBERS = 16


@contextlib.contextmanager
def shapes_on_host(host: str) -> Iterator[None]:
    """Moves the arithmetic on shapes that is traced in here to the host, where shapes live.

    Some of those ops have GPU kernels, whose results are read straight back. TensorFlow's gradient
    of every mean and sum over a batch of free size has one.
    """
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    yield
    # The ops that need nothing from a device, and whether each depends on a shape.
    known: dict[tf.Operation, bool] = {}
    moved = set()
    for op in graph.get_operations()[earlier:]:
        if op.type in _SHAPES or op.type == "Const":
            known[op] = op.type != "Const"
        elif op.inputs and all(t.op in known for t in op.inputs) and all(map(_small, op.outputs)):
            known[op] = any(known[t.op] for t in op.inputs)
            # Other constants are folded, and best stay where they are used.
            if known[op] or all(t.dtype in (tf.int32, tf.int64) for t in op.outputs):
                moved.add(f"loc:@{op.name}".encode())
                op._set_device(host)
        if "_class" in op.node_def.attr and moved & {
            f"loc:@{op.name}".encode(),
            *op.colocation_groups(),
        }:
            op._clear_attr("_class")


def keep_results_in_place() -> None:
    """Called last in a `tf.function`, which would otherwise pass all its results through GPU 0."""
    graph = tf.compat.v1.get_default_graph()
    graph._add_device_to_stack(lambda op: op.inputs[0].device if op.inputs else op.device)


def _small(tensor: tf.Tensor) -> bool:
    """Of a few numbers; or a list of int32 whose length is unknown, as a shape's may be."""
    if (size := tensor.shape.num_elements()) is None:
        return tensor.dtype == tf.int32 and tensor.shape.rank in (None, 1)
    return size <= _MOST_NUMBERS and tensor.dtype.is_numpy_compatible
