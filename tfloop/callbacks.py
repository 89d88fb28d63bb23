"""The callbacks that come with tfloop."""

from tfloop.tracking.mlflow import MLflow
from tfloop.tracking.plateau import ReduceOnPlateau
from tfloop.tracking.profiler import Profiler
from tfloop.tracking.tensorboard import TensorBoard

__all__ = ["MLflow", "Profiler", "ReduceOnPlateau", "TensorBoard"]
