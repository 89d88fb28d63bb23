"""Students, which train on a teacher's scores and on clips without labels."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import soundfile
import support
from scipy.special import expit, softmax
from support import RATE, example, job, tone, wav_bytes, write_records

import tfloop
from tfloop import InputError, Run, storage
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import copies, opening, unlabeled
from tfloop.data.clips.taught import TaughtClips
from tfloop.data.settings import DataSettings
from tfloop.experiment.training.teaching.teacher import Teacher
from tfloop.storage import stored_files

QUIET = {"jit_compile": False, "tensorboard": False, "verbose": 0}
NAMES = ["cat", "dog", "owl"]
TRUE = np.arange(60) % 3
X = (np.random.default_rng(0).normal(size=(60, 4)) * 0.5 + np.eye(4)[TRUE]).astype("float32")
LABELLED = slice(0, 12)
VALID = slice(12, 24)
UNLABELED = slice(24, 60)
RATE_OF_SGD = 0.5
# One step an epoch on all clips, from weights of zero, which a few lines of NumPy can follow.
PLAIN = {"optimizer": "sgd", "momentum": 0, "schedule": "constant", "learning_rate": RATE_OF_SGD}


def from_zero(input_shape, num_classes):
    layer = keras.layers.Dense(num_classes, use_bias=False, kernel_initializer="zeros")
    return keras.Sequential([keras.Input(input_shape), layer])


def descend(x, targets, steps, activation=lambda z: softmax(z, axis=1), divisor=1):
    kernel = np.zeros((x.shape[1], targets.shape[1]))
    for _ in range(steps):
        kernel -= RATE_OF_SGD * x.T @ (activation(x @ kernel) - targets) / len(x) / divisor
    return kernel


def records(path, part, with_labels=True):
    rows = []
    for i in range(60)[part]:
        label = {"label": NAMES[TRUE[i]]} if with_labels else {}
        rows.append(example(audio=X[i], id=f"c{i}", **label))
    return write_records(path, rows)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with records, and a teacher whose classes are in another order."""
    home = tmp_path_factory.mktemp("teachers")
    records(home / "train.tfrecord", LABELLED)
    records(home / "valid.tfrecord", VALID)
    records(home / "unlabeled.tfrecord", UNLABELED, with_labels=False)
    teach(home, home / "teacher", class_names=NAMES[::-1])
    return home


def teach(home, model_dir, **flags):
    model = f"{support.TINY}:linear"
    flags = {"train_files": home / "train.tfrecord", "epochs": 5, **flags}
    return Run.train(model_dir=model_dir, model=model, learning_rate=0.3, **flags, **QUIET)


def study(home, model_dir, **flags):
    usual = {
        "train_files": home / "train.tfrecord",
        "unlabeled_files": home / "unlabeled.tfrecord",
        "teacher": home / "teacher",
        "model": from_zero,
        "batch_size": 64,
        "epochs": 3,
    }
    return Run.train(model_dir=model_dir, **{**usual, **PLAIN, **QUIET, **flags})


def scores_of(teacher, x=X):
    """Returns a linear teacher's probabilities by NumPy, in the order of `NAMES`."""
    kernel, bias = tfloop.load_model(teacher).get_weights()
    columns = [Run(teacher).class_names.index(name) for name in NAMES]
    return softmax(x @ kernel + bias, axis=1)[:, columns]


def last_kernel(model_dir):
    return support.last_arrays(model_dir)["weights/00000"]


@pytest.mark.parametrize(("weight", "replicas"), [(0.25, 1), (1, 3)])
def test_a_student_follows_a_plain_loop_and_validates_on_true_labels(
    weight, replicas, home, tmp_path
):
    flags = {"teacher_weight": weight, "cpu_replicas": replicas}
    run = study(home, tmp_path, valid_files=home / "valid.tfrecord", **flags)
    scores = scores_of(home / "teacher")
    blended = (1 - weight) * np.eye(3)[TRUE[LABELLED]] + weight * scores[LABELLED]
    targets = np.concatenate([blended, scores[UNLABELED]])
    kernel = descend(np.concatenate([X[LABELLED], X[UNLABELED]]), targets, steps=3)
    np.testing.assert_allclose(last_kernel(tmp_path), kernel, atol=1e-5)
    right = softmax(X[VALID] @ kernel, axis=1)[np.arange(12), TRUE[VALID]]
    assert run.history[-1]["val_loss"] == pytest.approx(-np.log(right).mean(), abs=1e-5)
    assert "36 of the training clips were model-labelled" in (tmp_path / "report.html").read_text()


def test_an_ensemble_teaches_with_its_mean(home, tmp_path):
    teach(home, tmp_path / "second", seed=1, epochs=1)
    teachers = [home / "teacher", tmp_path / "second"]
    study(home, tmp_path / "student", teacher=Run(teachers), epochs=1)
    _, arrays = stored_files.read_archive(tmp_path / "student/teacher.npz")
    mean = np.mean([scores_of(teacher) for teacher in teachers], axis=0)
    np.testing.assert_allclose(arrays["scores"], np.delete(mean, VALID, axis=0), atol=1e-6)


def test_the_teacher_fills_in_unknown_labels_of_its_classes_by_name(home, tmp_path):
    labels = np.eye(3)[TRUE[LABELLED], :2]
    labels[::2, 0] = -1
    rows = [example(audio=x, label=row) for x, row in zip(X[LABELLED], labels)]
    flags = {"task": "multilabel", "class_names": NAMES[:2], "ignore_label": -1}
    train_files = write_records(tmp_path / "tags.tfrecord", rows)
    study(home, tmp_path / "run", train_files=train_files, unlabeled_files=None, **flags)
    scores = scores_of(home / "teacher")[LABELLED, :2]
    targets = np.where(labels < 0, scores, (labels + scores) / 2)
    kernel = descend(X[LABELLED], targets, steps=3, activation=expit, divisor=2)
    np.testing.assert_allclose(last_kernel(tmp_path / "run"), kernel, atol=1e-5)


def test_scores_are_computed_once_and_a_run_resumes_without_its_teacher(
    home, tmp_path, monkeypatch
):
    teacher = shutil.copytree(home / "teacher", tmp_path / "teacher")
    flags = {"teacher": teacher, "batch_size": 8, "model": f"{support.TINY}:linear"}
    monkeypatch.setenv("TFLOOP_CACHE_DIR", str(tmp_path / "cache"))
    study(home, tmp_path / "whole", **flags)
    monkeypatch.setattr(Teacher, "_compute", None)
    study(home, tmp_path / "broken", **flags, epochs=1)
    shutil.rmtree(teacher)
    shutil.rmtree(tmp_path / "cache")
    job("train", f"--model_dir={tmp_path / 'broken'}", "--epochs=3")
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")

    other = records(tmp_path / "other.tfrecord", slice(30, 60), with_labels=False)
    with pytest.raises(InputError, match=r"unlabeled_files\) was 48 clips.* is now 42 clips"):
        Run.train(model_dir=tmp_path / "broken", epochs=4, unlabeled_files=other)


def test_lost_scores_are_given_again(home, tmp_path, caplog):
    study(home, tmp_path / "whole")
    study(home, tmp_path / "broken", epochs=1)
    (tmp_path / "broken/teacher.npz").write_bytes(b"cut")
    study(home, tmp_path / "broken")
    assert "The teacher has to score the clips again" in caplog.text
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_no_fold_trains_on_a_copy_of_a_clip_that_it_is_judged_on(home, tmp_path, caplog):
    everything = records(tmp_path / "all.tfrecord", slice(60), with_labels=False)
    run = study(home, tmp_path / "cv", unlabeled_files=everything, folds=2, valid_fraction=0.3)
    last = run.history[-1]
    # Of the 12 labelled clips, 6 are held out. The copies of those that it trains on stay.
    assert last["examples"] == 48 + 2 * (6 - last["val_examples"])
    assert "The teacher was trained on" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"teacher": None}, "--unlabeled_files needs a --teacher"),
        ({"teacher": "nowhere"}, "--teacher: .*nowhere is not a folder"),
        ({"class_names": [*NAMES, "bee"]}, "--teacher=.*has no scores for bee"),
        ({"feature_shape": 2}, "--teacher=.*frames of 1 value.*frames of 2 value"),
        ({"unlabeled_files": "nothing/*"}, "--unlabeled_files: .*matches no file"),
    ],
)
def test_a_teacher_that_does_not_fit_is_named(flags, message, home, tmp_path):
    with pytest.raises(InputError, match=message):
        study(home, tmp_path / "run", **flags)


def open_tones(path, **settings):
    settings = DataSettings(window_seconds=0.25, **settings)
    return opening.open_and_infer([str(path)], settings, opening.Part(), labelled=True)


def test_long_recordings_are_cut_into_pieces_that_a_teacher_scores_at_its_own_rate(tmp_path):
    random = np.random.default_rng(0)
    support.tone_records(tmp_path / "train.tfrecord", 60)
    (tmp_path / "field").mkdir()
    sequence = np.concatenate([tone(label, 2000, random, 2 * RATE) for label in (2, 0, 1, 1)])
    soundfile.write(tmp_path / "field/long.flac", sequence, 2 * RATE)
    soundfile.write(tmp_path / "field/short.wav", tone(2, 900, random), RATE)
    flags = {"train_files": tmp_path / "train.tfrecord", "window_seconds": 0.25, **QUIET}
    Run.train(model_dir=tmp_path / "teacher", sample_rate=6000, epochs=25, **flags)
    taught = {"teacher": tmp_path / "teacher", "unlabeled_files": tmp_path / "field", "epochs": 1}
    run = Run.train(model_dir=tmp_path / "student", model=from_zero, **taught, **flags)
    _, arrays = stored_files.read_archive(tmp_path / "student/teacher.npz")
    assert arrays["scores"][60:].argmax(axis=1).tolist() == [2, 0, 1, 1, 2]
    assert run.history[-1]["examples"] == 65
    direct = Run(tmp_path / "teacher").predict(tmp_path / "train.tfrecord").scores
    np.testing.assert_allclose(arrays["scores"][:60], direct, atol=1e-5)

    taught.update(unlabeled_files=shutil.move(tmp_path / "field", tmp_path / "moved"), epochs=2)
    run = Run.train(model_dir=tmp_path / "student", model=from_zero, **taught, **flags)
    assert run.history[-1]["epoch"] == 2


def test_a_recording_that_fails_in_decoding_is_named_or_skipped(tmp_path, caplog):
    spec = open_tones(support.tone_records(tmp_path / "a.tfrecord", 6)).spec
    files = [str(tmp_path / "bad.wav"), str(tmp_path / "good.wav")]
    for path, level in zip(files, (np.nan, 0.5)):
        soundfile.write(path, np.full(900, level), RATE, "FLOAT")
    with pytest.raises(InputError, match=r"bad\.wav.*NaN.*--skip_damaged"):
        unlabeled.open_files(files, DataSettings(), spec)
    (clips,) = unlabeled.open_files(files, DataSettings(skip_damaged=True), spec)
    assert clips.ids() == files[1:]
    assert "bad.wav" in caplog.text


@pytest.mark.parametrize("skip_damaged", [False, True])
def test_a_damaged_copy_of_decoded_recordings_is_written_again(skip_damaged, tmp_path):
    spec = open_tones(support.tone_records(tmp_path / "a.tfrecord", 6)).spec
    files = [str(tmp_path / f"{number}.wav") for number in range(3)]
    for path in files:
        soundfile.write(path, np.full(900, 0.5), RATE)
    settings = DataSettings(skip_damaged=skip_damaged)
    (clips,) = unlabeled.open_files(files, settings, spec)
    decoded = Path(clips.index.paths[0])
    whole = decoded.read_bytes()
    decoded.write_bytes(whole[:-100])
    (clips,) = unlabeled.open_files(files, settings, spec)
    assert clips.ids() == files
    assert decoded.read_bytes() == whole


def test_a_teacher_its_student_and_their_data_may_all_lie_in_a_bucket(home, bucket, tmp_path):
    files = {}
    for name in ("train", "unlabeled"):
        files[f"{name}_files"] = f"{bucket}/{name}.tfrecord"
        storage.upload(home / f"{name}.tfrecord", files[f"{name}_files"])
    teach(home, f"{bucket}/teacher", class_names=NAMES[::-1])
    remote = study(home, f"{bucket}/student", teacher=f"{bucket}/teacher", **files)
    local = study(home, tmp_path / "student")
    scores = [run.predict(home / "valid.tfrecord").scores for run in (remote, local)]
    np.testing.assert_allclose(*scores, atol=1e-6)
    assert storage.is_file(f"{bucket}/student/teacher.npz")


def test_unlabelled_files_that_are_named_as_test_data_give_a_warning(home, tmp_path, caplog):
    records(tmp_path / "more/train-0.tfrecord", slice(24, 40))
    records(tmp_path / "more/test-0.tfrecord", slice(40, 60))
    study(home, tmp_path / "run", unlabeled_files=tmp_path / "more", epochs=1)
    assert f"named as test data: {tmp_path}/more/test-0.tfrecord." in caplog.text


def test_sets_that_are_stored_differently_give_windows_on_one_scale(tmp_path):
    levels = np.linspace(0.1, 0.9, 6)
    rows = [
        example(audio=wav_bytes(np.full(1000, level)), label=i) for i, level in enumerate(levels)
    ]
    labelled = open_tones(write_records(tmp_path / "a.tfrecord", rows[:2]))
    floats = [example(audio=np.full(1000, level)) for level in levels[4:]]
    files = [write_records(tmp_path / "b.tfrecord", floats)]
    for number in (2, 3):
        files.append(str(tmp_path / f"{number}.wav"))
        soundfile.write(files[-1], np.full(1000, levels[number]), RATE)
    sets = [labelled, *unlabeled.open_files(files, DataSettings(), labelled.spec)]
    clips = TaughtClips(sets, levels[:, None].astype("float32"))
    batch = support.loader(ClipSource(clips), "train", seed=0).load(0)
    np.testing.assert_allclose(np.sort(batch.y[:, 0]), levels, atol=1e-6)
    np.testing.assert_allclose(batch.x, np.broadcast_to(batch.y, (6, 1000)), atol=1e-4)
    in_order = support.loader(ClipSource(clips), "predict").load(0)
    np.testing.assert_allclose(in_order.x, np.repeat(levels[:, None], 1000, axis=1), atol=1e-4)


def test_copies_are_known_by_their_audio_or_by_their_recording(tmp_path):
    random = np.random.default_rng(0)
    sound = wav_bytes(tone(0, 700, random))

    def clips(name, rows):
        made = []
        for clip_id, length in rows:
            audio = wav_bytes(tone(0, length, random)) if length else sound
            made.append(example(audio=audio, label=0, id=clip_id))
        return open_tones(write_records(tmp_path / name, made))

    originals = clips("a", [("x", 0), ("dog/1.wav", 800), ("b.wav@1-2", 900), ("clip1", 600)])
    expected = {
        ("x", 0): True,
        ("/data/dog/1.wav", 800): True,
        ("/data/dog/1.wav@0-0.1", 400): True,
        ("/data/b.wav@5-6", 500): True,
        ("/other/dog/1.wav", 1200): False,
        ("/data/hotdog/1.wav", 800): False,
        ("clip1", 600): False,
    }
    assert copies.among(clips("b", expected), originals).tolist() == list(expected.values())


def test_a_head_on_cached_embeddings_is_taught_as_one_without_the_cache(tmp_path):
    random = np.random.default_rng(0)
    rows = [example(audio=wav_bytes(tone(i % 3, 1000, random)), label=i % 3) for i in range(18)]
    flags = {"train_files": write_records(tmp_path / "train.tfrecord", rows[:9]), **QUIET}
    support.save_framed_model(tmp_path / "backbone", [None, 1000], dict)
    Run.train(model_dir=tmp_path / "teacher", model=from_zero, epochs=2, **flags)
    flags["unlabeled_files"] = write_records(tmp_path / "more.tfrecord", rows[9:])
    flags.update(teacher=tmp_path / "teacher", backbone=tmp_path / "backbone", epochs=2, **PLAIN)
    scores = []
    for cached in (True, False):
        folder = tmp_path / f"cached-{cached}"
        run = Run.train(model_dir=folder, model=from_zero, cache_embeddings=cached, **flags)
        assert run.history[-1]["examples"] == 18
        scores.append(run.predict(flags["train_files"]).scores)
    np.testing.assert_allclose(*scores, atol=1e-5)
    assert np.std(scores[0]) > 0.01


@pytest.mark.slow
def test_two_workers_teach_one_student(home, tmp_path, monkeypatch):
    flags = [f"--train_files={home}/train.tfrecord", f"--model={support.TINY}:linear"]
    flags += [f"--teacher={home}/teacher", f"--unlabeled_files={home}/unlabeled.tfrecord"]
    flags += ["--teacher_weight=0.3", "--batch_size=8", "--epochs=2", "--nojit_compile"]
    argv = ["-m", "tfloop.train", *flags, f"--model_dir={tmp_path}/two"]
    monkeypatch.setenv("TFLOOP_CACHE_DIR", str(tmp_path / "cache"))  # So that they have to score.
    with support.started(argv, support.tf_configs(2)) as workers:
        outputs = support.ended(workers, 0, 0)
    assert "36 more clips are model-labelled" in " ".join(outputs[0].split())
    job("train", *flags, f"--model_dir={tmp_path}/one")
    np.testing.assert_allclose(
        last_kernel(tmp_path / "two"), last_kernel(tmp_path / "one"), atol=1e-5
    )
