"""Metric state that each replica keeps to itself until it is read."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def summed_on_read() -> contextlib.AbstractContextManager[None]:
    """Returns a scope whose new variables are summed over the replicas only when they are read.

    Metrics are made in it, because Keras before 3.10 would reduce their state at every write.
    """

    def create(next_creator: Callable[..., tf.Variable], **keywords: Any) -> tf.Variable:
        keywords["synchronization"] = tf.VariableSynchronization.ON_READ
        return next_creator(**keywords)

    return tf.variable_creator_scope(create)
