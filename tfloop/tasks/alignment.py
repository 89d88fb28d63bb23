"""Labels in the shapes under which a user's loss does not broadcast them against the outputs."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def choose(loss: Callable[[Any, Any], Any], y: Any, outputs: Any) -> list[bool]:
    """For each leaf of the labels, whether its last axis of one is to be added or dropped.

    (N,) against (N, 1) gives (N, N) without an error. Shapes alone do not tell whether that
    happens, as the loss may reshape either side itself; its traced graph does.
    """
    leaves = tf.nest.flatten(y)
    plain = tf.is_tensor(y) and tf.is_tensor(outputs) and y.shape.rank == 1
    flips = [plain and outputs.shape[1:] == [1]] * len(leaves)
    specs = tf.nest.map_structure(tf.type_spec_from_value, (y, outputs))

    def faults(flips: list[bool]) -> float:
        try:
            dry_run = tf.function(
                lambda y, outputs: loss(flipped(y, flips), outputs), autograph=False
            )
            graph = dry_run.get_concrete_function(*specs).graph
        except Exception:  # If no shape serves, the real trace will say why.
            return math.inf
        return sum(map(_broadcasts, graph.get_operations()))

    fewest = faults(flips)
    for place, leaf in enumerate(leaves):
        if 0 < fewest < math.inf and isinstance(leaf, tf.Tensor):
            trial = [flip != (i == place) for i, flip in enumerate(flips)]
            if (found := faults(trial)) < fewest:
                fewest, flips = found, trial
    return flips


def flipped(y: Any, flips: list[bool]) -> Any:
    def flip(leaf: tf.Tensor) -> tf.Tensor:
        return leaf[..., 0] if leaf.shape.rank > 1 and leaf.shape[-1] == 1 else leaf[..., None]

    leaves = [flip(leaf) if do else leaf for leaf, do in zip(tf.nest.flatten(y), flips)]
    return tf.nest.pack_sequence_as(y, leaves) if any(flips) else y


def _broadcasts(op: tf.Operation) -> bool:
    """Whether an op makes a square of two tensors that differ only in a last axis of one."""
    shapes = sorted((t.shape for t in op.inputs if t.shape.rank), key=len)
    if len(shapes) < 2 or len(op.outputs) != 1:
        return False
    short, long, result = shapes[0], shapes[-1], op.outputs[0].shape
    return (
        len(long) == len(short) + 1 == result.rank
        and long[-1] == 1 != result[-1]
        and short.as_list() == long[:-1].as_list()
    )
