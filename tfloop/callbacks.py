"""The callbacks that come with tfloop."""

from tfloop.loop.plateau import ReduceOnPlateau
from tfloop.tracking.mlflow import MLflow
from tfloop.tracking.profiler import Profiler
from tfloop.tracking.tensorboard import TensorBoard

__all__ = ["MLflow", "Profiler", "ReduceOnPlateau", "TensorBoard"]
