"""Exports for devices: in int8, for each window, and over a live stream."""

import csv
import json
import re
import runpy
import shutil
import subprocess
import sys
import types

import keras
import numpy as np
import pytest
import soundfile
import soundscapes
import soxr
import support
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from support import RATE, example, job, wav_bytes, write_records

import tfloop
from tfloop import InputError, Run
from tfloop.experiment.inference import int8_graph

QUIET = {"verbose": 0, "tensorboard": False, "jit_compile": False}
SCRIPT = support.ROOT / "examples" / "stream_events.py"
STREAM = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def ops_of(content):
    """Returns the name of each op, with the type of its first input."""
    lite = Interpreter(model_content=content)
    dtypes = {tensor["index"]: tensor["dtype"] for tensor in lite.get_tensor_details()}
    return [(op["op_name"], dtypes[op["inputs"][0]]) for op in lite._get_ops_details()]


def types_of(name, content):
    return [dtype for op, dtype in ops_of(content) if op == name]


def scores_of(path, batch):
    (scores,) = Interpreter(str(path)).get_signature_runner()(audio=batch).values()
    return scores


def read(path):
    return soundfile.read(path, dtype="float32")[0]


def metadata_of(path):
    return json.loads(path.with_name(f"{path.name}.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beeps")
    soundscapes.write(folder, {"train": [20, 20], "valid": [15], "test": [12.345]})
    samples = read(folder / "test0.wav")
    (folder / "short.wav").write_bytes(wav_bytes(samples[RATE : RATE + 701]))
    return folder


@pytest.fixture(scope="module")
def classifier(folder):
    """A user's model of clips. Its pooling would look at the centre of a recording alone."""
    config = tfloop.prepare_data(
        manifest=folder / "events.csv", output_dir=folder / "clips", verbose=0
    )
    flags = {"window_seconds": 0.30025, "pooling": "center", "learning_rate": 0.2, "epochs": 4}
    model = soundscapes.tiny_classifier
    return Run.train(
        flagfile=config, model_dir=folder / "classifier", model=model, batch_size=8, **flags | QUIET
    )


@pytest.fixture(scope="module")
def per_window(folder, classifier):
    return classifier.export(folder / "windows.tflite", per_window=True)


@pytest.fixture(scope="module")
def detector(folder):
    flags = {"window_seconds": 1, "learning_rate": 0.2, "epochs": 1, "steps_per_epoch": 60}
    config = soundscapes.prepare(folder)
    model = soundscapes.tiny_detector
    return Run.train(flagfile=config, model_dir=folder / "detector", model=model, **flags | QUIET)


def test_per_window_gives_the_rows_of_predict_and_their_places(folder, classifier, per_window):
    expected = classifier.predict(folder / "test0.wav", per_window=True)
    samples = read(folder / "test0.wav")
    batch = np.stack([samples[::-1], samples])
    saved = tf.saved_model.load(str(classifier.export(folder / "saved", per_window=True)))
    np.testing.assert_allclose(saved.serve(batch)[1], expected.scores, atol=1e-4)
    np.testing.assert_allclose(scores_of(per_window, batch)[1], expected.scores, atol=1e-4)

    metadata = metadata_of(per_window)
    assert (metadata["window_length"], metadata["hop_length"]) == (1201, 600)
    assert "pooling" not in metadata
    last_start = len(samples) / RATE - metadata["window_seconds"]
    starts = np.minimum(np.arange(len(expected.scores)) * metadata["hop_seconds"], last_start)
    np.testing.assert_allclose(starts, expected.spans[:, 0], atol=1e-6)


def assert_same_events(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(sorted(found), sorted(event[1:] for event in expected)):
        assert ours[:3] == pytest.approx(theirs[:3], abs=1e-5)
        assert ours[3] == pytest.approx(theirs[3], abs=1e-4)


def assert_streams_like_predict(run, path, folder):
    export = STREAM.Export(str(path))
    for name, least_events in (("test0.wav", 6), ("short.wav", 0)):
        expected = run.detect(folder / name)
        assert len(expected) >= least_events
        samples = read(folder / name)
        for cut_count in (0, 7, 300):
            cuts = np.sort(np.random.default_rng(0).integers(len(samples), size=cut_count))
            found = STREAM.find_events(export, np.split(samples, cuts))
            assert_same_events(list(found), expected)


def test_a_stream_has_the_events_of_predict_for_a_classifier(folder, classifier, per_window):
    assert_streams_like_predict(classifier, per_window, folder)


def test_a_stream_has_the_events_of_predict_for_a_detector(folder, detector):
    path = detector.model_dir / "best" / "thresholds.json"
    stored = json.loads(path.read_text())
    # One class is smoothed and joined across pauses, and the other loses its short events.
    stored["decoding"].update(
        smoothing_seconds=[0.3, 0], max_gap_seconds=[1.0, 0], min_event_seconds=[0, 0.5]
    )
    path.write_text(json.dumps(stored))
    run = Run(detector.model_dir)
    assert_streams_like_predict(run, run.export(folder / "frames.tflite", per_window=True), folder)


def test_the_example_reads_a_pipe_without_tensorflow(folder, classifier, per_window):
    samples, _ = soundfile.read(folder / "test0.wav", dtype="int16")
    command = [sys.executable, "-X", "importtime", SCRIPT, per_window]
    done = subprocess.run(command, input=samples.tobytes(), capture_output=True, check=True)
    assert not re.search(rb"\| +(tensorflow|tfloop)\b", done.stderr)
    _, *rows = csv.reader(done.stdout.decode().splitlines())
    found = [(float(start), float(end), label, float(score)) for start, end, label, score in rows]
    assert_same_events(found, classifier.detect(folder / "test0.wav"))


def test_int8_rounds_the_layers_but_not_the_front_end(folder, classifier, per_window, caplog):
    path = folder / "int8.tflite"
    flags = [f"--model_dir={classifier.model_dir}", f"--output={path}", "--per_window"]
    said = job("export", *flags, "--quantize=int8")
    assert f"{path.stat().st_size:,} bytes" in said and "scores moved by up to 0.0" in said
    assert "Quantizing moved" not in caplog.text
    assert types_of("FULLY_CONNECTED", path.read_bytes()) == [np.float32, np.int8]
    assert metadata_of(path) == {**metadata_of(per_window), "quantize": "int8"}
    batch = read(folder / "test0.wav")[None]
    np.testing.assert_allclose(scores_of(path, batch), scores_of(per_window, batch), atol=0.05)


def test_unfit_calibration_clips_give_a_warning(folder, detector, tmp_path, caplog):
    soundfile.write(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 1e-3, 9000), 8000)
    detector.export(tmp_path / "a.tflite", quantize="int8", calibration_files=tmp_path)
    assert "Quantizing moved a score by more than 0.1" in caplog.text
    caplog.clear()
    path = detector.export(tmp_path / "a.tflite", quantize="int8")
    assert "Quantizing moved" not in caplog.text
    expected = detector.predict(folder / "test0.wav", per_window=True).scores
    np.testing.assert_allclose(
        scores_of(path, read(folder / "test0.wav")[None])[0], expected, atol=0.1
    )


@pytest.mark.slow
def test_stored_features_are_quantized_and_lost_training_data_is_named(tmp_path):
    frames = np.random.default_rng(0).normal(size=(24, 6, 4)).astype("float32")
    rows = [example(audio=clip.ravel(), label=i % 2) for i, clip in enumerate(frames)]
    records = write_records(tmp_path / "a.tfrecord", rows)

    def build(input_shape, num_classes):
        return keras.Sequential(
            [keras.Input(input_shape), layers.Flatten(), layers.Dense(num_classes)]
        )

    files = {"train_files": records, "valid_files": records, "model_dir": tmp_path / "run"}
    run = Run.train(model=build, feature_shape=(-1, 4), epochs=1, **files | QUIET)
    moved = shutil.move(records, tmp_path / "moved.tfrecord")
    with pytest.raises(InputError, match=r"matches no file.*--calibration_files"):
        run.export(tmp_path / "a.tflite", quantize="int8")
    path = run.export(tmp_path / "a.tflite", quantize="int8", calibration_files=moved)
    assert types_of("FULLY_CONNECTED", path.read_bytes()) == [np.int8]
    np.testing.assert_allclose(scores_of(path, frames), run.predict(moved).scores, atol=0.03)


@pytest.mark.parametrize(
    "output, flags, message",
    [
        ("saved", {"quantize": "int8"}, "is for LiteRT, not for a SavedModel"),
        ("a.keras", {"per_window": True}, "takes single windows"),
        ("a.tflite", {"calibration_files": "silence.wav"}, "is for --quantize"),
        ("a.tflite", {"quantize": "int8", "calibration_files": "silence.wav"}, "only silence"),
        ("a.tflite", {"quantize": "int8", "calibration_files": "no.wav"}, "--calibration_files"),
    ],
)
def test_refusals_write_nothing(classifier, tmp_path, monkeypatch, output, flags, message):
    monkeypatch.chdir(tmp_path)
    soundfile.write("silence.wav", np.zeros(RATE), RATE)
    with pytest.raises(InputError, match=message):
        classifier.export(output, **flags)
    assert [path.name for path in tmp_path.iterdir()] == ["silence.wav"]


def converted(function):
    traced = tf.function(function).get_concrete_function(tf.TensorSpec([None, 64]))
    return tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()


def test_a_front_end_of_plain_matrices_stays_exact():
    """Whisper's is such a one in LiteRT, where it has no FFT."""
    random = np.random.default_rng(0)
    cosines = np.fft.rfft(np.eye(64)).real.astype("float32")
    bands = np.repeat(np.eye(11), 3, axis=0).astype("float32") * random.random((33, 1), "float32")
    kernel = random.normal(size=(11, 5)).astype("float32")
    windows = random.normal(size=(9, 64)).astype("float32")

    def front_end(audio):
        return tf.math.log(tf.square(audio @ cosines) @ bands)

    content = int8_graph.quantize(converted(lambda audio: front_end(audio) @ kernel), windows)
    assert types_of("FULLY_CONNECTED", content) == [np.float32, np.float32, np.int8]
    assert cosines.T.tobytes() in content and bands.T.tobytes() in content
    with pytest.raises(InputError, match="no dense or convolutional layer"):
        int8_graph.quantize(converted(front_end), windows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [{"model": "small"}, {"model": "ambient"}, {"backbone": support.PRETRAINED / "whisper"}],
    ids=["small", "ambient", "whisper"],
)
def test_built_in_models_and_backbones_keep_their_scores(model, tmp_path):
    records = support.tone_records(tmp_path / "a.tfrecord", 60)
    files = {"train_files": records, "valid_files": records, "model_dir": tmp_path / "run"}
    run = Run.train(epochs=4, batch_size=8, window_seconds=0.25, **model | files | QUIET)
    exact = run.export(tmp_path / "float.tflite")
    rounded = run.export(tmp_path / "int8.tflite", quantize="int8")
    random = np.random.default_rng(1)
    rate = metadata_of(exact)["sample_rate"]
    clips = [support.tone(i % 3, RATE, random) for i in range(9)]
    batch = np.stack([soxr.resample(clip, RATE, rate) for clip in clips])
    np.testing.assert_allclose(scores_of(rounded, batch), scores_of(exact, batch), atol=0.05)
    assert set(types_of("CONV_2D", rounded.read_bytes())) == {np.int8}
    assert set(types_of("SOFTMAX", rounded.read_bytes())) == {np.float32}
    if "model" in model:
        assert rounded.stat().st_size < 0.4 * exact.stat().st_size
