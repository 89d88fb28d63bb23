"""What the loop does with one Keras metric: update it, compile that update, and name its result."""

import math
from collections.abc import Mapping

import keras
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import map_present
from tfloop.errors import InputError
from tfloop.loop.steps import xla_ops
from tfloop.tasks import Task
from tfloop.util.graphs import has_fixed_shapes, ops_of, traced
from tfloop.util.nested import Nested


def update(
    metric: keras.metrics.Metric, y: Nested, outputs: Nested, mask: tf.Tensor | None
) -> None:
    """In a graph: updates a metric with a batch, leaving out all for which `mask` is false.

    The mask is a scalar for the whole batch, or has a value for each example or for each label.
    None leaves out nothing.
    """
    if mask is None:
        metric.update_state(y, outputs)
        return
    masks_labels = mask.shape.rank >= 2
    if mask.shape.rank == 2 and isinstance(metric, keras.metrics.MeanMetricWrapper):
        # It averages a last axis before it weighs, so it gets one of size 1.
        y = y[..., None]
        outputs = outputs[..., None]
    try:
        metric.update_state(y, outputs, sample_weight=tf.cast(mask, tf.float32))
    except ValueError as error:
        if not masks_labels:
            raise
        raise InputError(f"The metric {metric.name} cannot leave out single labels.") from error


def rehearse(metric: keras.metrics.Metric, task: Task, y: Nested, outputs: Nested) -> None:
    """Runs a metric's update and discards it, so that a lazily built metric makes its variables."""
    with keras.StatelessScope():
        metric.update_state(*task.metric_inputs(y, outputs))


def xla_compiles(
    metric: keras.metrics.Metric, group: ReplicaGroup, task: Task, y: Nested, outputs: Nested
) -> bool:
    """Traces a metric's update on a sample batch, and tells whether XLA can compile it."""
    if not xla_ops.can_reach(group, metric.variables) or not xla_ops.may_scatter(group):
        return False

    def on_replicas(y: Nested, outputs: Nested) -> None:
        group.run(lambda replica: rehearse(metric, task, y, outputs))

    def graph_for(batch: tuple[Nested, Nested]) -> tf.Graph:
        return traced(on_replicas).get_concrete_function(*batch).graph

    any_batch = map_present(_spec_with_any_batch_size, (y, outputs))
    if not ops_of(graph_for(any_batch)) <= xla_ops.FOR_METRICS:
        return False
    # XLA refuses a shape that depends on values, or compiles again for each new one.
    return has_fixed_shapes(graph_for((y, outputs)))


def named_scalars(metric: keras.metrics.Metric) -> dict[str, tf.Tensor]:
    """Returns a metric's result as scalars by name. Several values become NAME_0, NAME_1 ..."""
    result = metric.result()
    if not isinstance(result, Mapping):
        result = {metric.name: result}
    scalars = {}
    for name, value in result.items():
        tensor = tf.convert_to_tensor(value)
        size = math.prod(tensor.shape) if tensor.shape.is_fully_defined() else 1
        elements = tf.unstack(tf.reshape(tensor, [size]))
        if size == 1:
            scalars[name] = elements[0]
        else:
            scalars.update({f"{name}_{index}": value for index, value in enumerate(elements)})
    return scalars


def _spec_with_any_batch_size(sample: tf.Tensor) -> tf.TensorSpec:
    if not sample.shape.rank:
        return tf.TensorSpec([], sample.dtype)
    return tf.TensorSpec([None, *sample.shape[1:]], sample.dtype)
