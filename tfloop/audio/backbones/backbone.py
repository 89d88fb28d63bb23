"""What every pretrained encoder is to the rest of tfloop."""

from typing import Any

import keras
import tensorflow as tf

from tfloop.audio.frontend import FrontEnd, exact_samples
from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of

_TOKENS_AT_ONCE = 8192


class Backbone(FrontEnd):
    """Waveforms (batch, samples) to float32 embeddings (batch, width).

    Attributes:
        sample_rate: In Hz; None if the model does not say.
        shortest, longest: The samples that it takes at once. `longest` may be None.
        revision: The commit on Hugging Face that the weights are from, if they are.
        ignores_silence: Whether frames of digital silence are taken for padding, and left out of
            the means over time. Only Whisper can.
    """

    sample_rate: int | None
    width: int
    trainable: bool
    shortest: int = 1
    longest: int | None = None

    def __init__(
        self, revision: str | None = None, ignores_silence: bool = False, **keywords: Any
    ) -> None:
        super().__init__(**keywords)
        self.revision, self.ignores_silence = revision, ignores_silence

    @property
    def compute_dtype(self) -> str:
        """What Keras gives it its inputs in. The layers inside follow the precision policy."""
        return "float32"

    def embed(self, waveforms: tf.Tensor, training: bool) -> tf.Tensor:
        raise NotImplementedError

    def tokens(self, samples: int) -> int:
        """A measure of the memory that a window takes."""
        return samples // 256

    def rows_at_once(self, samples: int) -> int:
        """How many windows a device is given."""
        return min(max(_TOKENS_AT_ONCE // max(self.tokens(samples), 1), 1), 128)

    def call(self, waveforms: tf.Tensor, training: bool = False) -> tf.Tensor:
        shape = self.compute_output_shape(waveforms.shape)
        embeddings = self.embed(exact_samples(waveforms, self), bool(training and self.trainable))
        return tf.ensure_shape(tf.cast(embeddings, tf.float32), shape)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        if len(input_shape) != 2:
            raise InputError(
                f"A backbone takes waveforms (batch, samples), not {tuple(input_shape)}."
            )
        batch, samples = input_shape
        if samples and not self.shortest <= samples <= (self.longest or samples):
            bound = "exactly" if self.shortest == self.longest else "at most"
            seconds = (
                f" ({self.longest / rate:g} s)"
                if (rate := self.sample_rate) and self.longest
                else ""
            )
            raise InputError(
                f"This backbone takes {bound} {self.longest:,} samples{seconds} at once, not "
                f"{samples:,}. Choose such a window (--window_seconds)."
            )
        return batch, self.width

    def compute_output_spec(self, waveforms: Any, training: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(waveforms.shape), "float32")

    def thaw(self) -> None:
        """Makes trainable again all that was so at first."""
        self.trainable = True

    def finish_building(self) -> None:
        """Called last in `__init__`: the weights do not depend on the input."""
        self.built = True
        self.trainable = self.trainable  # Keras does not pass the keyword on to inner layers.

    def get_config(self) -> dict[str, Any]:
        own = {"revision": self.revision, "ignores_silence": self.ignores_silence}
        return {**super().get_config(), **own}


def backbone_of(model: keras.Layer) -> Backbone | None:
    return next((layer for layer in layers_of(model) if isinstance(layer, Backbone)), None)
