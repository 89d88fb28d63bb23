"""Tasks: a per-example loss with its metrics."""

from tfloop.loop.tasks.base import Task
from tfloop.loop.tasks.classes import Binary, MultiClass, MultiLabel
from tfloop.loop.tasks.tokens import TokenPrediction

__all__ = ["Binary", "MultiClass", "MultiLabel", "Task", "TokenPrediction"]
