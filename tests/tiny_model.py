"""Models for `--model` that are quick to trace."""

import keras

from tfloop import audio


def build(input_shape, num_classes):
    """With every kind of state that a checkpoint must hold."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            audio.LogMel(4000, mels=8),
            keras.layers.BatchNormalization(momentum=0.5),
            audio.SpecAugment(),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(num_classes),
        ]
    )


def stateless(input_shape, num_classes):
    layers = [audio.LogMel(4000, mels=8), keras.layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Dense(num_classes)])


def softmax(input_shape, num_classes):
    return keras.Sequential([stateless(input_shape, num_classes), keras.layers.Softmax()])


def too_wide(input_shape, num_classes):
    return stateless(input_shape, num_classes + 1)


def broken(input_shape, num_classes):
    return 1 / 0


def other_window(input_shape, num_classes):
    return stateless((640,), num_classes)


def fewer_mels(input_shape, num_classes):
    layers = [audio.LogMel(4000, mels=6), keras.layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Dense(num_classes)])


def branching(input_shape, num_classes):
    branch = keras.layers.Lambda(lambda x: x if x[0, 0] > 0 else -x, output_shape=input_shape)
    return keras.Sequential([keras.Input(input_shape), branch, keras.layers.Dense(num_classes)])


def recurrent(input_shape, num_classes):
    layers = [audio.LogMel(4000, mels=8), keras.layers.Bidirectional(keras.layers.LSTM(2))]
    return keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Dense(num_classes)])


def linear(input_shape, num_classes):
    layers = [keras.layers.Flatten(), keras.layers.Dense(num_classes, kernel_initializer="zeros")]
    return keras.Sequential([keras.Input(input_shape), *layers])


def mostly_frozen(input_shape, num_classes):
    layers = [stateless(input_shape, 8), keras.layers.Dense(9000, trainable=False)]
    return keras.Sequential([*layers, keras.layers.Dense(num_classes)])
