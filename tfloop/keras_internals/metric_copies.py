"""Copies a user's Keras metric, so that training and validation do not share its state."""

import copy

import keras


def fresh_copy(metric: keras.metrics.Metric) -> keras.metrics.Metric:
    """Returns a copy of a metric with new variables of zeros, made in the current strategy's scope.

    It does not use `from_config`, since few custom metrics put their arguments into their config.
    """
    replacements: dict[int, object] = {}
    for variable in metric.variables:
        replacements[id(variable)] = keras.Variable(
            "zeros",
            shape=variable.shape,
            dtype=variable.dtype,
            trainable=False,
            aggregation=variable.aggregation,
            name=variable.name,
        )
    return _copy_attributes(metric, replacements)


def _copy_attributes(
    metric: keras.metrics.Metric, replacements: dict[int, object]
) -> keras.metrics.Metric:
    """Makes a metric of the same class, with deep copies of this one's attributes.

    A plain `deepcopy` of a metric would go through Keras's saving, and so through the config.

    Args:
        metric: The metric to copy. The metrics inside it are copied in the same way.
        replacements: The memo of `deepcopy`: by an object's id, what takes its place in the copy.
    """
    duplicate = object.__new__(type(metric))
    replacements[id(metric)] = duplicate
    for inner_metric in metric._metrics:
        _copy_attributes(inner_metric, replacements)
    vars(duplicate).update(copy.deepcopy(vars(metric), replacements))
    return duplicate
