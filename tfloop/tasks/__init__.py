"""Tasks: a per-example loss with its metrics."""

import inspect
from typing import Any

import keras

from tfloop.tasks.base import Task
from tfloop.tasks.classification import Binary, MultiClass, MultiLabel
from tfloop.tasks.multi import MultiTask
from tfloop.tasks.regression import Regression
from tfloop.tasks.tokens import TokenPrediction

__all__ = [
    "Binary",
    "MultiClass",
    "MultiLabel",
    "MultiTask",
    "Regression",
    "Task",
    "TokenPrediction",
]


def for_labels(kind: str, num_classes: int, **keywords: Any) -> Task:
    """The built-in task whose `label_kind` is `kind`."""
    task: Any = next(
        t for t in (Binary, MultiClass, MultiLabel, Regression) if t.label_kind == kind
    )
    return task(**keywords) if task is Binary else task(num_classes, **keywords)


def from_stored(name: str, config: dict[str, Any]) -> Task:
    """The built-in task of that name, from its `stored_config`. A loss that is code is left out."""
    config, task = dict(config), globals()[name]
    if isinstance(loss := config.pop("loss", None), dict):
        config["loss"] = keras.losses.deserialize(loss)
    if task is Task:
        return Task()
    if task is MultiTask:
        heads = {head: from_stored(kind, own) for head, kind, own, _ in config["heads"]}
        return MultiTask(heads, loss_weights={head[0]: head[3] for head in config["heads"]})
    taken = inspect.signature(task).parameters
    return task(**{key: value for key, value in config.items() if key in taken})
