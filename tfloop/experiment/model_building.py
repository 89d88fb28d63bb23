"""The model that `--model` names, and its first weights."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio import models
from tfloop.audio.frontend import LogMel
from tfloop.data.labels import Labels
from tfloop.data.spec import DataSpec, unknown_rate
from tfloop.errors import InputError, in_users_code, log, nearest
from tfloop.experiment import completion
from tfloop.experiment.flags import TrainSettings
from tfloop.loop import run_description
from tfloop.loop.replica_layers import keep_inputs_exact, layers_of
from tfloop.run import files, resuming
from tfloop.run.folder import RunFolder


def build(settings: TrainSettings, spec: DataSpec) -> keras.Model:
    assert spec.classes and settings.model
    shape, classes, rate = spec.input_shape, len(spec.classes.names), spec.schema.sample_rate
    if ":" in settings.model:
        return _users_model(settings.model, shape, classes)
    if len(shape) == 1 and not rate:
        raise unknown_rate(spec.schema)
    if settings.model == "attention":
        return models.attention_model(shape, classes)
    function = models.small_cnn if settings.model == "small" else models.large_cnn
    return function(shape, classes, sample_rate=rate, spec_augment=settings.spec_augment)


def start_at_priors(model: keras.Model, labels: Labels) -> None:
    """Sets a built-in model's last bias to each label's odds, which it is slow to reach."""
    positives = labels.per_class()
    model.get_layer("logits").bias.assign(
        np.log((positives + 1) / (labels.shape[0] - positives + 1))
    )


def check_rate(model: keras.Model, spec: DataSpec) -> None:
    """A `--model` function is not told the rate, so its front end may assume another."""
    rates = {layer.sample_rate for layer in layers_of(model) if isinstance(layer, LogMel)}
    if rates and spec.schema.sample_rate not in (None, *rates):
        log.warning(
            f"The model's LogMel is for {min(rates)} Hz, but the audio is at "
            f"{spec.schema.sample_rate} Hz. Change the layer, or give --sample_rate={min(rates)}."
        )


def source_digest(settings: TrainSettings) -> str | None:
    """Of the file that holds the user's model."""
    source = (settings.model or "").rpartition(":")[0]
    path = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)
    return (
        hashlib.sha256(Path(path).read_bytes()).hexdigest()
        if path and os.path.isfile(path)
        else None
    )


def warn_if_edited(settings: TrainSettings, folder: RunFolder, model: keras.Model) -> None:
    """`model` is what the run's `--model` function gives today."""
    if completion.read(folder).get("model_source") in (None, source_digest(settings)):
        return
    configs = files.read_json(folder.model)["keras"], run_description.config_of(model)
    change = next(resuming.differences(*configs), None)
    log.warning(
        f"The file of --model={settings.model} has changed since {folder.path} was trained"
        + (f": {change}. The" if change else ". If the model has changed with it, the")
        + " run's weights give wrong scores in it."
    )


def _users_model(spec: str, shape: tuple[int, ...], classes: int) -> keras.Model:
    try:
        model = _find(spec)(shape, classes)
        if not isinstance(model, keras.Model):
            raise InputError(f"--model: {spec} must return a Keras model, not {model!r}.")
        # Keras lets a Sequential model through with any shape that its layers can take.
        takes = getattr(model, "input_shape", None)
        if isinstance(takes, tuple) and not any(
            tf.TensorShape(takes[1:]).is_compatible_with(s) for s in (shape, (*shape, 1))
        ):
            raise InputError(
                f"--model: {spec} takes inputs of shape {takes[1:]}, but a window is {shape}. "
                "Build on the input_shape that it is given, or set --window_seconds."
            )
        keep_inputs_exact(model)
        if not model.built:
            model(tf.zeros([1, *shape]))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"--model: {spec}, called with ({shape}, {classes}), failed{in_users_code(error)}"
        ) from error
    return model


def _find(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise InputError(f"--model: there is no file {source}.")
        # As for a script, so that it can import its neighbours.
        sys.path.append(os.path.dirname(source))
        found = importlib.util.spec_from_file_location("tfloop_user_model", source)
        assert found and found.loader
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    else:
        module = importlib.import_module(source)
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"--model: {source} has no function {name!r}.{nearest(name, dir(module))}")
    return function
