"""A run's model, from its folder."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

import tfloop.audio  # noqa: F401  Registers the layers that a stored model may hold.
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, one_line
from tfloop.keras_internals.exact_inputs import keep_inputs_exact
from tfloop.loop.saving.run_description import weight_names
from tfloop.loop.state import layer_state
from tfloop.run_dir.folder import RunFolder, Weights
from tfloop.run_dir.resuming import reordered, require_shapes
from tfloop.storage import files


def load_model(
    model_dir: str | os.PathLike[str], which: str = "best", *, model: keras.Model | None = None
) -> keras.Model:
    """The Keras model of a run. Nothing is unpickled, and no code is run from the folder.

    Args:
        model_dir: The run's folder, as a path or a URL.
        which: "best" for the best weights by the monitored figure, or "last" for the newest
            checkpoint's. Without validation "best" is the newest too, averaged if the run kept
            an average.
        model: Takes the weights, for a model that Keras cannot rebuild from its config.
    """
    folder = RunFolder(model_dir)
    weights = folder.weights(which)
    return with_weights(rebuild(folder) if model is None else model, folder, weights)


def with_weights(model: keras.Model, folder: RunFolder, weights: Weights) -> keras.Model:
    keep_inputs_exact(model)
    stored = files.read_json(folder.model) if folder.model.exists() else {}
    if not model.weights:
        model(blank_inputs(stored))
    for change in reordered(stored.get("weights", []), weight_names(model)):
        raise InputError(f"The weights of {folder.place} do not fit: {change}.")
    layer_state.restore(model, weights.layer_state)
    require_shapes("weights", [weight.shape for weight in weights.values], model.weights)
    model.set_weights(weights.values)
    layer_state.refresh(model)
    return model


@contextlib.contextmanager
def precision(policy: str) -> Iterator[None]:
    """Sets Keras's global policy for a while."""
    before = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(before)


def spec_of(folder: RunFolder) -> DataSpec:
    """How new files are read for a run."""
    if not (spec := DataSpec.of_run(folder)):
        raise InputError(
            f"{folder.place} was not trained on TFRecords that tfloop read itself, so it cannot "
            "read files. From Python, give tfloop.Run data like its training data."
        )
    return dataclasses.replace(spec, skips_nan=True)


def rebuild(folder: RunFolder, *, float32: bool = False) -> keras.Model:
    """The model as its stored config describes it, with fresh weights."""
    config = files.read_json(folder.model)["keras"]
    if float32:
        config = json.loads(re.sub(r'"mixed_b?float16"', '"float32"', json.dumps(config)))
    return _from_config(folder, config)


def rebuild_part(folder: RunFolder, name: str) -> Any:
    """The "backbone", in the present precision, or the "head" of a run with `--backbone`."""
    layers = (files.read_json(folder.model)["keras"] or {}).get("config", {}).get("layers", ())
    config = next((layer for layer in layers if layer["name"] == name), None)
    if config:
        config["config"].pop("dtype", None)
    return _from_config(folder, config)


def _from_config(folder: RunFolder, config: Any) -> Any:
    try:
        if config is None:
            raise ValueError("it has none")
        return keras.saving.deserialize_keras_object(config, safe_mode=True)
    except Exception as error:
        raise InputError(
            f"Keras cannot rebuild the model of {folder.place} from its config "
            f"({one_line(error)[:120]}). Build it, and pass model=yours to Run or load_model."
        ) from error


def input_specs(described: dict[str, Any]) -> Any:
    """Of a batch of the training inputs, from model.json."""

    def spec(text: str) -> tf.TensorSpec:
        dtype, shape = json.loads(text)
        return tf.TensorSpec([None, *shape[1:]], dtype)

    return tf.nest.map_structure(spec, described["inputs"])


def blank_inputs(described: dict[str, Any]) -> Any:
    # Any length will do for a free axis, if it is long enough for convolutions and pooling.
    return tf.nest.map_structure(
        lambda spec: tf.zeros([1, *(size or 256 for size in spec.shape[1:])], spec.dtype),
        input_specs(described),
    )
