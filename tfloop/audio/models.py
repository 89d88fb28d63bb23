"""Builds the built-in models from one window's shape and the number of classes.

All of them output logits. A Keras layer draws its seed when it is constructed, so a seeded run
depends on the order in which the layers are constructed here, which is not always that of use.
"""

from collections.abc import Sequence

import keras
from keras import KerasTensor, layers

from tfloop.audio.augment import SpecAugment
from tfloop.audio.frontend import LogMel
from tfloop.audio.layers import AttentionPooling, FusedBatchNormalization
from tfloop.audio.texture import ModulationSpectrum, SpectralRoughness
from tfloop.audio.waveforms import next_power_of_two
from tfloop.errors import InputError

# With Keras's 0.99, batch statistics need hundreds of steps before validation means anything.
_MOMENTUM = 0.9
_SHORTEST_HOP_SECONDS = 0.010
_LEAST_HOPS_IN_A_FRAME = 1.2
# The second spectrogram of `ambient_model` has few bands and many frames.
_LEVEL_BANDS = 16
_LEVEL_FRAMES = 512
_LEVEL_HOP_SECONDS = 0.005


def small_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    sample_rate: int | None = None,
    spec_augment: bool = True,
) -> keras.Model:
    """Builds a small, fast convolutional classifier for short sounds, such as words.

    Args:
        input_shape: The shape of one window: `(samples,)` for waveforms, or `(frames, bins)` for
            spectrograms.
        num_classes: The number of logits that the model gives.
        sample_rate: The sample rate in Hz. It is needed for waveforms only.
        spec_augment: Whether random stretches of the spectrogram are masked in training.

    Returns:
        A model from a batch of windows to float32 logits.
    """
    inputs = keras.Input(input_shape)
    mels = 40 if (sample_rate or 0) < 16_000 else 64
    x = _to_spectrogram_image(inputs, sample_rate, spec_augment, mels=mels, most_frames=128)
    x = _apply_small_stem(x)
    # From here on a filter spans all bins, since what a sound is depends on its frequencies.
    _, frames, bins, channels = x.shape
    x = layers.Reshape((frames, 1, bins * channels))(x)
    x = layers.Dropout(0.1)(x)
    x = _apply_convolution(x, 128, size=(3, 1))
    x = _apply_convolution(x, 128, size=(3, 1))
    x = layers.Reshape((frames, 128))(x)
    x = _mean_and_max_over_frames(x)
    logits = _apply_output_layer(x, num_classes, dropout=0.3)
    return keras.Model(inputs, logits, name="small_cnn")


def scene_cnn(
    input_shape: Sequence[int], num_classes: int, *, sample_rate: int | None, spec_augment: bool
) -> keras.Model:
    """Builds a small convolutional classifier for windows of some seconds, such as street sounds.

    The arguments are those of `small_cnn`.
    """
    inputs = keras.Input(input_shape)
    x = _to_spectrogram_image(inputs, sample_rate, spec_augment, mels=64, most_frames=128)
    x = _apply_small_stem(x)
    x = _apply_convolution(x, 128)
    x = _mean_over_bins(x)  # Unlike speech, such a sound is much the same at any pitch.
    x = _mean_and_max_over_frames(x)
    logits = _apply_output_layer(x, num_classes, dropout=0.3)
    return keras.Model(inputs, logits, name="scene_cnn")


def ambient_model(
    input_shape: Sequence[int], num_classes: int, *, sample_rate: int | None, spec_augment: bool
) -> keras.Model:
    """Builds a classifier for windows of some seconds, which needs few recordings to learn from.

    Its last layer gets the output of four convolutions, and statistics of the sound's texture. The
    arguments are those of `small_cnn`.
    """
    inputs = keras.Input(input_shape)
    spectrograms = _to_spectrogram(inputs, sample_rate, mels=64, most_frames=128)
    x = _to_image(spectrograms, spec_augment)
    x = _max_pool_by_2(_apply_convolution(x, 24, size=5, strides=2))
    x = _max_pool_by_2(_apply_convolution(x, 48))
    x = _max_pool_by_2(_apply_convolution(x, 96))
    x = _apply_convolution(x, 128)
    x = _mean_and_max_over_frames(_mean_over_bins(x))
    texture = _texture_statistics(inputs, spectrograms, sample_rate)
    x = layers.Concatenate()([x, texture])
    logits = _apply_output_layer(x, num_classes, dropout=0.3)
    return keras.Model(inputs, logits, name="ambient")


def large_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    sample_rate: int | None = None,
    spec_augment: bool = True,
) -> keras.Model:
    """Builds a classifier for GPUs, with eight 3×3 convolutions of up to 512 channels.

    Args:
        input_shape: The shape of one window: `(samples,)` for waveforms, or `(frames, bins)` for
            spectrograms.
        num_classes: The number of logits that the model gives.
        sample_rate: The sample rate in Hz. It is needed for waveforms only.
        spec_augment: Whether random stretches of the spectrogram are masked in training.

    Returns:
        A model from a batch of windows to float32 logits.
    """
    inputs = keras.Input(input_shape)
    x = _to_spectrogram_image(inputs, sample_rate, spec_augment, mels=64, most_frames=1024)
    for channels in (64, 128, 256, 512):
        dropout = layers.Dropout(0.2)
        x = _apply_convolution(x, channels)
        x = _apply_convolution(x, channels)
        x = _max_pool_by_2(x)
        x = dropout(x)
    x = _mean_over_bins(x)
    x = _mean_and_max_over_frames(x)
    hidden = layers.Dense(512, activation="relu")
    x = layers.Dropout(0.3)(x)
    x = hidden(x)
    logits = _apply_output_layer(x, num_classes, dropout=0.3)
    return keras.Model(inputs, logits, name="large_cnn")


def attention_model(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """Builds a classifier for sequences of embeddings, such as AudioSet's.

    Between two dense layers, it pools over the frames both by attention and by the maximum.

    Args:
        input_shape: The shape of one window: `(frames, width)`.
        num_classes: The number of logits that the model gives.

    Returns:
        A model from a batch of windows to float32 logits.

    Raises:
        InputError: If a window does not have two axes.
    """
    if len(input_shape) != 2:
        raise InputError("The attention model is for frames of embeddings. Use --model=small.")
    inputs = keras.Input(input_shape)
    x = _normalize(inputs)
    x = layers.Dropout(0.25)(x)
    x = layers.Dense(768, activation="gelu")(x)
    attended = AttentionPooling(heads=4)(x)
    maxima = layers.GlobalMaxPooling1D()(x)
    x = layers.Concatenate()([attended, maxima])
    hidden = layers.Dense(1024, activation="gelu")
    x = layers.Dropout(0.5)(x)
    x = hidden(x)
    logits = _apply_output_layer(x, num_classes, dropout=0.5)
    return keras.Model(inputs, logits, name="attention")


def linear_head(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """Builds a linear classifier with dropout, for standardized embeddings or frames of them."""
    logits = layers.Dense(num_classes, kernel_initializer="zeros", dtype="float32", name="logits")
    dropout = layers.Dropout(0.3, dtype="float32")
    return keras.Sequential([keras.Input(input_shape), dropout, logits], name="linear")


def build_head(input_shape: Sequence[int], classifier: keras.Model) -> keras.Model:
    """Builds a backbone's head: a layer that standardizes embeddings, and then the classifier.

    That layer is named "standardized". It is not trained, so the caller must set its statistics.
    """
    standardize = layers.BatchNormalization(
        center=False,
        scale=False,
        epsilon=1e-12,
        trainable=False,
        dtype="float32",
        name="standardized",
    )
    embeddings = keras.Input(input_shape)
    logits = classifier(standardize(embeddings))
    return keras.Model(embeddings, logits, name="head")


def join_backbone_and_head(window: int, backbone: keras.Layer, head: keras.Model) -> keras.Model:
    """Builds the model that runs a backbone and then its head on waveforms of `window` samples."""
    waveforms = keras.Input([window])
    logits = head(backbone(waveforms))
    return keras.Model(waveforms, logits, name="on_backbone")


def _to_spectrogram_image(
    inputs: KerasTensor, sample_rate: int | None, spec_augment: bool, *, mels: int, most_frames: int
) -> KerasTensor:
    """Turns waveforms or spectrograms into normalized images (batch, frames, bins, 1).

    `mels` (the number of mel bands) and `most_frames` (the limit on a window's frames) apply to
    waveforms only. Waveforms without a `sample_rate` raise an InputError.
    """
    return _to_image(_to_spectrogram(inputs, sample_rate, mels, most_frames), spec_augment)


def _to_spectrogram(
    inputs: KerasTensor, sample_rate: int | None, mels: int, most_frames: int
) -> KerasTensor:
    """Returns the log-mel spectrograms of waveforms, and stored spectrograms as they are."""
    if len(inputs.shape) != 2:
        return inputs
    if not sample_rate:
        raise InputError("A model of waveforms needs their sample_rate.")
    return _apply_log_mel(inputs, sample_rate, mels, most_frames)


def _to_image(spectrograms: KerasTensor, spec_augment: bool) -> KerasTensor:
    """Normalizes spectrograms, masks them in training if asked to, and adds an axis of channels."""
    x = _normalize(spectrograms)
    if spec_augment:
        x = SpecAugment()(x)
    return layers.Reshape((*x.shape[1:], 1))(x)


def _texture_statistics(
    inputs: KerasTensor, spectrograms: KerasTensor, sample_rate: int | None
) -> KerasTensor:
    """Returns each window's mean spectrum, roughness and modulation spectrum, normalized."""
    levels = spectrograms
    if sample_rate and len(inputs.shape) == 2:
        # Engines and hammers swing faster than the spectrogram's frames follow each other.
        levels = _apply_log_mel(
            inputs, sample_rate, _LEVEL_BANDS, _LEVEL_FRAMES, _LEVEL_HOP_SECONDS
        )
    statistics = [
        layers.GlobalAveragePooling1D(dtype="float32")(spectrograms),
        SpectralRoughness()(spectrograms),
        ModulationSpectrum()(levels),
    ]
    return _normalize(layers.Concatenate(dtype="float32")(statistics))


def _apply_log_mel(
    waveforms: KerasTensor,
    sample_rate: int,
    mels: int,
    most_frames: int,
    shortest_hop_seconds: float = _SHORTEST_HOP_SECONDS,
) -> KerasTensor:
    """Applies a `LogMel` whose hop is long enough that a window has `most_frames` at most."""
    # Longer windows get longer hops, so that the cost of a window stays bounded.
    window_seconds = waveforms.shape[1] / sample_rate
    hop_seconds = max(shortest_hop_seconds, window_seconds / most_frames)
    least_frame_seconds = max(2 * shortest_hop_seconds, _LEAST_HOPS_IN_A_FRAME * hop_seconds)
    frame_length = next_power_of_two(round(least_frame_seconds * sample_rate))
    front_end = LogMel(
        sample_rate, mels=mels, frame_seconds=frame_length / sample_rate, hop_seconds=hop_seconds
    )
    return front_end(waveforms)


def _normalize(x: KerasTensor) -> KerasTensor:
    """Gives each bin a mean of 0 and a variance of 1, by batch statistics."""
    # Stored features may have any scale, even one beyond float16.
    normalization = layers.BatchNormalization(
        momentum=_MOMENTUM, center=False, scale=False, dtype="float32"
    )
    return normalization(x)


def _apply_small_stem(x: KerasTensor) -> KerasTensor:
    """Applies three convolutions and two poolings, leaving 64 channels and 1/8 of each axis."""
    x = _apply_convolution(x, 16, size=5, strides=2)
    x = _apply_convolution(x, 32)
    x = _max_pool_by_2(x)
    x = _apply_convolution(x, 64)
    return _max_pool_by_2(x)


def _apply_convolution(
    x: KerasTensor, channels: int, size: int | tuple[int, int] = 3, strides: int = 1
) -> KerasTensor:
    """Applies a convolution, a batch normalization and a ReLU."""
    x = layers.Conv2D(channels, size, strides=strides, padding="same", use_bias=False)(x)
    x = FusedBatchNormalization(momentum=_MOMENTUM)(x)
    return layers.ReLU()(x)


def _max_pool_by_2(x: KerasTensor) -> KerasTensor:
    """Halves the numbers of frames and of bins, by max pooling."""
    return layers.MaxPooling2D(2, padding="same")(x)


def _mean_over_bins(x: KerasTensor) -> KerasTensor:
    """Averages (batch, frames, bins, channels) to (batch, frames, channels)."""
    _, frames, bins, channels = x.shape
    x = layers.AveragePooling2D((1, bins))(x)
    return layers.Reshape((frames, channels))(x)


def _mean_and_max_over_frames(x: KerasTensor) -> KerasTensor:
    """Pools (batch, frames, channels) to each channel's mean and maximum, side by side."""
    means = layers.GlobalAveragePooling1D()(x)
    maxima = layers.GlobalMaxPooling1D()(x)
    return layers.Concatenate()([means, maxima])


def _apply_output_layer(x: KerasTensor, num_classes: int, dropout: float) -> KerasTensor:
    """Applies dropout at the rate `dropout`, and then the last layer, which computes in float32."""
    last_layer = layers.Dense(num_classes, dtype="float32", name="logits")
    x = layers.Dropout(dropout)(x)
    return last_layer(x)
