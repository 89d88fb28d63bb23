"""Tasks: a per-example loss with its metrics."""

from typing import Any

from tfloop.tasks.base import Task
from tfloop.tasks.classification import Binary, MultiClass, MultiLabel
from tfloop.tasks.tokens import TokenPrediction

__all__ = ["Binary", "MultiClass", "MultiLabel", "Task", "TokenPrediction"]


def for_labels(kind: str, classes: int, **keywords: Any) -> Task:
    """The built-in task whose `label_kind` is `kind`."""
    task: Any = next(t for t in (Binary, MultiClass, MultiLabel) if t.label_kind == kind)
    return task(**keywords) if task is Binary else task(classes, **keywords)
