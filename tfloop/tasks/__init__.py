"""Tasks: a per-example loss with its metrics."""

import inspect
from typing import Any

import keras

from tfloop.tasks.base import Task
from tfloop.tasks.classification import Binary, MultiClass, MultiLabel
from tfloop.tasks.tokens import TokenPrediction

__all__ = ["Binary", "MultiClass", "MultiLabel", "Task", "TokenPrediction"]


def for_labels(kind: str, num_classes: int, **keywords: Any) -> Task:
    """The built-in task whose `label_kind` is `kind`."""
    task: Any = next(t for t in (Binary, MultiClass, MultiLabel) if t.label_kind == kind)
    return task(**keywords) if task is Binary else task(num_classes, **keywords)


def built_in_base(task: Task) -> str:
    """The name of the nearest class of tfloop's that a task derives from."""
    return next(base.__name__ for base in type(task).__mro__ if base in map(globals().get, __all__))


def from_stored(name: str, config: dict[str, Any]) -> Task:
    """The built-in task of that name, from its `stored_config`. A loss that is code is left out."""
    config, task = dict(config), globals()[name]
    if isinstance(loss := config.pop("loss", None), dict):
        config["loss"] = keras.losses.deserialize(loss)
    if task is Task:
        return Task()
    taken = inspect.signature(task).parameters
    return task(**{key: value for key, value in config.items() if key in taken})
