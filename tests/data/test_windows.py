"""One rule lays out the windows of validation and of export, and their starts reach the labels."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfloop
from tfloop.audio.serving import serving_module
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import opening, windows
from tfloop.data.clips.clips import RecordClips
from tfloop.data.clips.embedded import EmbeddedClips
from tfloop.data.records.schema import Schema
from tfloop.data.settings import DataSettings
from tfloop.data.spec import DataSpec

WINDOW = 6
# By a clip's length, where its windows start.
COVERING_STARTS = {1: [-3], 3: [-2], 5: [-1], 6: [0], 7: [0, 1], 9: [0, 3], 13: [0, 3, 6, 7]}
CENTRE_STARTS = {1: [-3], 3: [-2], 5: [-1], 6: [0], 7: [0], 9: [1], 13: [3]}


def spec_of(pooling, bins=None):
    schema = Schema("spectrogram" if bins else "waveform", "audio", "float_list", bins=bins)
    return DataSpec(schema, None, WINDOW, pooling)


def plain_window(clip, start):
    if clip.ndim > 1:
        return np.resize(clip[max(start, 0) :], (WINDOW, clip.shape[1]))
    return np.pad(clip, WINDOW)[WINDOW + start :][:WINDOW]


@pytest.mark.parametrize(
    ("pooling", "every", "expected"),
    [
        ("mean", False, COVERING_STARTS),
        ("center", False, CENTRE_STARTS),
        ("center", True, COVERING_STARTS),
    ],
)
def test_the_windows_that_cover_clips(pooling, every, expected):
    cover = windows.cover(np.array(list(expected)), spec_of(pooling), every)
    for number, starts in enumerate(expected.values()):
        assert cover.starts[cover.clips == number].tolist() == starts


@pytest.mark.parametrize(
    ("pooling", "bins"), [("mean", None), ("center", None), ("max", 2), ("center", 2)]
)
def test_the_serving_graph_takes_the_same_windows_in_litert_too(pooling, bins):
    spec = spec_of(pooling, bins)
    model = keras.Sequential([keras.Input(spec.input_shape), keras.layers.Flatten()])
    module = serving_module(model, tfloop.Task(), spec)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [module.serve.get_concrete_function()], module
    )
    lite = Interpreter(model_content=converter.convert()).get_signature_runner()
    pool = np.max if pooling == "max" else np.mean
    expected_starts = CENTRE_STARTS if pooling == "center" else COVERING_STARTS
    for length, starts in expected_starts.items():
        clip = np.random.default_rng(length).random((length, *spec.input_shape[1:]), np.float32)
        expected = pool([plain_window(clip, start).ravel() for start in starts], axis=0)
        (in_litert,) = lite(audio=clip[None]).values()
        np.testing.assert_allclose(module.serve(clip[None])[0], expected, atol=1e-6)
        np.testing.assert_allclose(in_litert[0], expected, atol=1e-6)


class TimedClips(RecordClips):
    """Clips whose labels change over time: each sample's label is its place in the clip, from 1."""

    label_shape = (WINDOW * 4, 1)

    def window_labels(self, clips, starts, dtype):
        places = starts[:, None] + np.arange(WINDOW * 4)
        inside = (places >= 0) & (places < self.lengths[clips, None])
        return np.where(inside, places + 1, 0)[..., None].astype(dtype)


def timed_clips(path, audio_format):
    """Each sample tells its place, but the first 60 of a clip are silent."""
    records = []
    for length in (10, 24, 90, 101, 120, 130):
        samples = np.arange(1, length + 1) * (np.arange(length) >= 60)
        records.append(support.example(audio=samples.astype(audio_format).tobytes(), label=[0, 1]))
    settings = DataSettings(
        audio_key="audio",
        task="multilabel",
        audio_format=audio_format,
        sample_rate=WINDOW * 4,
        window_seconds=1,
    )
    paths = [support.write_records(path, records)]
    clips = opening.open_and_infer(paths, settings, opening.Part(), labelled=True, quiet=True)
    return TimedClips(clips.index, clips.spec, clips.records, clips.labels)


@pytest.mark.parametrize("audio_format", ["float32", "float64"], ids=["direct", "decoded"])
@pytest.mark.parametrize(("use", "seed"), [("train", 0), ("train", 1), ("evaluate", None)])
def test_labels_are_asked_for_where_the_windows_were_cut(use, seed, audio_format, tmp_path):
    clips = timed_clips(tmp_path / "a", audio_format)
    batch = support.loader(ClipSource(clips), use, seed=seed).load(0)
    places = batch.y[..., 0]
    assert batch.x.any()
    np.testing.assert_array_equal(batch.x, places * (places > 60))


def test_the_starts_of_embedded_windows_reach_the_labels_too(tmp_path):
    clips = timed_clips(tmp_path / "a", "float32")
    cover = windows.cover(clips.lengths, clips.spec)
    starts_and_peaks = np.stack([cover.starts, np.ones(len(cover.starts))], axis=1)
    embedded = EmbeddedClips(clips, np.arange(len(clips)), cover.clips, [starts_and_peaks])
    batch = support.loader(ClipSource(embedded), "train", seed=0).load(0)
    np.testing.assert_array_equal(batch.y[:, 0, 0], np.maximum(batch.x[:, 0] + 1, 0))
    assert batch.x.max() > 0
