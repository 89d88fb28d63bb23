"""The model that `--model` names, and its first weights."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio import models
from tfloop.data.labels import Labels
from tfloop.data.layout import Layout, unknown_rate
from tfloop.errors import InputError, nearest, one_line
from tfloop.jobs.settings import TrainSettings
from tfloop.run.folder import RunFolder


def build(settings: TrainSettings, layout: Layout) -> keras.Model:
    assert layout.classes and settings.model
    shape, classes, rate = layout.input_shape, len(layout.classes.names), layout.schema.sample_rate
    if ":" in settings.model:
        return _users_model(settings.model, shape, classes)
    if len(shape) == 1 and not rate:
        raise unknown_rate(layout.schema)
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


def take_over(model: keras.Model, earlier: RunFolder, same_classes: bool) -> int:
    """Copies an earlier run's best weights; returns how many tensors start afresh instead."""
    _, stored = earlier.weights("best")
    owners = [layer for layer in model._flatten_layers() if layer._trainable_variables]
    order = {id(weight): i for i, weight in enumerate(model.weights)}
    head = max(owners, key=lambda layer: order[id(layer._trainable_variables[0])])
    fresh = set() if same_classes else {id(weight) for weight in head.weights}
    pairs = [
        (w, s) for w, s in zip(model.weights, stored) if id(w) not in fresh and w.shape == s.shape
    ]
    if len(stored) != len(model.weights) or 2 * len(pairs) < len(stored) - len(fresh):
        raise InputError(
            f"--init_from: the model of {earlier.path} is not this --model on such data."
        )
    for weight, value in pairs:
        weight.assign(value)
    return len(stored) - len(pairs)


def _users_model(spec: str, shape: tuple[int, ...], classes: int) -> keras.Model:
    try:
        model = _find(spec)(shape, classes)
        if not isinstance(model, keras.Model):
            raise InputError(f"--model: {spec} must return a Keras model, not {model!r}.")
        if not model.built:
            model(tf.zeros([1, *shape]))
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        theirs = [
            f
            for f in frames
            if not any(s in f.filename for s in ("site-packages", "<frozen", __file__))
        ]
        place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise InputError(
            f"--model: {spec}, called with ({shape}, {classes}), failed{place}: "
            f"{type(error).__name__}: {one_line(error)}"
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
