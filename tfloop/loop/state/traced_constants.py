"""Notices when a user's code changes something that the traced step holds as a constant."""

import keras

from tfloop.errors import InputError, log
from tfloop.keras_internals import optimizer_settings
from tfloop.keras_internals.layers import layers_of


class TracedConstants:
    """Remembers what is trainable, the optimizer's settings and the layers' dropout rates."""

    def __init__(self, model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
        layers = layers_of(model)
        self._trainable_flags = [(part, part.trainable) for part in (*layers, *model.weights)]
        # The values of attributes, by their owner and their name.
        self._settings: dict[tuple[keras.Layer | keras.optimizers.Optimizer, str], object] = {}
        for name in optimizer_settings.constant_attributes(optimizer):
            self._settings[optimizer, name] = getattr(optimizer, name)
        for layer in layers:
            if hasattr(layer, "rate"):
                self._settings[layer, "rate"] = layer.rate

    def check(self) -> None:
        """Raises InputError if a `trainable` flag changed, and warns once per changed setting."""
        if any(part.trainable != was_trainable for part, was_trainable in self._trainable_flags):
            raise InputError(
                "The trainable weights changed, which a compiled step cannot follow. Make a new "
                "optimizer and Trainer for the next stage."
            )
        for (owner, name), old_value in list(self._settings.items()):
            value = getattr(owner, name)
            if value is old_value or (type(value) is float and value == old_value):
                continue
            del self._settings[owner, name]
            log.warning(
                f"The new {name.strip('_')} of {owner.name} is ignored: the step is compiled. "
                "Only a variable, such as a plain learning rate, can change during a run."
            )
