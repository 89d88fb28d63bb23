"""train, describe, evaluate, predict and export, from flags to files."""

import csv
import json
import shutil

import keras
import numpy as np
import pytest
import soundfile
import support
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
    (home / "log").write_text(done.stderr + done.stdout)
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
    assert "is done, with 8 epochs" in again.stdout and " tensorflow" not in again.stderr
    refused = support.python(*command[2:], "--batch_size=4", "--seed=1", cwd=home, status=2).stderr
    assert "--batch_size was 8 and is now 4; --seed was 0 and is now 1" in refused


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
        "--labels=0,2",
        "--epochs=1",
        "--learning_rate=1e-9",
        "--nojit_compile",
    ]
    job("train", *flags, f"--init_from={home}/run", f"--model_dir={tmp_path}")
    old, new = (tfloop.load_model(folder).trainable_weights for folder in (home / "run", tmp_path))
    support.assert_same_weights(new[:-2], old[:-2], 1e-6)
    assert new[-1].shape == (2,)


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
    job("export", f"--model_dir={run}", "--format=litert", f"--output={folder}/model.tflite")
    np.savez(folder / "clips.npz", *clips)
    support.python("-c", SERVE, folder)
    served = np.load(folder / "served.npy")
    np.testing.assert_allclose(served[:, 0], scores(folder / "p.csv"), atol=1e-4)
    np.testing.assert_allclose(served[:, 1], scores(folder / "p.csv"), atol=1e-3)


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
