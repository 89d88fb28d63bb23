"""A compiled, distributed TensorFlow training loop for audio classifiers."""

import sys
from typing import TYPE_CHECKING

from tfloop.errors import InputError, Interrupted, RunError
from tfloop.util import lazy

__version__ = "1.2.0"

__all__ = [
    "Binary",
    "Callback",
    "Detection",
    "InputError",
    "Interrupted",
    "MultiClass",
    "MultiLabel",
    "MultiTask",
    "ParameterGroup",
    "Regression",
    "Run",
    "RunError",
    "Task",
    "TokenPrediction",
    "Trainer",
    "audio",
    "callbacks",
    "data",
    "load_model",
    "make_strategy",
    "metrics",
    "prepare_data",
    "schedules",
]

if TYPE_CHECKING:
    from tfloop import audio, callbacks, data, metrics, schedules
    from tfloop.cluster.strategy import make_strategy
    from tfloop.experiment.preparation import prepare_data
    from tfloop.experiment.run import Run
    from tfloop.experiment.stored.load_model import load_model
    from tfloop.loop.state.parameter_groups import ParameterGroup
    from tfloop.loop.trainer import Trainer
    from tfloop.tasks import (
        Binary,
        Detection,
        MultiClass,
        MultiLabel,
        MultiTask,
        Regression,
        Task,
        TokenPrediction,
    )
    from tfloop.tracking.callback import Callback
else:
    # Each name is imported when it is first used, so that `--help` does not wait for TensorFlow.
    _MODULE_OF_NAME = {
        "audio": "tfloop.audio",
        "callbacks": "tfloop.callbacks",
        "data": "tfloop.data",
        "metrics": "tfloop.metrics",
        "schedules": "tfloop.schedules",
        "Binary": "tfloop.tasks",
        "Detection": "tfloop.tasks",
        "MultiClass": "tfloop.tasks",
        "MultiLabel": "tfloop.tasks",
        "MultiTask": "tfloop.tasks",
        "Regression": "tfloop.tasks",
        "Task": "tfloop.tasks",
        "TokenPrediction": "tfloop.tasks",
        "Callback": "tfloop.tracking.callback",
        "ParameterGroup": "tfloop.loop.state.parameter_groups",
        "Trainer": "tfloop.loop.trainer",
        "Run": "tfloop.experiment.run",
        "load_model": "tfloop.experiment.stored.load_model",
        "prepare_data": "tfloop.experiment.preparation",
        "make_strategy": "tfloop.cluster.strategy",
    }
    __getattr__ = lazy.exports(__name__, _MODULE_OF_NAME)
    # Keras can load a file with tfloop's layers only once those are imported. If Keras is loaded
    # already, that costs nothing.
    if sys.modules.get("keras"):
        __getattr__("audio")
