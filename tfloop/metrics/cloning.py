"""Fresh copies of a user's Keras metric, so that training and validation do not share state."""

import copy
from typing import Any

import keras

from tfloop.metrics.auc import AUC


def clone(metric: keras.metrics.Metric, training: bool) -> keras.metrics.Metric:
    """A copy with its own variables, made in the current strategy's scope.

    Not by `from_config`: few custom metrics put their arguments into their config.
    """
    if type(metric) is AUC:
        # Kept scores are not checkpointed, and are too costly to rank at each log interval.
        return AUC.from_config({**metric.get_config(), **({"capacity": 0} if training else {})})
    memo: dict[int, Any] = {
        id(variable): keras.Variable(
            "zeros",
            shape=variable.shape,
            dtype=variable.dtype,
            trainable=False,
            aggregation=variable.aggregation,
            name=variable.name,
        )
        for variable in metric.variables
    }
    return _copy(metric, memo)


def _copy(metric: keras.metrics.Metric, memo: dict[int, Any]) -> keras.metrics.Metric:
    # A plain deepcopy would go through Keras's saving, and so through the config.
    twin = memo[id(metric)] = object.__new__(type(metric))
    for inner in metric._metrics:
        _copy(inner, memo)
    twin.__dict__.update(copy.deepcopy(metric.__dict__, memo))
    return twin
