"""train, describe, evaluate, predict and export, from flags to files."""

import csv
import json
import shutil

import keras
import numpy as np
import pytest
import soundfile
import support
import tensorflow as tf
from sklearn import metrics as oracle
from support import RATE, example, job, rows_of, write_records

import tfloop
from tfloop import InputError

MODELS = support.ROOT / "tests" / "tiny_model.py"
NAMES = ["<b>low</b>", "=mid()", "high"]


def table(path):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    return header, rows


def scores(path):
    return np.array([row[1:] for row in table(path)[1]], float)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run of the default model, made by the real command, and audio files to score."""
    home = tmp_path_factory.mktemp("commands")
    for seed, name in enumerate(("train", "valid", "test")):
        support.tone_records(home / f"{name}.tfrecord", 30, seed)
    (home / "data.cfg").write_text(
        "--train_files=$FLAGFILE_DIR/train.tfrecord\n--valid_files=$FLAGFILE_DIR/valid.tfrecord\n"
        f"--class_names={','.join(NAMES)}\n--window_seconds=0.25\n--batch_size=8\n--nojit_compile\n"
    )
    done = support.python(
        "-m", "tfloop.train", "--flagfile=data.cfg", "--model_dir=run", "--epochs=8", cwd=home
    )
    (home / "log").write_text(done.stdout + done.stderr)
    (home / "audio").mkdir()
    random = np.random.default_rng(9)
    for label, samples in enumerate((301, 1000, 2750)):
        soundfile.write(
            home / "audio" / f"{label}.wav", support.tone(label, samples, random), RATE, "FLOAT"
        )
    return home


def train(home, folder, *flags, model="stateless"):
    return job(
        "train",
        f"--flagfile={home}/data.cfg",
        f"--model_dir={folder}",
        f"--model={MODELS}:{model}",
        "--epochs=1",
        *flags,
    )


def test_train_opens_with_a_summary_learns_and_fills_the_folder(home):
    log, run = (home / "log").read_text(), home / "run"
    assert log.startswith("Devices:  1 CPU replica") and "30 clips in 1 file" in log
    assert "'audio', waveforms at 4000 Hz" in log and "multiclass, 3 classes" in log
    assert rows_of(run)[-1]["val_accuracy"] > 0.9
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;low" in page and "<b>low" not in page
    assert tfloop.load_model(run).output_shape == (None, 3)


def test_a_finished_run_exits_at_once_and_other_settings_are_refused_by_name(home):
    command = ("-X", "importtime", "-m", "tfloop.train", "--flagfile=data.cfg", "--model_dir=run")
    again = support.python(*command, cwd=home)
    assert "is done, with 8 epoch" in again.stdout and " tensorflow" not in again.stderr
    refused = support.python(*command[2:], "--batch_size=4", "--seed=1", cwd=home, status=2).stderr
    assert "--batch_size was 8 and is now 4; --seed was 0 and is now 1" in refused


@pytest.mark.slow
def test_flags_cfg_repeats_the_run_and_more_epochs_continue_it(home, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train(home, first, "--mixup=0.3", "--class_weights=balanced", model="build")
    job("train", f"--flagfile={first}/flags.cfg", f"--model_dir={second}")
    support.assert_same_run(first, second)
    assert "schedule is laid over the new total" in train(home, first, "--epochs=2", model="build")
    assert [row["epoch"] for row in rows_of(first)] == [1, 2]
    with pytest.raises(InputError, match=r"training data \(train_files\) was 30 clips"):
        train(home, first, f"--train_files={home}/test.tfrecord", model="build")


@pytest.mark.parametrize(
    ("flags", "model", "message"),
    [
        (["--train_files=nothing/*"], "stateless", r"--train_files: nothing/\* matches no file"),
        (["--audio_key=sound"], "stateless", "no feature 'sound'"),
        (["--class_names=a,b"], "stateless", "label 2 is out of range"),
        ([], "softmax", "already ends in a softmax"),
        ([], "too_wide", r"output has shape \(None, 4\)"),
        ([], "broken", r"tiny_model\.py, line \d+: ZeroDivisionError"),
        ([], "other_window", r"takes inputs of shape \(640,\), but a window is \(1000,\)"),
        ([], "branching", r"cannot be traced at .*tiny_model\.py, line \d+"),
        ([], "biuld", "Did you mean 'build'"),
        (["--model=smal"], "", "Did you mean 'small'"),
        (["--monitor=val_accurracy", "--log_interval=1"], "stateless", "mean 'val_accuracy'"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(flags, model, message, home, tmp_path):
    with pytest.raises(InputError, match=message):
        train(home, tmp_path, *flags, model=model)
    assert not (tmp_path / "metrics.jsonl").exists() or not rows_of(tmp_path)


def test_a_model_that_ends_in_softmax_trains_and_predicts_with_the_flag(home, tmp_path):
    train(
        home,
        tmp_path,
        "--from_logits=false",
        "--optimizer=sgd",
        "--schedule=plateau",
        model="softmax",
    )
    job(
        "predict",
        f"--model_dir={tmp_path}",
        f"--files={home}/audio/1.wav",
        f"--output={tmp_path}/p.csv",
    )
    expected = tfloop.load_model(tmp_path)(soundfile.read(home / "audio" / "1.wav")[0][None])
    np.testing.assert_allclose(scores(tmp_path / "p.csv"), expected, atol=1e-6)


def test_divergence_is_a_failure(home, tmp_path):
    path = write_records(
        tmp_path / "nan", [example(audio=np.full(1000, np.nan), label=i % 3) for i in range(30)]
    )
    with pytest.raises(tfloop.RunError, match="diverged"):
        train(
            home,
            tmp_path / "run",
            f"--train_files={path}",
            "--valid_files=",
            f"--sample_rate={RATE}",
            "--batch_size=1",
        )


def test_init_from_keeps_all_but_the_last_layer(home, tmp_path):
    flags = [
        f"--train_files={home}/train.tfrecord",
        "--keep_labels=0,2",
        "--epochs=1",
        "--learning_rate=1e-9",
        "--nojit_compile",
    ]
    job("train", *flags, f"--init_from={home}/run", f"--model_dir={tmp_path}")
    old, new = (tfloop.load_model(folder).trainable_weights for folder in (home / "run", tmp_path))
    support.assert_same_weights(new[:-2], old[:-2], 1e-6)
    assert new[-1].shape == (2,)


def test_init_from_takes_the_window_and_refuses_what_does_not_fit(home, tmp_path):
    def frames(name, length, labels):
        records = [example(audio=np.ones((length, 8)) * i, label=v) for i, v in enumerate(labels)]
        path = write_records(tmp_path / f"{name}.tfrecord", records)
        return [f"--train_files={path}", "--feature_shape=8", f"--model_dir={tmp_path / name}"]

    quick, start = ["--epochs=1", "--nojit_compile"], f"--init_from={tmp_path}/first"
    job("train", *frames("first", 5, [0, 1, 2]), *quick)
    job("train", *frames("second", 3, "012"), *quick, start, "--learning_rate=1e-9")
    old, new = (tfloop.load_model(tmp_path / name) for name in ("first", "second"))
    assert new.input_shape == (None, 5, 8)
    support.assert_same_weights(new.trainable_weights, old.trainable_weights, 1e-6)
    with pytest.raises(InputError, match="takes waveforms, but the data is read as frames of 8"):
        job("train", *frames("third", 3, [0, 1, 2]), f"--init_from={home}/run")

    train(home, tmp_path / "eight")
    with pytest.raises(InputError, match=r"kernel is \(6, 3\), not \(8, 3\)"):
        train(home, tmp_path / "six", f"--init_from={tmp_path}/eight", model="fewer_mels")


def test_flags_that_are_left_out_stay_as_they_were(home, tmp_path):
    flags = ["--optimizer=sgd", "--seed=3", "--schedule=constant", "--keep_every_epochs=1"]
    train(home, tmp_path / "whole", *flags, "--epochs=2")
    train(home, tmp_path / "parts", *flags)
    job("train", f"--model_dir={tmp_path}/parts", "--epochs=2")
    support.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert (tmp_path / "parts" / "checkpoints" / "epoch-00002.npz").exists()


def test_a_finished_run_is_not_done_for_new_data_under_the_old_name(home, tmp_path):
    flag = f"--train_files={support.tone_records(tmp_path / 'a.tfrecord', 9)}"
    train(home, tmp_path / "run", flag)
    assert "is done" in train(home, tmp_path / "run", flag)
    support.tone_records(tmp_path / "a.tfrecord", 12)
    with pytest.raises(InputError, match="was 9 clips"):
        train(home, tmp_path / "run", flag)


def test_what_is_seldom_meant_is_warned_of(home, tmp_path, caplog):
    source = shutil.copy(MODELS, tmp_path / "mine.py")
    flags = [f"--model={source}:build", f"--train_files={home}/t*.tfrecord", "--momentum=0.5"]
    train(home, tmp_path / "run", *flags, "--sample_rate=8000")
    for text in ("--momentum does nothing", "another split", "LogMel is for 4000 Hz"):
        assert text in caplog.text
    predict = ("predict", f"--model_dir={tmp_path}/run", f"--files={home}/audio")
    job(*predict)
    assert "has changed" not in caplog.text
    source.write_text(source.read_text().replace("momentum=0.5", "momentum=0.5, epsilon=1.0"))
    job(*predict)
    assert "epsilon was 0.001 and is now 1.0" in caplog.text


def test_evaluate_says_when_it_scores_the_clips_that_it_tuned_on(home, tmp_path):
    flags = [f"--model_dir={home}/run", f"--report={tmp_path}/r.html", "--resamples=0"]
    for name, tuned in (("valid", True), ("test", False)):
        text = job("evaluate", *flags, f"--files={home}/{name}.tfrecord")
        assert ("optimistic" in text) == tuned
        assert ("thresholds were tuned" in (tmp_path / "r.html").read_text()) == tuned


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("evaluate", ["--files={home}/audio"], "but audio. python -m tfloop.prepare"),
        ("evaluate", ["--files={home}/test.tfrecord", "--per_class={home}"], "is a folder"),
        ("predict", ["--files={floats}"], "as float_list, but the training data as bytes_list"),
        ("export", ["--format=saved_model", "--output={home}/a.tflite"], "suffix of litert"),
    ],
)
def test_the_later_commands_name_the_cause(command, flags, message, home, tmp_path):
    floats = write_records(tmp_path / "floats", [example(audio=np.zeros(900), label=0)])
    flags = [flag.format(home=home, floats=floats) for flag in flags]
    with pytest.raises(InputError, match=message):
        job(command, f"--model_dir={home}/run", *flags)


def test_describe_keeps_splits_apart(tmp_path):
    for name in ("train_1", "train_2", "val/0", "test_1"):
        support.tone_records(tmp_path / f"{name}.tfrecord", 3)
    lines = job("describe", f"--files={tmp_path}").replace(f"{tmp_path}/", "").splitlines()
    assert {"--train_files=train_*", "--valid_files=val/0.tfrecord"} <= set(lines)
    assert lines[-1] == "# Left out, going by their names: test_1.tfrecord"


def test_describe_gives_flags_that_train(home, tmp_path):
    cut = tmp_path / "cut.tfrecord"
    cut.write_bytes((home / "test.tfrecord").read_bytes()[:-9])
    text = job("describe", f"--files={cut}")
    assert "29 clips" in text and "cut short" in text and "34.48%" in text
    (tmp_path / "described.cfg").write_text(text[text.index("--train_files") :])
    job(
        "train",
        f"--flagfile={tmp_path}/described.cfg",
        f"--model_dir={tmp_path}/run",
        f"--model={MODELS}:stateless",
        "--epochs=1",
        "--nojit_compile",
    )
    assert [rows_of(tmp_path / "run")[-1][name] for name in ("examples", "val_examples")] == [26, 3]


def test_evaluate_equals_scikit_learn_on_predicts_output(home, tmp_path):
    train(home, tmp_path, "--task=multilabel")
    where = [f"--model_dir={tmp_path}", f"--files={home}/test.tfrecord"]
    done = support.python(
        "-m", "tfloop.evaluate", *where, "--json", f"--per_class={tmp_path}/classes.csv"
    )
    figures = json.loads(done.stdout)
    job("predict", *where, f"--output={tmp_path}/p.csv")
    header, rows = table(tmp_path / "p.csv")
    assert header == ["id", NAMES[0], f"'{NAMES[1]}", NAMES[2]]
    assert [row[0] for row in rows] == [f"clip{i}" for i in range(30)]
    y, p = np.eye(3)[np.arange(30) % 3], scores(tmp_path / "p.csv")
    thresholds = json.loads((tmp_path / "best" / "thresholds.json").read_text())["thresholds"]
    expected = {
        "auc_roc": oracle.roc_auc_score(y, p),
        "auc_pr": oracle.average_precision_score(y, p),
        "auc_pr_micro": oracle.average_precision_score(y, p, average="micro"),
        "f1": oracle.f1_score(y, p > 0.5, average="macro"),
        "f1_tuned": oracle.f1_score(y, p >= thresholds, average="macro"),
        "examples": 30,
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert figures["auc_roc_low"] <= figures["auc_roc"] <= figures["auc_roc_high"]
    assert len(table(tmp_path / "classes.csv")[1]) == 3

    (tmp_path / "best" / "thresholds.json").unlink()
    again = json.loads(job("evaluate", where[0], f"--files={home}/valid.tfrecord", "--json"))
    assert json.loads((tmp_path / "best" / "thresholds.json").read_text())[
        "thresholds"
    ] == pytest.approx(thresholds)
    for name in ("loss", "auc_roc", "auc_pr", "f1"):
        assert again[name] == pytest.approx(rows_of(tmp_path)[-1][f"val_{name}"], abs=1e-6)


def test_predict_resamples_and_gives_top_labels_per_window(home, tmp_path):
    random = np.random.default_rng(0)
    both = np.concatenate([support.tone(label, 8000, random, 16000) for label in (0, 2)])
    soundfile.write(tmp_path / "long.flac", np.stack([both, both], 1), 16000)
    text = job(
        "predict", f"--model_dir={home}/run", f"--files={tmp_path}", "--per_window", "--top_k=1"
    )
    header, *rows = csv.reader(text.splitlines())
    assert header == ["id", "start", "end", "rank", "label", "probability"]
    assert [(float(row[1]), float(row[2])) for row in rows] == [
        (i / 8, i / 8 + 0.25) for i in range(7)
    ]
    assert [row[4] for row in rows[:3] + rows[4:]] == [NAMES[0]] * 3 + [NAMES[2]] * 3


SERVE = """
import sys, numpy as np, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
folder = sys.argv[1]
saved, lite = tf.saved_model.load(folder + "/saved"), Interpreter(folder + "/model.tflite")
results = []
for clip in np.load(folder + "/clips.npz").values():
    batch = np.stack([clip, clip]).astype("float32")
    lite.resize_tensor_input(lite.get_input_details()[0]["index"], batch.shape)
    lite.allocate_tensors()
    lite.set_tensor(lite.get_input_details()[0]["index"], batch)
    lite.invoke()
    from_lite = lite.get_tensor(lite.get_output_details()[0]["index"])
    results.append([saved.serve(batch).numpy()[1], from_lite[1]])
np.save(folder + "/served.npy", results)
assert "tfloop" not in sys.modules
"""


def assert_exports_match_predict(run, files, clips, folder):
    job("predict", f"--model_dir={run}", f"--files={files}", f"--output={folder}/p.csv")
    job("export", f"--model_dir={run}", f"--output={folder}/saved")
    job("export", f"--model_dir={run}", f"--output={folder}/model.tflite")
    np.savez(folder / "clips.npz", *clips)
    support.python("-c", SERVE, folder)
    served = np.load(folder / "served.npy")
    np.testing.assert_allclose(served[:, 0], scores(folder / "p.csv"), atol=1e-4)
    np.testing.assert_allclose(served[:, 1], scores(folder / "p.csv"), atol=1e-3)


@pytest.mark.slow
def test_exports_match_predict_without_tfloop(home, tmp_path):
    clips = [soundfile.read(path)[0] for path in sorted((home / "audio").iterdir())]
    assert_exports_match_predict(home / "run", home / "audio", clips, tmp_path)
    notes = json.loads((tmp_path / "model.tflite.json").read_text())
    assert (notes["class_names"], notes["sample_rate"], notes["thresholds_tuned"]) == (
        NAMES,
        RATE,
        True,
    )
    job("export", f"--model_dir={home}/run", "--format=keras", f"--output={tmp_path}/model.keras")
    logits = keras.saving.load_model(tmp_path / "model.keras")(clips[1][None])
    np.testing.assert_allclose(
        keras.ops.softmax(logits)[0], scores(tmp_path / "p.csv")[1], atol=1e-5
    )
    with pytest.raises(InputError, match="something other than an earlier export"):
        job("export", f"--model_dir={home}/run", f"--output={tmp_path}")


@pytest.mark.slow
def test_a_model_of_features_exports_and_refuses_audio(home, tmp_path):
    random = np.random.default_rng(0)
    clips = [random.integers(0, 256, (n, 16), "u1") for n in (1, 3, 4, 9, 4, 6)]
    records = [
        example({"audio_embedding": [bytes(row) for row in c]}, labels=[0, 2][: i % 3])
        for i, c in enumerate(clips)
    ]
    path = write_records(tmp_path / "a.tfrecord", records)
    flags = ["--epochs=3", "--window_seconds=4", "--pooling=max", "--nojit_compile"]
    job("train", f"--train_files={path}", f"--model_dir={tmp_path}/run", *flags)
    assert_exports_match_predict(tmp_path / "run", path, clips, tmp_path)
    with pytest.raises(InputError, match="trained on stored features"):
        job("predict", f"--model_dir={tmp_path}/run", f"--files={home}/audio")


def test_the_stored_run_of_format_1_opens_and_continues(tmp_path):
    home = shutil.copytree(support.ROOT / "tests" / "fixtures" / "format-1", tmp_path / "stored")
    run, data = home / "run", home / "data"
    job("predict", f"--model_dir={run}", f"--files={data}/valid-*", f"--output={tmp_path}/p.csv")
    np.testing.assert_allclose(
        scores(tmp_path / "p.csv"), scores(home / "predictions.csv"), atol=1e-5
    )
    assert tfloop.load_model(run, "last").output_shape == (None, 2)
    before = rows_of(run)
    job("train", f"--flagfile={run}/flags.cfg", f"--flagfile={data}/data.cfg", "--epochs=3")
    assert rows_of(run)[: len(before)] == before and rows_of(run)[-1]["epoch"] == 3


# Keras takes cuDNN's path wherever it believes that there is a GPU.
BESIDE_A_GPU = """
import runpy, sys
from keras.src.backend.tensorflow import rnn
rnn._is_gpu_available = lambda: True
runpy.run_module("tfloop.export", run_name="__main__")
"""


@pytest.mark.slow
def test_a_recurrent_model_that_is_exported_beside_a_gpu_runs_on_a_cpu(home, tmp_path):
    train(home, tmp_path / "run", model="recurrent")
    where = f"--model_dir={tmp_path}/run"
    support.python("-c", BESIDE_A_GPU, where, f"--output={tmp_path}/saved")
    job("predict", where, f"--files={home}/audio/1.wav", f"--output={tmp_path}/p.csv")
    served = tf.saved_model.load(str(tmp_path / "saved"))
    clip = soundfile.read(home / "audio" / "1.wav", dtype="float32")[0]
    np.testing.assert_allclose(served.serve(clip[None]), scores(tmp_path / "p.csv"), atol=1e-5)


def test_a_long_recording_is_streamed_to_the_same_scores(home, monkeypatch):
    predict = ("predict", f"--model_dir={home}/run", f"--files={home}/audio", "--per_window")
    whole = job(*predict)
    monkeypatch.setattr("tfloop.data.clips.clips._LONGEST_WHOLE", 1200)
    monkeypatch.setattr("tfloop.audio_files.sound._BLOCK", 700)
    assert job(*predict) == whole
