"""Gives Keras's callbacks what they expect of `model.fit`, and reads their state."""

from collections.abc import Mapping

import keras

# The attributes in which Keras's own callbacks keep their state, which `on_train_begin` resets.
_COUNTERS = ("best", "wait", "best_epoch", "cooldown_counter", "stopped_epoch")


def prepare_model(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
    """Sets `optimizer` and `stop_training` on a model, where Keras's callbacks look for them.

    It bypasses Keras's tracking of attributes, or the optimizer would become a part of the model.
    """
    vars(model).update(optimizer=optimizer, stop_training=False)


def read_counters(callback: keras.callbacks.Callback) -> dict[str, float]:
    """Returns the numbers that a callback such as EarlyStopping keeps between epochs, as JSON."""
    counters: dict[str, float] = {}
    for name in _COUNTERS:
        value = getattr(callback, name, None)
        if isinstance(value, int):
            counters[name] = value
        elif value is not None and hasattr(value, "__float__"):
            counters[name] = float(value)
    return counters


def restore_counters(callback: keras.callbacks.Callback, counters: Mapping[str, float]) -> None:
    """Puts back what `read_counters` returned. Call it after the reset in `on_train_begin`."""
    vars(callback).update(counters)
