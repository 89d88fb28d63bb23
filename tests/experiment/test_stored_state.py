"""What comes back from a run is what was trained."""

import json
import shutil

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from scipy import special
from support import assert_same_weights, dense, job, tagged

import tfloop
from tfloop.storage import stored_files

L = keras.layers
X, Y = tagged(16)


@keras.saving.register_keras_serializable(package="tests")
class Shift(L.Layer):
    """With state that is no weight, saved as Keras's guide describes."""

    by = 0.0

    def call(self, x):
        return x + self.by

    def save_own_variables(self, store):
        store["by"] = self.by

    def load_own_variables(self, store):
        self.by = float(store["by"][...])


def adapted(data=None):
    normalization, shift = L.Normalization(), Shift()
    if data is not None:
        normalization.adapt(data)
        shift.by = 0.5
    return keras.Sequential([keras.Input([6]), normalization, shift, dense(3)])


def test_adapted_and_custom_state_comes_back_on_loading_and_resuming(tmp_path):
    x = X * 20 + 100

    def fit(folder, data, epochs):
        trainer = support.trainer(lambda: adapted(data), tfloop.MultiLabel(3), 2, model_dir=folder)
        trainer.evaluate((x, Y), batch_size=8)  # A graph with the state from before the restore.
        return trainer.model, trainer.fit((x, Y), (x, Y), epochs=epochs, batch_size=8)

    model, expected = fit(tmp_path / "whole", x, 2)
    for which in ("best", "last"):
        np.testing.assert_allclose(
            tfloop.load_model(tmp_path / "whole", which)(x), model(x), atol=1e-5
        )
    fit(tmp_path / "parts", x, 1)
    assert fit(tmp_path / "parts", None, 2)[1] == expected


def test_a_run_that_stored_only_weights_gets_its_normalization_back(tmp_path):
    trainer = support.trainer(lambda: adapted(X * 9), tfloop.MultiLabel(3), model_dir=tmp_path)
    trainer.model.layers[1].by = 0.0
    trainer.fit((X, Y), batch_size=8)
    (path,) = tmp_path.glob("checkpoints/*")
    header, arrays = stored_files.read_archive(path)
    kept = {name: array for name, array in arrays.items() if not name.startswith("layer_state")}
    stored_files.write_archive(path, {**header, "format": 1}, kept)
    np.testing.assert_allclose(tfloop.load_model(tmp_path)(X), trainer.model(X), atol=1e-5)


def test_an_adapted_vocabulary_comes_back(tmp_path):
    words = np.array([["owl"], ["frog"], ["owl"], ["wind"]])
    lookup = L.StringLookup(output_mode="multi_hot")
    lookup.adapt(words)
    model = keras.Sequential([keras.Input([1], dtype="string"), lookup, L.Dense(1)])
    trainer = support.trainer(lambda: model, tfloop.Binary(), model_dir=tmp_path)
    trainer.fit((words, [1, 0, 1, 0]), batch_size=4)
    np.testing.assert_allclose(
        tfloop.load_model(tmp_path)(tf.constant(words)), model(tf.constant(words))
    )


def vectors(path, count=12, nan=None, prefix="clip", seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 6))
    if nan is not None:
        x[nan, 0] = np.nan
    rows = [support.example(audio=row, label=i % 3, id=f"{prefix}{i}") for i, row in enumerate(x)]
    return support.write_records(path, rows), x


class Doubled(tfloop.MultiLabel):
    def loss(self, y, outputs):
        return 2 * super().loss(y, outputs)


@pytest.mark.parametrize(
    ("task", "stored"),
    [
        (
            tfloop.MultiLabel(
                3, loss=keras.losses.BinaryFocalCrossentropy(gamma=3, from_logits=True)
            ),
            True,
        ),
        (tfloop.MultiLabel(3, loss=lambda y, outputs: tf.abs(y - outputs)), False),
        (Doubled(3), False),
    ],
)
def test_evaluate_gives_the_runs_own_loss_or_none(task, stored, tmp_path, caplog):
    path, _ = vectors(tmp_path / "a.tfrecord")
    data, trainer = (
        tfloop.data.TFRecords(path),
        support.trainer(lambda: dense(3), task, model_dir=tmp_path / "run"),
    )
    own = trainer.fit(data, data, batch_size=4)[-1]["val_loss"]
    said = job(
        "evaluate", f"--model_dir={tmp_path}/run", f"--files={path}", "--json", "--resamples=0"
    )
    assert json.loads(said).get("loss") == (pytest.approx(own, abs=1e-6) if stored else None)
    assert ("`loss` is left out" in caplog.text) != stored


@pytest.fixture(scope="module")
def worsening(tmp_path_factory):
    """A run whose first epoch is its best, since its validation clips have other labels."""
    home = tmp_path_factory.mktemp("worsening")
    for name, shift in (("train", 0), ("valid", 1)):
        rows = [support.example(audio=np.eye(6)[i % 3], label=(i + shift) % 3) for i in range(6)]
        support.write_records(home / name, rows)
    flags = [f"--train_files={home}/train", f"--valid_files={home}/valid", "--epochs=3"]
    flags += [f"--model={support.TINY}:linear", "--learning_rate=0.1", "--nojit_compile"]
    job("train", *flags, f"--model_dir={home}/run")
    return home


@pytest.mark.parametrize("harm", ["deleted", "cut"])
def test_lost_best_weights_come_from_a_checkpoint_or_are_named(harm, worsening, tmp_path, caplog):
    run = shutil.copytree(worsening / "run", tmp_path / "run")
    best, last = (tfloop.load_model(run, which).get_weights() for which in ("best", "last"))
    path = run / "best" / "weights.npz"

    def lose():
        path.unlink() if harm == "deleted" else path.write_bytes(path.read_bytes()[:-30])

    lose()
    assert_same_weights(tfloop.load_model(run).get_weights(), best)
    assert "same best weights from" in caplog.text
    assert "is done" not in job("train", f"--model_dir={run}")
    assert_same_weights(stored_files.read_archive(path)[1].values(), best)

    lose()
    (run / "checkpoints" / "step-000000001.npz").unlink()
    predict = ("predict", f"--model_dir={run}", f"--files={worsening}/valid")
    with pytest.raises(tfloop.InputError, match=r"no checkpoint holds those best.*--weights=last"):
        job(*predict)
    row = job(*predict, "--weights=last").splitlines()[1].split(",")[1:]
    np.testing.assert_allclose(
        np.array(row, float), special.softmax(last[0][0] + last[1]), atol=1e-6
    )
    assert "Done." in job("train", f"--model_dir={run}") and "best weights are lost" in caplog.text
    assert_same_weights(tfloop.load_model(run).get_weights(), last)


def test_the_last_weights_leave_the_best_ones_thresholds_alone(worsening, tmp_path):
    run = shutil.copytree(worsening / "run", tmp_path / "run")
    stored = (run / "best" / "thresholds.json").read_text()
    flags = [f"--model_dir={run}", f"--files={worsening}/valid", "--json", "--resamples=0"]
    losses = [
        json.loads(job("evaluate", *flags, f"--weights={w}"))["loss"] for w in ("best", "last")
    ]
    assert losses == pytest.approx([row["val_loss"] for row in support.rows_of(run)[::2]], abs=1e-6)
    assert (run / "best" / "thresholds.json").read_text() == stored
    job("evaluate", flags[0], f"--files={worsening}/train", "--tune_thresholds", "--resamples=0")
    assert (run / "best" / "thresholds.json").read_text() != stored
    job("export", flags[0], "--weights=last", f"--output={tmp_path}/last.keras")
    exported = keras.saving.load_model(tmp_path / "last.keras").get_weights()
    assert_same_weights(exported, tfloop.load_model(run, "last").get_weights())


@pytest.mark.parametrize("stored", ["format-2", "format-3"])
def test_a_stored_run_opens_and_continues(stored, tmp_path):
    home = shutil.copytree(support.ROOT / "tests" / "fixtures", tmp_path / "stored")
    run, data = tfloop.Run(home / stored / "run"), home / "format-1" / "data"
    expected = np.loadtxt(
        home / stored / "predictions.csv", delimiter=",", skiprows=1, usecols=(1, 2)
    )
    np.testing.assert_allclose(run.predict(f"{data}/valid-*").scores, expected, atol=1e-5)
    before = run.history
    after = tfloop.Run.train(flagfile=run.model_dir / "flags.cfg", epochs=3).history
    assert after[:2] == before and after[-1]["epoch"] == 3


def test_a_stored_student_continues_without_its_teacher(tmp_path, caplog):
    home = (
        shutil.copytree(support.ROOT / "tests/fixtures", tmp_path / "stored") / "format-3/student"
    )
    run = tfloop.Run(home / "run")
    expected = np.loadtxt(home / "predictions.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    np.testing.assert_allclose(run.predict(home / "unlabelled").scores, expected, atol=1e-5)
    before = run.history
    after = tfloop.Run.train(model_dir=home / "run", epochs=3).history
    assert after[:2] == before and after[-1]["examples"] == before[-1]["examples"]
    assert "score the clips again" not in caplog.text


def test_a_stored_detector_finds_the_same_events_and_continues(tmp_path):
    home = shutil.copytree(support.ROOT / "tests/fixtures/format-3/detector", tmp_path / "stored")
    run = tfloop.Run(home / "run")
    expected = np.loadtxt(home / "events.csv", delimiter=",", skiprows=1, usecols=(1, 2, 4))
    found = [(event.start, event.end, event.score) for event in run.detect(f"{home}/data/valid-*")]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    before = run.history
    after = tfloop.Run.train(model_dir=home / "run", epochs=len(before) + 1).history
    assert after[:-1] == before


def test_a_stored_cross_validation_continues_on_the_same_folds(tmp_path):
    home = shutil.copytree(support.ROOT / "tests/fixtures/format-3/folds", tmp_path / "stored")
    scores = tfloop.Run(home / "run/fold-1").predict(f"{home}/data/train-*").scores
    expected = np.loadtxt(home / "predictions.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    np.testing.assert_allclose(scores, expected, rtol=1e-5)
    before = support.rows_of(home / "run/fold-1")
    job("train", f"--model_dir={home}/run")
    assert support.rows_of(home / "run/fold-1") == before
    rows = [line.split(",")[:2] for line in (home / "run/out_of_fold.csv").read_text().split()]
    assert dict(rows[1:]) == {f"{i}.wav": str(1 + i // 6) for i in range(12)}


def test_a_run_with_a_cut_checkpoint_is_not_done(worsening, tmp_path):
    run = shutil.copytree(worsening / "run", tmp_path / "run")
    assert "is done" in job("train", f"--model_dir={run}")
    newest = run / "checkpoints" / "step-000000003.npz"
    newest.write_bytes(newest.read_bytes()[:200])
    assert "Resumed" in job("train", f"--model_dir={run}")
    support.assert_same_run(run, worsening / "run")


def test_a_run_is_finished_before_its_report(worsening, tmp_path, monkeypatch):
    monkeypatch.setattr("tfloop.report.page.render", lambda **_: support.signal_now())
    with pytest.raises(tfloop.Interrupted, match="The run itself is finished"):
        job("train", f"--flagfile={worsening}/run/flags.cfg", f"--model_dir={tmp_path}")
    assert "is done, with 3 epoch(s)" in (said := job("train", f"--model_dir={tmp_path}"))
    assert "report was cut short" in said


@pytest.mark.parametrize("other", [{"prefix": "other"}, {"seed": 1}], ids=["ids", "audio"])
def test_other_clips_with_the_same_labels_and_lengths_are_other_data(other, tmp_path):
    def fit(path):
        trainer = support.trainer(
            lambda: dense(3), tfloop.MultiClass(3), model_dir=tmp_path / "run"
        )
        return trainer.fit(tfloop.data.TFRecords(path), batch_size=4)

    assert fit(vectors(tmp_path / "a")[0]) == fit(vectors(tmp_path / "moved")[0])
    with pytest.raises(tfloop.InputError, match="training data"):
        fit(vectors(tmp_path / "b", **other)[0])


def test_one_changed_value_in_the_arrays_is_noticed(tmp_path, caplog):
    x, y = tagged(100)
    for _ in range(2):
        support.trainer(lambda: dense(3), tfloop.MultiLabel(3), model_dir=tmp_path).fit(
            (x, y), batch_size=100
        )
        x[51, 2] += 1
    assert "arrays are not those" in caplog.text


def test_data_is_read_as_it_is_at_each_call(tmp_path):
    trainer = support.trainer(lambda: dense(3), tfloop.MultiClass(3))
    data, rows = [X], X.tolist()
    for container in (data, (rows,)):
        trainer.predict(container, batch_size=8)
        data[0], rows[:] = -X, (-X).tolist()
        np.testing.assert_allclose(
            trainer.predict(container, batch_size=8), trainer.model(-X), atol=1e-6
        )
        data[0], rows[:] = X, X.tolist()
    records = tfloop.data.TFRecords(vectors(tmp_path / "a")[0])
    trainer.predict(records, batch_size=8)
    _, x = vectors(tmp_path / "a", 5, seed=1)
    np.testing.assert_allclose(trainer.predict(records, batch_size=8), trainer.model(x), atol=1e-6)


REPLACING = """
import os, sys, keras, tfloop

class Replace(tfloop.Callback):
    def on_start(self, trainer):
        os.replace(sys.argv[2], sys.argv[1])

model = keras.Sequential([keras.layers.Dense(3)])
trainer = tfloop.Trainer(model, keras.optimizers.SGD(), tfloop.MultiClass(3), callbacks=[Replace()])
trainer.fit(tfloop.data.TFRecords(sys.argv[1]), batch_size=2)
"""


@pytest.mark.slow
def test_a_file_that_is_replaced_during_the_run_ends_the_process(tmp_path):
    old, new = (vectors(tmp_path / name, 400, seed=i)[0] for i, name in enumerate("ab"))
    said = support.python("-c", REPLACING, old, new, status=1).stderr
    assert "RunError" in said and "the file has changed during the run" in said


STUCK = """
import threading
def build(input_shape, num_classes):
    threading.Thread(target=threading.Event().wait).start()
    raise KeyError("oops")
"""


def test_a_failed_command_exits_though_a_thread_is_stuck(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    flags = [
        f"--train_files={vectors(tmp_path / 'a')[0]}",
        "--model=stuck.py:build",
        "--model_dir=run",
    ]
    assert "oops" in support.python("-m", "tfloop.train", *flags, cwd=tmp_path, status=2).stderr


def test_nan_in_validation_is_refused_or_skipped(tmp_path):
    flags = [f"--train_files={vectors(tmp_path / 'a', nan=1)[0]}", f"--model_dir={tmp_path}/run"]
    flags += [f"--valid_files={vectors(tmp_path / 'b', 9, nan=4)[0]}", "--epochs=1"]
    flags += [f"--model={support.TINY}:linear", "--nojit_compile"]
    with pytest.raises(tfloop.InputError, match=r"1 validation clip.*record 4.*--skip_damaged"):
        job("train", *flags)
    assert "Done. Best" in job("train", *flags, "--skip_damaged")
    last = support.rows_of(tmp_path / "run")[-1]
    assert (last["examples"], last["val_examples"], last["skipped_steps"]) == (11, 8, 0)


def test_a_run_without_best_weights_does_not_say_done(tmp_path):
    one_class = support.write_records(tmp_path / "b", [support.example(audio=np.ones(6), label=0)])
    flags = [f"--train_files={vectors(tmp_path / 'a')[0]}", f"--valid_files={one_class}"]
    flags += [f"--model={support.TINY}:linear", "--monitor=val_auc_pr", "--nojit_compile"]
    with pytest.raises(tfloop.RunError, match="no best weights: val_auc_pr was never finite"):
        job("train", *flags, "--epochs=1", f"--model_dir={tmp_path}/run")
