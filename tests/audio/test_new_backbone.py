"""A new backbone takes one class, and one line in the table of model types."""

import json

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import tfloop
from tfloop.audio.backbones.checkpoint import CheckpointBackbone, weight_names_of
from tfloop.audio.backbones.model_types import MODEL_TYPES
from tfloop.audio.waveforms import split_into_frames


@keras.saving.register_keras_serializable(package="tfloop")
class FrameEncoder(CheckpointBackbone):
    """Projects each frame of samples, and averages over the frames."""

    title = "the frame encoder"
    prefixes = ("encoder.", "")

    def __init__(self, sizes, **keywords):
        super().__init__(sizes, **keywords)
        self.sample_rate = sizes["rate"]
        self.width = sizes["width"]
        self.shortest = sizes["frame"]
        self.projection = keras.layers.Dense(self.width, "relu", dtype=self.dtype_policy)
        self.projection.build((None, None, sizes["frame"]))
        self.finish_building()

    @staticmethod
    def read_sizes(config):
        return {
            "rate": config.preprocessor.get("sampling_rate", 16000),
            "frame": config.model["frame_size"],
            "width": config.model["hidden_size"],
        }

    def weight_names(self):
        yield from weight_names_of(self.projection, "projection")

    def embed(self, waveforms, training):
        frames = split_into_frames(waveforms, self.sizes["frame"], hop=self.sizes["frame"])
        return tf.reduce_mean(self.projection(frames), axis=1)


RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(3, 8)).astype("float32")  # PyTorch puts the outputs first.
BIAS = RANDOM.normal(size=3).astype("float32")


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setitem(MODEL_TYPES, "frame-encoder", FrameEncoder)
    config = {"model_type": "frame-encoder", "frame_size": 8, "hidden_size": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {"encoder.projection.weight": WEIGHT, "encoder.projection.bias": BIAS}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def test_it_loads_embeds_and_survives_saving(checkpoint):
    waveforms = RANDOM.normal(size=(2, 40)).astype("float32")
    expected = np.maximum(waveforms.reshape(2, 5, 8) @ WEIGHT.T + BIAS, 0).mean(axis=1)
    backbone = tfloop.audio.pretrained(checkpoint)
    keras.Sequential([keras.Input([None]), backbone]).save(checkpoint / "a.keras")
    for layer in (backbone, keras.saving.load_model(checkpoint / "a.keras")):
        np.testing.assert_allclose(layer(waveforms), expected, atol=1e-5)


def test_messages_know_it(checkpoint):
    with pytest.raises(tfloop.InputError, match="at least 8 samples"):
        tfloop.audio.pretrained(checkpoint)(np.zeros((1, 7), "float32"))
    (checkpoint / "config.json").write_text('{"model_type": "other"}')
    with pytest.raises(tfloop.InputError, match=r"reads Whisper, .* and the frame encoder;"):
        tfloop.audio.pretrained(checkpoint)
