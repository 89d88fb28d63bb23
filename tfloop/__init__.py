"""A compiled, distributed TensorFlow training loop for audio classifiers."""

import sys
from typing import TYPE_CHECKING

from tfloop.errors import InputError, Interrupted, RunError
from tfloop.util import lazy

__version__ = "1.1.0"

__all__ = [
    "Binary",
    "Callback",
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
    from tfloop.experiment.stored.model_loading import load_model
    from tfloop.loop.state.parameter_groups import ParameterGroup
    from tfloop.loop.trainer import Trainer
    from tfloop.tasks import (
        Binary,
        MultiClass,
        MultiLabel,
        MultiTask,
        Regression,
        Task,
        TokenPrediction,
    )
    from tfloop.tracking.callback import Callback
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            **{n: f"tfloop.{n}" for n in ("audio", "callbacks", "data", "metrics", "schedules")},
            **dict.fromkeys(
                (
                    "Binary",
                    "MultiClass",
                    "MultiLabel",
                    "MultiTask",
                    "Regression",
                    "Task",
                    "TokenPrediction",
                ),
                "tfloop.tasks",
            ),
            "Callback": "tfloop.tracking.callback",
            "ParameterGroup": "tfloop.loop.state.parameter_groups",
            "Run": "tfloop.experiment.run",
            "prepare_data": "tfloop.experiment.preparation",
            "Trainer": "tfloop.loop.trainer",
            "load_model": "tfloop.experiment.stored.model_loading",
            "make_strategy": "tfloop.cluster.strategy",
        },
    )
    if sys.modules.get("keras"):  # Then it costs nothing to let Keras load tfloop's layers.
        __getattr__("audio")
