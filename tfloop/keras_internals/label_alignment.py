"""Keeps a user's loss from broadcasting its labels against the outputs by mistake.

Labels of shape (N,) minus outputs of shape (N, 1) give an (N, N) matrix. That raises no error, and
the model trains on nonsense. The cure is to *toggle* the labels' last axis of length one: to drop
it if they have it, and to add it if they do not.

The shapes of the labels and outputs do not tell whether that is needed, because the loss may
reshape either side. One that splits outputs of (N, 2) into a mean and a spread, each of (N, 1),
makes the mistake with labels of (N,). One that takes `outputs[:, 0]` does not make it, although it
gets (N,) and (N, 1). So the loss is traced into a graph that never runs, and the graph's ops are
searched for the mistake. That rests on how TensorFlow records ops and their shapes.

The built-in tasks know the shapes that they need, and do not come here.
"""

import math
import weakref
from typing import Protocol

import tensorflow as tf

from tfloop.util.nested import Nested


class HasLoss(Protocol):
    """The part of a task that is needed here."""

    def loss(self, y: Nested, outputs: Nested) -> tf.Tensor: ...


# For each living task, by its id: the leaves to toggle, by the ranks of its labels and outputs.
# The id is the key because a user's task need not be hashable.
_choices: dict[int, dict[tuple[int | None, ...], list[bool]]] = {}


def aligned_labels(task: HasLoss, y: Nested, outputs: Nested) -> Nested:
    """Returns the labels `y` in shapes that the task's loss does not broadcast by mistake.

    The shapes are chosen at the first call and then kept. So the loss is not traced again for each
    replica, and training and validation agree.
    """
    if id(task) not in _choices:
        _choices[id(task)] = {}
        weakref.finalize(task, _choices.pop, id(task), None)
    choices = _choices[id(task)]
    leaves = tf.nest.flatten((y, outputs))
    ranks = tuple(leaf.shape.rank for leaf in leaves if tf.is_tensor(leaf))
    if ranks not in choices:
        choices[ranks] = _choose_toggles(task, y, outputs)
    return _toggled(y, choices[ranks])


def _choose_toggles(task: HasLoss, y: Nested, outputs: Nested) -> list[bool]:
    """Returns, for each tensor of the labels, whether to add or drop a last axis of length one.

    The loss is traced with a first guess. Only if it then broadcasts (N,) against (N, 1) is each
    tensor's choice reversed in turn, and the change is kept if fewer ops make that mistake.
    """
    leaves = tf.nest.flatten(y)
    toggles = [_is_vector_against_column(y, outputs)] * len(leaves)
    dense_leaves = [index for index, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)]
    if not dense_leaves:  # There is nothing to choose, as when predicting without labels.
        return toggles
    fewest_mistakes = _count_mistakes(task, y, outputs, toggles)
    if math.isinf(fewest_mistakes):  # The trace of the real step will report the loss's error.
        return toggles
    for index in dense_leaves:
        if fewest_mistakes == 0:
            break
        trial = list(toggles)
        trial[index] = not trial[index]
        mistakes = _count_mistakes(task, y, outputs, trial)
        if mistakes < fewest_mistakes:
            fewest_mistakes = mistakes
            toggles = trial
    return toggles


def _is_vector_against_column(y: Nested, outputs: Nested) -> bool:
    """Tells whether the labels are one tensor of shape (N,), and the outputs one of (N, 1)."""
    if not (tf.is_tensor(y) and tf.is_tensor(outputs)):
        return False
    return y.shape.rank == 1 and outputs.shape[1:] == [1]


def _count_mistakes(task: HasLoss, y: Nested, outputs: Nested, toggles: list[bool]) -> float:
    """Traces the loss, and counts its ops that broadcast (..., N) against (..., N, 1).

    First, each tensor of `y` whose item in `toggles` is true gains or loses a last axis of length
    one. The count is infinite if the loss raises an error for those shapes.
    """

    def toggled_loss(y: Nested, outputs: Nested) -> tf.Tensor:
        return task.loss(_toggled(y, toggles), outputs)

    specs = tf.nest.map_structure(tf.type_spec_from_value, (y, outputs))
    try:
        graph = tf.function(toggled_loss, autograph=False).get_concrete_function(*specs).graph
    except Exception:
        return math.inf
    return sum(_broadcasts_by_mistake(op) for op in graph.get_operations())


def _broadcasts_by_mistake(op: tf.Operation) -> bool:
    """Tells whether an op takes the shapes (..., N) and (..., N, 1), and widens that last axis."""
    input_shapes = sorted((tensor.shape for tensor in op.inputs if tensor.shape.rank), key=len)
    if len(input_shapes) < 2 or len(op.outputs) != 1:
        return False
    shorter = input_shapes[0]
    longer = input_shapes[-1]
    if longer.as_list() != [*shorter.as_list(), 1]:
        return False
    result = op.outputs[0].shape
    return result.rank == longer.rank and result[-1] != 1


def _toggled(y: Nested, toggles: list[bool]) -> Nested:
    """Adds or drops a last axis of length one in each tensor of `y` whose toggle is true."""
    if not any(toggles):
        return y
    leaves = tf.nest.flatten(y)
    for index, toggle in enumerate(toggles):
        if toggle:
            leaves[index] = _toggle_last_axis(leaves[index])
    return tf.nest.pack_sequence_as(y, leaves)


def _toggle_last_axis(labels: tf.Tensor) -> tf.Tensor:
    """Drops a last axis of length one, or adds one if there is none. The batch axis stays."""
    if labels.shape.rank > 1 and labels.shape[-1] == 1:
        return labels[..., 0]
    return labels[..., None]
