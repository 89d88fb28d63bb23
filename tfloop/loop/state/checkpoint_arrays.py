"""The way from the variables on the devices to the arrays of a checkpoint, and back.

A checkpoint names its arrays by kind and number, as in "optimizer/00003". The variables of a
*shared* kind are the same on all replicas, and are stored once. Those of the kinds "layers" and
"metrics" differ, and are stored as stacks, with a row for each replica.
"""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from tfloop.loop.state import layer_state, replica_values
from tfloop.loop.state.metric_set import MetricSet
from tfloop.loop.state.model_variables import ModelVariables
from tfloop.loop.state.replica_values import ReplicaValues, Variable
from tfloop.run_dir.folder import members, numbered
from tfloop.run_dir.resuming import require_shapes

# The array with the number of batches that each replica has had of `PerWorker` data.
_BATCH_COUNTS = "replica_batches"


def capture(
    variables: ModelVariables,
    shared: Mapping[str, Sequence[Variable]],
    metrics: MetricSet,
    copied: Mapping[int, np.ndarray],
) -> dict[str, np.ndarray]:
    """Returns a checkpoint's arrays on the chief, and {} elsewhere. Every worker must call it.

    Args:
        variables: The model's variables.
        shared: The variables that are stored once, by kind. The model's weights are among them;
            those that differ between replicas are stored there as the replicas' mean.
        metrics: The running metrics.
        copied: The values that are on the host already, by the `id` of their variables.
    """
    values = variables.values
    layer_stacks = values.stacks_on_chief(variables.per_replica)
    metric_stacks = _metric_stacks(values, metrics)
    batch_counts = values.batch_counts()
    layer_arrays = layer_state.capture(variables.model)
    if not variables.group.is_chief:
        return {}

    on_host = dict(copied)
    for variable, stack in zip(variables.per_replica, layer_stacks):
        on_host[id(variable)] = replica_values.merged(stack, batch_counts)

    def value_of(variable: Variable) -> np.ndarray:
        if id(variable) in on_host:
            return on_host[id(variable)]
        return values.first(variable)

    arrays = {}
    if batch_counts is not None:
        arrays[_BATCH_COUNTS] = batch_counts
    for kind, of_kind in shared.items():
        arrays.update(numbered(kind, [value_of(variable) for variable in of_kind]))
    arrays.update(layer_arrays)
    arrays.update(numbered("layers", layer_stacks))
    arrays.update(numbered("metrics", [metric_stacks[id(part)] for part in metrics.variables]))
    return arrays


def restore(
    arrays: Mapping[str, np.ndarray],
    variables: ModelVariables,
    shared: Mapping[str, Sequence[Variable]],
    metrics: MetricSet,
) -> None:
    """Assigns the arrays from `capture` to the variables, on any number of replicas.

    Raises:
        InputError: If an array does not fit its variable. Nothing has then been changed.
    """
    stacked = {"layers": variables.per_replica, "metrics": metrics.variables}
    for kind, of_kind in shared.items():
        require_shapes(kind, [value.shape for value in members(kind, arrays)], of_kind)
    for kind, of_kind in stacked.items():
        require_shapes(kind, [stack.shape[1:] for stack in members(kind, arrays)], of_kind)

    values = variables.values
    replicas = variables.group.replicas
    batch_counts = arrays.get(_BATCH_COUNTS)
    layer_state.restore(variables.model, arrays)
    for kind, of_kind in shared.items():
        for variable, value in zip(of_kind, members(kind, arrays)):
            values.assign(variable, [value] * replicas)
    for kind, of_kind in stacked.items():
        for variable, stack in zip(of_kind, members(kind, arrays)):
            if len(stack) == replicas:
                values.assign(variable, stack)
            else:
                values.assign(
                    variable,
                    _values_for_new_replica_count(variables, variable, stack, batch_counts),
                )
    values.restore_batch_counts(batch_counts)
    layer_state.refresh(variables.model)


def _metric_stacks(values: ReplicaValues, metrics: MetricSet) -> dict[int, np.ndarray]:
    """Returns the replicas' values of each metric variable, as [replicas, ...], by its `id`.

    Every worker must call it, and only the chief's result is complete. A histogram has just one
    row, its sum over the replicas. Whole numbers add up exactly in any order, so the run resumes
    bit for bit, and the checkpoint does not grow with the number of replicas.
    """
    stacks = {}
    for histogram, total in zip(metrics.histograms, values.totals(metrics.histograms)):
        stacks[id(histogram)] = total[None]
    others = [variable for variable in metrics.variables if id(variable) not in stacks]
    for variable, stack in zip(others, values.stacks_on_chief(others)):
        stacks[id(variable)] = stack
    return stacks


def _values_for_new_replica_count(
    variables: ModelVariables,
    variable: keras.Variable,
    stack: np.ndarray,
    batch_counts: np.ndarray | None,
) -> list[np.ndarray]:
    """Returns a variable's value for each replica, when the number of replicas has changed.

    `stack` has the stored values, with one row for each of the former replicas.
    """
    replicas = variables.group.replicas
    if any(variable is seed for seed in variables.seeds):
        return variables.seeds_for_replicas(variable, first=stack[0])
    if variable.aggregation == "sum":  # Only the total matters, so the first replica takes it all.
        zeros = np.zeros_like(stack[0])
        return [stack.sum(axis=0)] + [zeros] * (replicas - 1)
    return [replica_values.merged(stack, batch_counts)] * replicas
