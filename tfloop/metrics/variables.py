"""Metric state that each replica keeps to itself until it is read."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def summed_on_read() -> Any:
    """A scope for making metrics in. Before 3.10, Keras would reduce their state at every write."""

    def create(next_creator: Callable[..., tf.Variable], **keywords: Any) -> tf.Variable:
        return next_creator(**{**keywords, "synchronization": tf.VariableSynchronization.ON_READ})

    return tf.variable_creator_scope(create)
