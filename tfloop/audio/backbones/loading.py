"""From a model's name or path to a backbone."""

import os
from typing import Any

import tensorflow as tf

from tfloop import storage
from tfloop.audio.backbones import foreign
from tfloop.audio.backbones.backbone import Backbone
from tfloop.audio.backbones.model_files import ModelFiles
from tfloop.audio.backbones.spectrogram_transformer import SpectrogramTransformer
from tfloop.audio.backbones.whisper import WhisperEncoder
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError
from tfloop.util.model_names import is_on_hub

_KINDS: dict[str, Any] = {
    "whisper": WhisperEncoder,
    "audio-spectrogram-transformer": SpectrogramTransformer,
}


def pretrained(
    name: str | os.PathLike[str], *, revision: str | None = None, output: str | None = None
) -> Backbone:
    """A Keras layer from waveforms (batch, samples) at its `sample_rate` to embeddings.

    Make it in the strategy's scope. In a cluster, the chief alone downloads and reads a Whisper
    or AST checkpoint. No code that comes with one is run.

    Args:
        name: Whisper or an Audio Spectrogram Transformer, as a Hugging Face name such as
            "openai/whisper-tiny" or as a folder. Or a SavedModel's folder, or a .keras file;
            if those do not state their rate, `sample_rate` is None.
        revision: For a Hugging Face name: a branch, tag or commit. By default the newest.
        output: For a SavedModel or .keras file with several outputs: the embedding's name.
    """
    name = os.path.expanduser(name)
    on_hub = is_on_hub(name)
    if storage.is_url(name):
        raise InputError("A backbone is not read from a URL. Give its Hugging Face name or a path.")
    if not on_hub and not os.path.exists(name):
        raise InputError(
            f"There is no backbone at {name}. Give a folder, a .keras file, or a Hugging Face name "
            "with its owner, such as openai/whisper-tiny."
        )
    if revision and not on_hub:
        raise InputError(f"A revision is for a Hugging Face name, but {name} is a local path.")
    if name.endswith(".keras"):
        return foreign.from_keras_file(name, output)
    if os.path.isfile(name):
        raise InputError(f"{name} is no .keras file. For any other model, give its folder.")
    if tf.saved_model.contains_saved_model(name):
        return foreign.from_saved_model(name, output)
    if output:
        raise InputError(f"{name} has one output only, so there is none to choose.")
    return _from_checkpoint(ReplicaGroup(tf.distribute.get_strategy()), name, on_hub, revision)


def _from_checkpoint(
    group: ReplicaGroup, name: str, on_hub: bool, revision: str | None
) -> Backbone:
    opened: list[ModelFiles] = []

    def describe() -> list[Any]:
        opened.append(files := ModelFiles(name, on_hub, revision))
        return [*_architecture(files), files.revision]

    kind, sizes, commit = group.exchange.run_on_chief(describe)
    layer = _KINDS[kind](sizes, revision=commit, name="backbone")
    group.exchange.run_on_chief(lambda: _fill(layer, opened[0]))
    if group.workers > 1:
        for weight in layer.weights:
            chiefs = {"value": weight.numpy()} if group.is_chief else {}
            weight.assign(group.exchange.arrays_from_chief(chiefs)["value"])
    return layer


def _architecture(files: ModelFiles) -> tuple[str, dict[str, Any]]:
    config = files.json("config.json")
    if (kind := config.get("model_type")) not in _KINDS:
        raise InputError(
            f"{files.name} is a model of the type {kind!r}. tfloop reads Whisper and the Audio "
            "Spectrogram Transformer; give any other as a SavedModel or a .keras file."
        )
    if (
        activation := config.get("activation_function") or config.get("hidden_act", "gelu")
    ) != "gelu":
        raise InputError(f"{files.name} has the activation {activation!r}, where tfloop has gelu.")
    try:
        return kind, _KINDS[kind].sizes_in(config, files.json("preprocessor_config.json"))
    except KeyError as error:
        raise InputError(f"The config.json of {files.name} lacks {error}.") from None


def _fill(layer: Any, files: ModelFiles) -> None:
    sources = list(layer.sources())
    prefix = next((p for p in layer.prefixes if p + sources[0][1] in files.tensors), "")
    for weight, name, axes in sources:
        if prefix + name not in files.tensors:
            raise InputError(f"The weights of {files.name} lack {prefix}{name}.")
        value = files.tensor(prefix + name)
        if value.ndim != len(axes) or value.transpose(axes).shape != weight.shape:
            raise InputError(
                f"The weights of {files.name} do not fit its config.json: {prefix}{name} has the "
                f"shape {value.shape}."
            )
        weight.assign(value.transpose(axes))
