"""Builds the model that `--model` names, with fresh weights."""

import contextlib
import inspect
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfloop.audio import detector, models
from tfloop.audio.backbones.backbone import Backbone, backbone_of
from tfloop.audio.frames import FrameResampling
from tfloop.audio.frontend import LogMel
from tfloop.data.spec import DataSpec, unknown_rate_error
from tfloop.errors import InputError, log
from tfloop.experiment import user_code
from tfloop.experiment.user_code import ModelFunction
from tfloop.keras_internals.exact_inputs import keep_inputs_exact
from tfloop.keras_internals.layers import layers_of

_LIBRARIES = ("keras", "tensorflow", "tfloop")
_CNNS = {
    "small": models.small_cnn,
    "ambient": models.ambient_model,
    "scene": models.scene_cnn,
    "large": models.large_cnn,
}
_HEADS = {"linear": models.linear_head, "detector": detector.detector_head}


def whole_model(
    name: str, spec: DataSpec, *, spec_augment: bool, function: ModelFunction | None = None
) -> keras.Model:
    """Builds a model from windows to logits, with fresh weights.

    Args:
        name: The value of `--model`: a built-in model, or the user's `file.py:function`.
        spec: Describes the data, and so sets the input shape and the number of classes.
        spec_augment: Whether a built-in CNN masks its spectrograms in training.
        function: The user's model function, if it was given as an object. Otherwise it is imported
            by `name`.
    """
    shape = spec.input_shape
    num_classes = _num_classes(spec)
    if user_code.is_code(name):
        return with_frames_of(spec, _build_users_model(name, function, shape, num_classes))
    sample_rate = spec.schema.sample_rate
    if len(shape) == 1 and not sample_rate:
        raise unknown_rate_error(spec.schema)
    if spec.frame and sample_rate:
        return detector.detector_cnn(
            spec.window, spec.frame, num_classes, sample_rate=sample_rate, augment=spec_augment
        )
    if name == "attention":
        return models.attention_model(shape, num_classes)
    return _CNNS[name](shape, num_classes, sample_rate=sample_rate, spec_augment=spec_augment)


def with_frames_of(spec: DataSpec, model: keras.Model) -> keras.Model:
    """Returns a detector's model with as many frames as its labels have, and any other as it is.

    A `--model` function is not told the frames, so its own are interpolated if they differ.
    """
    return _resampled_to_labels(spec, model, spec.input_shape, input_frame=None)


def head(
    name: str, spec: DataSpec, backbone: Backbone, function: ModelFunction | None = None
) -> keras.Model:
    """Builds the head for a backbone: a model from embeddings to logits, with fresh weights.

    Args:
        name: The value of `--model`: "linear", "detector", or the user's `file.py:function`.
        spec: Describes the data, and so sets the number of classes.
        backbone: Sets the shape of the embeddings.
        function: The user's model function, if it was given as an object. Otherwise it is imported
            by `name`.
    """
    shape = backbone.embedding_shape
    if user_code.is_code(name):
        classifier = _build_users_model(name, function, shape, _num_classes(spec))
    else:
        classifier = _HEADS[name](shape, _num_classes(spec))
    return models.build_head(shape, _resampled_to_labels(spec, classifier, shape, backbone.frame))


def warn_of_other_rate(model: keras.Model, spec: DataSpec) -> None:
    """Warns if the model's front end is for another sample rate than the audio has.

    That happens easily, since a `--model` function is not told the rate.
    """
    backbone = backbone_of(model)
    if backbone:
        part = "backbone"
        rates = [backbone.sample_rate] if backbone.sample_rate else []
    else:
        part = "LogMel"
        rates = [layer.sample_rate for layer in layers_of(model) if isinstance(layer, LogMel)]
    audio_rate = spec.schema.sample_rate
    if rates and audio_rate is not None and audio_rate not in rates:
        log.warning(
            f"The model's {part} is for {min(rates)} Hz, but the audio is at {audio_rate} Hz. "
            f"Change the layer, or give --sample_rate={min(rates)}."
        )


def holds_users_code(model: keras.Model) -> bool:
    """Tells whether a model has a layer's class or a function that is not Keras's or tfloop's.

    Its config may not show that: a user's activation named `relu` is stored as Keras's own is.
    """
    for layer in layers_of(model):
        functions = [value for value in vars(layer).values() if inspect.isfunction(value)]
        for code in (type(layer), *functions):
            if (code.__module__ or "").partition(".")[0] not in _LIBRARIES:
                return True
    return False


@contextlib.contextmanager
def precision_policy(policy: str) -> Iterator[None]:
    """Sets Keras's global precision policy inside a `with` block, for the layers made there."""
    before = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(before)


def _resampled_to_labels(
    spec: DataSpec, model: keras.Model, input_shape: tuple[int, ...], input_frame: int | None
) -> keras.Model:
    """Does the work of `with_frames_of` for a model with inputs of any shape.

    If those are frames, `input_frame` is the samples between them, where that is known.
    """
    if not spec.frame:
        return model
    inputs = keras.Input(input_shape)
    outputs = model(inputs)
    shape: tuple[int | None, ...] = getattr(outputs, "shape", ())
    if len(shape) != 3 or shape[1] in (None, spec.frames):  # The task checks such outputs.
        return model
    step = None
    if input_frame and shape[1] == input_shape[0]:
        step = spec.frame / input_frame
    return keras.Model(inputs, FrameResampling(spec.frames, step)(outputs), name="in_frames")


def _num_classes(spec: DataSpec) -> int:
    assert spec.classes
    return len(spec.classes.names)


def _build_users_model(
    name: str, function: ModelFunction | None, shape: tuple[int, ...], num_classes: int
) -> keras.Model:
    """Calls the user's function, checks the model that it returns, and builds its weights."""
    with user_code.errors_explained("model", name, (shape, num_classes)):
        function = function or user_code.find("model", name)
        model = function(shape, num_classes)
        if not isinstance(model, keras.Model):
            raise InputError(f"--model: {name} must return a Keras model, not {model!r}.")
        _require_input_shape(name, model, shape)
        keep_inputs_exact(model)
        if not model.built:
            model(tf.zeros([1, *shape]))
    return model


def _require_input_shape(name: str, model: keras.Model, shape: tuple[int, ...]) -> None:
    """Raises InputError unless the model's input shape is `shape`, with or without a channel axis.

    Keras does not check this itself: a Sequential model takes any shape that its layers accept.
    """
    batch_shape = getattr(model, "input_shape", None)
    if not isinstance(batch_shape, tuple):
        return
    expected = tf.TensorShape(batch_shape[1:])
    with_channel = (*shape, 1)
    if not expected.is_compatible_with(shape) and not expected.is_compatible_with(with_channel):
        raise InputError(
            f"--model: {name} takes inputs of shape {batch_shape[1:]}, but a window is {shape}. "
            "Build on the input_shape that it is given, or set --window_seconds."
        )
