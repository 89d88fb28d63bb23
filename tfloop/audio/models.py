"""The built-in models, from one window's shape and the number of classes. They give logits."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from tfloop.audio.augment import SpecAugment
from tfloop.audio.frontend import LogMel
from tfloop.audio.layers import AttentionPooling, FusedBatchNormalization
from tfloop.errors import InputError

# Keras's 0.99 needs hundreds of steps before validation means anything.
_MOMENTUM = 0.9


def small_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    sample_rate: int | None = None,
    spec_augment: bool = True,
) -> keras.Model:
    """A small, fast model for spectrograms (frames, bins), or waveforms at `sample_rate`.

    Args:
        input_shape: One window: (samples,) or (frames, bins).
        num_classes: How many logits it gives.
        sample_rate: In Hz; needed for waveforms.
        spec_augment: Whether it masks stretches of the spectrogram in training.
    """
    inputs = keras.Input(input_shape)
    mels = 40 if (sample_rate or 0) < 16_000 else 64
    x = _image(_spectrogram(inputs, sample_rate, spec_augment, mels, most_frames=128))
    x = _convolution(x, 16, size=5, strides=2)
    x = _halved(_convolution(x, 32))
    x = _halved(_convolution(x, 64))
    # From here on a filter spans all bins, since what a sound is depends on where it lies.
    x = layers.Reshape((x.shape[1], 1, x.shape[2] * x.shape[3]))(x)
    x = _convolution(layers.Dropout(0.1)(x), 128, size=(3, 1))
    x = _convolution(x, 128, size=(3, 1))
    return _classifier(
        inputs, _pooled(layers.Reshape((x.shape[1], 128))(x)), num_classes, 0.3, "small_cnn"
    )


def scene_cnn(
    input_shape: Sequence[int], num_classes: int, *, sample_rate: int | None, spec_augment: bool
) -> keras.Model:
    """For windows of some seconds. Unlike a word, such a sound is much the same at any pitch."""
    inputs = keras.Input(input_shape)
    x = _image(_spectrogram(inputs, sample_rate, spec_augment, 64, most_frames=128))
    x = _convolution(x, 16, size=5, strides=2)
    x = _halved(_convolution(x, 32))
    x = _halved(_convolution(x, 64))
    x = _over_bins(_convolution(x, 128))
    return _classifier(inputs, _pooled(x), num_classes, 0.3, "scene_cnn")


def large_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    sample_rate: int | None = None,
    spec_augment: bool = True,
) -> keras.Model:
    """Eight 3×3 convolutions of up to 512 channels, for GPUs.

    Args:
        input_shape: One window: (samples,) or (frames, bins).
        num_classes: How many logits it gives.
        sample_rate: In Hz; needed for waveforms.
        spec_augment: Whether it masks stretches of the spectrogram in training.
    """
    inputs = keras.Input(input_shape)
    x = _image(_spectrogram(inputs, sample_rate, spec_augment, 64, most_frames=1024))
    for channels in (64, 128, 256, 512):
        x = layers.Dropout(0.2)(_halved(_convolution(_convolution(x, channels), channels)))
    x = _over_bins(x)
    x = layers.Dense(512, activation="relu")(layers.Dropout(0.3)(_pooled(x)))
    return _classifier(inputs, x, num_classes, 0.3, "large_cnn")


def attention_model(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """For embeddings (frames, width): attention and max pooling between two dense layers.

    Args:
        input_shape: One window: (frames, width).
        num_classes: How many logits it gives.
    """
    if len(input_shape) != 2:
        raise InputError("The attention model is for frames of embeddings. Use --model=small.")
    inputs = keras.Input(input_shape)
    x = layers.Dropout(0.25)(_normalized(inputs))
    x = layers.Dense(768, activation="gelu")(x)
    x = layers.Concatenate()([AttentionPooling(heads=4)(x), layers.GlobalMaxPooling1D()(x)])
    x = layers.Dense(1024, activation="gelu")(layers.Dropout(0.5)(x))
    return _classifier(inputs, x, num_classes, 0.5, "attention")


def linear_head(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """A classifier for standardized embeddings (width,)."""
    logits = layers.Dense(num_classes, kernel_initializer="zeros", dtype="float32", name="logits")
    dropout = layers.Dropout(0.3, dtype="float32")
    return keras.Sequential([keras.Input(input_shape), dropout, logits], name="linear")


def head_of(width: int, classifier: keras.Model) -> keras.Model:
    """The classifier, after a fixed layer "standardized" whose statistics are yet to be set."""
    options = {"center": False, "scale": False, "epsilon": 1e-12, "trainable": False}
    standardized = layers.BatchNormalization(name="standardized", dtype="float32", **options)
    embeddings = keras.Input([width])
    return keras.Model(embeddings, classifier(standardized(embeddings)), name="head")


def joined(window: int, backbone: keras.Layer, head: keras.Model) -> keras.Model:
    waveforms = keras.Input([window])
    return keras.Model(waveforms, head(backbone(waveforms)), name="on_backbone")


def _spectrogram(x: Any, rate: int | None, augment: bool, mels: int, most_frames: int) -> Any:
    if len(x.shape) == 2:
        if not rate:
            raise InputError("A model of waveforms needs their sample_rate.")
        # Longer windows get longer hops, so that the cost of a window stays bounded.
        hop = max(0.010, x.shape[1] / rate / most_frames)
        frame = (1 << (round(max(0.020, 1.2 * hop) * rate) - 1).bit_length()) / rate
        x = LogMel(rate, mels=mels, frame_seconds=frame, hop_seconds=hop)(x)
    x = _normalized(x)
    return SpecAugment()(x) if augment else x


def _normalized(x: Any) -> Any:
    # Stored features may be anything, and beyond float16.
    return layers.BatchNormalization(
        momentum=_MOMENTUM, center=False, scale=False, dtype="float32"
    )(x)


def _image(x: Any) -> Any:
    return layers.Reshape((*x.shape[1:], 1))(x)


def _convolution(x: Any, channels: int, size: Any = 3, strides: int = 1) -> Any:
    x = layers.Conv2D(channels, size, strides=strides, padding="same", use_bias=False)(x)
    return layers.ReLU()(FusedBatchNormalization(momentum=_MOMENTUM)(x))


def _halved(x: Any) -> Any:
    return layers.MaxPooling2D(2, padding="same")(x)


def _over_bins(x: Any) -> Any:
    return layers.Reshape((x.shape[1], x.shape[3]))(layers.AveragePooling2D((1, x.shape[2]))(x))


def _pooled(x: Any) -> Any:
    return layers.Concatenate()(
        [layers.GlobalAveragePooling1D()(x), layers.GlobalMaxPooling1D()(x)]
    )


def _classifier(inputs: Any, x: Any, classes: int, dropout: float, name: str) -> keras.Model:
    logits = layers.Dense(classes, dtype="float32", name="logits")(layers.Dropout(dropout)(x))
    return keras.Model(inputs, logits, name=name)
