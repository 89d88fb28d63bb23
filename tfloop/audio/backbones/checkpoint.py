"""The base class of backbones whose weights come from a checkpoint in Hugging Face's layout."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import keras

from tfloop.audio.backbones.backbone import Backbone
from tfloop.audio.backbones.model_files import CheckpointConfig, ModelFiles
from tfloop.errors import InputError


class WeightName(NamedTuple):
    """Where a checkpoint holds the value of one of a backbone's weights.

    Attributes:
        weight: The variable to fill.
        name: The name of the checkpoint's tensor, without any of the backbone's `prefixes`.
        axes: The transposition that turns that tensor into the weight, or None if none is needed.
    """

    weight: keras.Variable
    name: str
    axes: tuple[int, ...] | None = None


class CheckpointBackbone(Backbone):
    """A backbone that tfloop implements itself, and fills with the weights of a checkpoint.

    A subclass is registered with Keras, and listed in `model_types.MODEL_TYPES`. It implements:

    - `read_sizes`, which takes the architecture from the checkpoint's JSON files;
    - `__init__`, which makes all weights from those sizes, sets `sample_rate` and `width`, and
      calls `finish_building` last;
    - `weight_names`, which says where the checkpoint holds each weight;
    - `embed`, which computes the embeddings.

    Attributes:
        title: The architecture's name in messages, such as "Whisper".
        prefixes: What may come before the names of its weights, since a checkpoint may hold a
            larger model of which the backbone is a part. The first that fits is used.
        sizes: What `read_sizes` returned. It is stored with a run, which then needs no checkpoint.
    """

    title: ClassVar[str]
    prefixes: ClassVar[tuple[str, ...]] = ("",)

    def __init__(self, sizes: Mapping[str, Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self.sizes = dict(sizes)

    @staticmethod
    def read_sizes(config: CheckpointConfig) -> dict[str, Any]:
        """Returns all that `__init__` needs to know of a checkpoint, as values that fit in JSON.

        If it raises a KeyError, the user is told that config.json lacks that key.
        """
        raise NotImplementedError

    def weight_names(self) -> Iterator[WeightName]:
        """Yields each of the backbone's weights, with its name in a checkpoint."""
        raise NotImplementedError

    def finish_building(self) -> None:
        """Marks the layer as built, since its weights do not depend on the input."""
        self.built = True
        self.trainable = self.trainable  # Keras does not pass the keyword on to inner layers.

    def load_checkpoint(self, files: ModelFiles) -> None:
        """Sets every weight to its value in a checkpoint.

        It raises an InputError if a tensor is missing or has the wrong shape.
        """
        weight_names = list(self.weight_names())
        prefix = self._find_prefix(weight_names[0].name, files)
        for weight, name, axes in weight_names:
            full_name = prefix + name
            if full_name not in files.tensors:
                raise InputError(f"The weights of {files.name} lack {full_name}.")
            stored = files.read_tensor(full_name)
            value = stored
            if axes is not None and stored.ndim == len(axes):
                value = stored.transpose(axes)
            if value.shape != weight.shape:
                raise InputError(
                    f"The weights of {files.name} do not fit its config.json: {full_name} has the "
                    f"shape {stored.shape}."
                )
            weight.assign(value)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sizes": dict(self.sizes)}

    def _find_prefix(self, name: str, files: ModelFiles) -> str:
        """Returns the first prefix for which the checkpoint has `prefix + name`, or else ""."""
        for prefix in self.prefixes:
            if prefix + name in files.tensors:
                return prefix
        return ""


def weight_names_of(layer: keras.Layer, name: str) -> Iterator[WeightName]:
    """Yields the weights of a dense, convolutional or layer-normalizing layer with their names.

    `name` is that of the PyTorch module which corresponds to the layer.
    """
    for weight, suffix in zip(layer.weights, ("weight", "bias")):
        rank = len(weight.shape)
        axes = None
        if rank > 1:
            # PyTorch's kernels are (outputs, inputs, ...), and Keras's are (..., inputs, outputs).
            axes = (*range(2, rank), 1, 0)
        yield WeightName(weight, f"{name}.{suffix}", axes)
