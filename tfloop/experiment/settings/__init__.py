"""The flags of every command but `prepare`, as the user gives them.

Each field is a flag, and a keyword of `Run`. None leaves a value for tfloop to decide.
"""

from tfloop.experiment.settings.inference import (
    COLLAR_SECONDS,
    CompareSettings,
    DescribeSettings,
    EvaluateSettings,
    EventSettings,
    ExportSettings,
    PredictSettings,
    ScoreSettings,
)
from tfloop.experiment.settings.training import BUILT_IN_MODELS, FindLrSettings, TrainSettings

__all__ = [
    "BUILT_IN_MODELS",
    "COLLAR_SECONDS",
    "CompareSettings",
    "DescribeSettings",
    "EvaluateSettings",
    "EventSettings",
    "ExportSettings",
    "FindLrSettings",
    "PredictSettings",
    "ScoreSettings",
    "TrainSettings",
]
