"""Corrects where TensorFlow would place a graph's ops, to save copies between devices."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}
_MOST_ELEMENTS = 16  # In a tensor that is still small enough to be computed on the host.
_COLOCATION = "_class"  # The attribute that ties an op to the device of other ops.


@contextlib.contextmanager
def shapes_on_host(host: str) -> Iterator[None]:
    """Moves the arithmetic on shapes that is traced in the `with` block to the device `host`.

    Shapes live on the host. Yet some ops on shapes have GPU kernels, whose results must be copied
    straight back. The gradient of every mean or sum over a batch of unknown size has such an op.
    """
    graph = tf.compat.v1.get_default_graph()
    earlier_op_count = len(graph.get_operations())
    yield
    new_ops = graph.get_operations()[earlier_op_count:]
    shape_arithmetic = _find_shape_arithmetic(new_ops)
    moved_names = set()
    for op in new_ops:
        if op in shape_arithmetic:
            op._set_device(host)
            moved_names.add(_colocation_name(op))
        # Colocation constraints must neither pull a moved op back, nor pull other ops along.
        if _COLOCATION in op.node_def.attr:
            colocation_names = {_colocation_name(op), *op.colocation_groups()}
            if colocation_names & moved_names:
                op._clear_attr(_COLOCATION)


def _find_shape_arithmetic(ops: list[tf.Operation]) -> set[tf.Operation]:
    """Picks out the ops that compute a few numbers from nothing but shapes and constants.

    Of those that use constants alone, it picks only the ones with integer results. The others are
    constant-folded, and best stay where they are used.

    Args:
        ops: The ops of a graph, in the order in which they were made.
    """
    # It has an entry for each op that needs no data from a device.
    depends_on_shape: dict[tf.Operation, bool] = {}
    arithmetic = set()
    for op in ops:
        if op.type in _SHAPE_OPS or op.type == "Const":
            depends_on_shape[op] = op.type in _SHAPE_OPS
            continue
        sources = [tensor.op for tensor in op.inputs]
        if not sources or any(source not in depends_on_shape for source in sources):
            continue
        if not all(_is_small(output) for output in op.outputs):
            continue
        depends_on_shape[op] = any(depends_on_shape[source] for source in sources)
        gives_integers = all(output.dtype in (tf.int32, tf.int64) for output in op.outputs)
        if depends_on_shape[op] or gives_integers:
            arithmetic.add(op)
    return arithmetic


def _is_small(tensor: tf.Tensor) -> bool:
    """Tells whether a tensor has few elements, or is an int32 vector of unknown length.

    A shape may be such a vector.
    """
    size = tensor.shape.num_elements()
    if size is None:
        return tensor.dtype == tf.int32 and tensor.shape.rank in (None, 1)
    return size <= _MOST_ELEMENTS and tensor.dtype.is_numpy_compatible


def _colocation_name(op: tf.Operation) -> bytes:
    """Returns the name of an op in other ops' colocation constraints, such as b"loc:@add"."""
    return f"loc:@{op.name}".encode()


def keep_results_in_place() -> None:
    """Leaves each result of the `tf.function` being traced on the device that computed it.

    Call it last in the function. TensorFlow would otherwise pass all results through GPU 0.
    """

    def device_of_first_input(op: tf.Operation) -> str:
        return op.inputs[0].device if op.inputs else op.device

    tf.compat.v1.get_default_graph()._add_device_to_stack(device_of_first_input)
