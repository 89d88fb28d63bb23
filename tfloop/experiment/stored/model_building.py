"""The model that `--model` names, and its first weights."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio import models
from tfloop.audio.backbones.backbone import Backbone, backbone_of
from tfloop.audio.frontend import LogMel
from tfloop.data.labels.labels import Labels
from tfloop.data.spec import DataSpec, unknown_rate
from tfloop.errors import InputError, log
from tfloop.experiment import user_code
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.training import completion
from tfloop.keras_internals.exact_inputs import keep_inputs_exact
from tfloop.keras_internals.layers import layers_of
from tfloop.loop.saving import run_description
from tfloop.run_dir import resuming
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import files


def build(
    settings: TrainSettings, spec: DataSpec, function: Any = None, backbone: Backbone | None = None
) -> keras.Model:
    assert spec.classes and settings.model
    shape, classes, rate = spec.input_shape, len(spec.classes.names), spec.schema.sample_rate
    if backbone:
        own = functools.partial(_users_model, settings.model, function)
        classifier = own if user_code.is_code(settings.model) else models.linear_head
        head = models.head_of(backbone.width, classifier((backbone.width,), classes))
        return models.joined(spec.window, backbone, head)
    if user_code.is_code(settings.model):
        return _users_model(settings.model, function, shape, classes)
    if len(shape) == 1 and not rate:
        raise unknown_rate(spec.schema)
    if settings.model == "attention":
        return models.attention_model(shape, classes)
    cnns: Any = {"small": models.small_cnn, "scene": models.scene_cnn, "large": models.large_cnn}
    return cnns[settings.model](
        shape, classes, sample_rate=rate, spec_augment=settings.spec_augment
    )


def start_at_priors(model: keras.Model, labels: Labels) -> None:
    """Sets a built-in model's last bias to each label's odds, which it is slow to reach."""
    positives = labels.per_class()
    model.trainable_weights[-1].assign(
        np.log((positives + 1) / (labels.known_per_class() - positives + 1))
    )


def at_scale_of(model: keras.Model, labels: Labels) -> keras.Model:
    """A built-in model for a regression: it learns values near zero, and gives the labels' own."""
    values = labels.dense(np.arange(labels.shape[0])).astype(float)
    values[:, np.isnan(values).all(0)] = 0
    spread, mean = np.nanstd(values, 0), np.nanmean(values, 0)
    scaled = keras.layers.Rescaling(
        np.where(spread, spread, 1).tolist(), mean.tolist(), dtype="float32"
    )
    return keras.Model(model.inputs[0], scaled(model.outputs[0]), name=model.name)


def check_rate(model: keras.Model, spec: DataSpec) -> None:
    """A `--model` function is not told the rate, so its front end may assume another."""
    rates: Any = {layer.sample_rate for layer in layers_of(model) if isinstance(layer, LogMel)}
    if backbone := backbone_of(model):
        rates = {backbone.sample_rate} - {None}
    if rates and spec.schema.sample_rate not in (None, *rates):
        log.warning(
            f"The model's {'backbone' if backbone else 'LogMel'} is for {min(rates)} Hz, but "
            f"the audio is at {spec.schema.sample_rate} Hz. Change the layer, or give "
            f"--sample_rate={min(rates)}."
        )


def warn_if_edited(settings: TrainSettings, folder: RunFolder, model: keras.Model) -> None:
    """`model` is what the run's `--model` function gives today."""
    if completion.read(folder).get("model_source") in (None, user_code.digest(settings.model)):
        return
    configs = files.read_json(folder.model)["keras"], run_description.config_of(model)
    change = next(resuming.differences(*configs), None)
    log.warning(
        f"The file of --model={settings.model} has changed since {folder.place} was trained"
        + (f": {change}. The" if change else ". If the model has changed with it, the")
        + " run's weights give wrong scores in it."
    )


def _users_model(name: str, function: Any, shape: tuple[int, ...], classes: int) -> keras.Model:
    with user_code.blamed("model", name, (shape, classes)):
        model = (function or user_code.find("model", name))(shape, classes)
        if not isinstance(model, keras.Model):
            raise InputError(f"--model: {name} must return a Keras model, not {model!r}.")
        # Keras lets a Sequential model through with any shape that its layers can take.
        takes = getattr(model, "input_shape", None)
        if isinstance(takes, tuple) and not any(
            tf.TensorShape(takes[1:]).is_compatible_with(s) for s in (shape, (*shape, 1))
        ):
            raise InputError(
                f"--model: {name} takes inputs of shape {takes[1:]}, but a window is {shape}. "
                "Build on the input_shape that it is given, or set --window_seconds."
            )
        keep_inputs_exact(model)
        if not model.built:
            model(tf.zeros([1, *shape]))
    return model
