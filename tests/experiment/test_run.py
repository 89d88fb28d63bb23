"""Everything from Python: `Run`, `prepare_data`, and the forms of data."""

import json
import logging
import random
import shutil

import keras
import numpy as np
import pytest
import soundfile
import support
import tensorflow as tf
import tiny_model
from keras.src.backend.common import global_state
from loop.test_update import momentum, plain_loop, weighted
from scipy import special
from sklearn import metrics as oracle
from support import RATE, Records, batched, dense, job, tagged

import tfloop
from tfloop import InputError, Run

QUICK = {"epochs": 2, "batch_size": 8, "jit_compile": False, "tensorboard": False}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, noise = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    for i in range(24):
        path = home / "sounds" / "abc"[i % 3] / f"{i:02}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, support.tone(i % 3, 900 + 20 * i, noise), RATE)
    config = tfloop.prepare_data(
        audio_dir=home / "sounds", output_dir=home / "data", valid_fraction=0.25
    )
    Run.train(
        flagfile=config,
        model_dir=home / "run",
        model=tiny_model.stateless,
        window_seconds=0.25,
        **QUICK,
    )
    return home


def test_python_and_the_commands_give_the_same(home, tmp_path):
    run, files = Run(home / "run"), f"{home}/data/valid-*"
    flags = [f"--{name}={value}" for name, value in QUICK.items()]
    flags += [f"--model={support.TINY}:stateless", "--window_seconds=0.25"]
    job("train", f"--flagfile={home}/data/data.cfg", f"--model_dir={tmp_path}/run", *flags)
    support.assert_same_run(tmp_path / "run", home / "run")
    assert run.history == [
        {k: v for k, v in row.items() if k != "event"}
        for row in support.steady(support.rows_of(tmp_path / "run"))
    ]
    assert (run.class_names, run.settings["batch_size"], run.settings["task"]) == (
        list("abc"),
        8,
        "multiclass",
    )

    page, figures = (home / "run" / "report.html").read_text(), run.evaluate(files)
    assert (home / "run" / "report.html").read_text() == page
    assert figures == json.loads(
        job("evaluate", f"--model_dir={tmp_path}/run", f"--files={files}", "--json")
    )
    assert figures["loss"] == pytest.approx(run.history[-1]["val_loss"], abs=1e-6)
    assert [row["class"] for row in figures.per_class] == list("abc")

    records, scored = tfloop.data.TFRecords(files), run.predict(files)
    assert len(records) == 6 and scored.ids == records.ids == run.predict(records).ids
    assert [name[0] for name in records.ids] == ["abc"[i] for i in records.labels.argmax(1)]
    assert figures["auc_pr"] == pytest.approx(
        oracle.average_precision_score(records.labels, scored.scores)
    )
    of_audio = run.predict([home / "sounds" / name for name in records.ids])
    np.testing.assert_allclose(of_audio.scores, scored.scores, atol=1e-4)
    windows = run.predict(home / "sounds" / "c" / "23.wav", per_window=True)
    assert windows.spans.tolist() == [[0, 0.25], [0.09, 0.34]] and windows.scores.shape == (2, 3)


def test_train_raises_and_leaves_the_process_as_it_was(home, tmp_path, precision):
    def draws():
        values = random.random(), np.random.rand(), tf.random.uniform([]), keras.random.uniform([])
        return [float(value) for value in (*values, keras.initializers.RandomNormal()([]))]

    def seed():
        global_state.set_global_attribute("global_seed_generator", None)  # Keras 3.9 keeps it.
        keras.utils.set_random_seed(5)

    precision("mixed_bfloat16")
    seed()
    expected, loggers = draws(), [logging.getLogger(name) for name in ("tfloop", "absl", "")]
    before = [(logger.level, logger.handlers[:], logger.propagate) for logger in loggers]
    seed()
    flags = {"flagfile": home / "data" / "data.cfg", "model_dir": tmp_path, **QUICK}
    Run.train(**flags, model=tiny_model.linear, precision="float16")
    assert draws() == expected and keras.mixed_precision.global_policy().name == "mixed_bfloat16"
    assert [(logger.level, logger.handlers, logger.propagate) for logger in loggers] == before
    for wrong, message in [
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"epoch": 3}, "Did you mean --epochs"),
        ({"epochs": 2.5}, "must be a whole number"),
        ({"model": dense(3)}, "takes a name or a function"),
        ({"task": tfloop.MultiLabel}, "a Task object"),
    ]:
        with pytest.raises(InputError, match=message):
            Run.train(**flags | wrong)


OWN = """
import tensorflow as tf, tfloop

class Hinge(tfloop.MultiLabel):
    def loss(self, y, outputs):
        return tf.nn.relu(1 - (2 * y - 1) * outputs)

class Note(tfloop.Callback):
    def on_validation(self, trainer):
        return {"step_again": trainer.step}
"""


def test_the_command_names_a_task_and_callbacks(home, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    flags = [f"--flagfile={home}/data/data.cfg", f"--model_dir={tmp_path}/run", "--nojit_compile"]
    flags += [f"--task={tmp_path}/own.py:Hinge", f"--callbacks={tmp_path}/own.py:Note"]
    job("train", *flags, f"--model={support.TINY}:stateless", "--epochs=1", "--pooling=center")
    job("train", f"--model_dir={tmp_path}/run", "--epochs=2")
    run, records = Run(tmp_path / "run"), tfloop.data.TFRecords(f"{home}/data/valid-*")
    assert [row["val_step_again"] for row in run.history] == [1, 2]
    logits = special.logit(run.predict(records).scores)
    expected = np.maximum(1 - (2 * records.labels - 1) * logits, 0).mean()
    assert run.evaluate(records, resamples=0)["loss"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match=r"--callbacks: .* has no function 'Nope'"):
        job("train", *flags, "--epochs=3", f"--callbacks={tmp_path}/own.py:Nope")


def test_objects_from_python_serve_and_are_asked_for_again(home, tmp_path):
    class Doubled(tfloop.MultiClass):
        def loss(self, y, outputs):
            return 2 * super().loss(y, outputs)

    def build(shape, classes, width=4):
        return keras.Sequential([tiny_model.stateless(shape, width), keras.layers.Dense(classes)])

    flags, seen = (
        {"flagfile": home / "data" / "data.cfg", "model_dir": tmp_path, **QUICK},
        Records(),
    )
    run, files = (
        Run.train(**flags, model=build, task=Doubled(3), callbacks=[seen]),
        f"{home}/data/valid-*",
    )
    assert run.evaluate(files)["loss"] == pytest.approx(
        min(r["val_loss"] for r in seen.rows), abs=1e-6
    )
    assert "loss" not in Run(tmp_path).evaluate(files, resamples=0)
    np.testing.assert_allclose(Run(tmp_path).predict(files).scores, run.predict(files).scores)
    with pytest.raises(InputError, match=r"from Python\. Give it there again"):
        job("train", f"--model_dir={tmp_path}", "--epochs=3")
    build.__defaults__ = (5,)
    with pytest.raises(InputError, match="units was 4 and is now 5"):
        Run.train(**flags, model=build, task=Doubled(3))


@pytest.fixture(scope="module")
def on_arrays(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("arrays"), tagged(40)
    trainer = support.trainer(lambda: dense(3), tfloop.MultiClass(3), model_dir=folder)
    history = trainer.fit(batched((x, y.argmax(1)), 8), epochs=2)
    return folder, x, y.argmax(1), special.softmax(trainer.model(x), 1), history


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_run_on_a_pipeline_is_evaluated_reported_and_exported(stored_format, on_arrays, tmp_path):
    folder, x, y, scores, history = on_arrays
    folder = shutil.copytree(folder, tmp_path / "run")
    if stored_format == 1:
        described = json.loads((folder / "model.json").read_text())
        described = {k: described[k] for k in ("keras", "keras_version", "inputs", "task")}
        del described["task"]["loss"], described["task"]["num_classes"]
        (folder / "model.json").write_text(json.dumps({"format": 1, **described}))
    run = Run(folder)
    assert (run.history, run.class_names, run.settings["accum_steps"]) == (history, list("012"), 1)
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(7)
    figures = run.evaluate(shuffled, cpu_replicas=2, tune_thresholds=True)
    assert figures["accuracy"] == pytest.approx(oracle.accuracy_score(y, scores.argmax(1)))
    assert figures["loss"] == pytest.approx(oracle.log_loss(y, scores), abs=1e-6)
    assert figures["accuracy_low"] < figures["accuracy"] < figures["accuracy_high"]
    assert run.evaluate((x, y))["f1_tuned"] == figures["f1_tuned"]
    np.testing.assert_allclose(run.predict(x).scores, scores, atol=1e-6)
    assert "Confusion matrix" in run.report((x, y)).read_text()
    saved = tf.saved_model.load(str(run.export(tmp_path / "saved")))
    np.testing.assert_allclose(saved.serve(x), scores, atol=1e-6)
    assert json.loads((tmp_path / "saved" / "metadata.json").read_text())["thresholds_tuned"]
    with pytest.raises(InputError, match="cannot read files"):
        run.predict(support.tone_records(tmp_path / "a", 2))
    with pytest.raises(InputError, match="label is out of range"):
        run.evaluate((x, y + 1))


def test_a_subclassed_model_with_a_task_and_inputs_of_its_own(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(2)

        def call(self, x):
            return self.head(x["a"] - x["b"])

    class Distance(tfloop.Task):
        def loss(self, y, outputs):
            return tf.abs(y - outputs)

    x, y = tagged(8)
    data, trainer = (
        ({"a": x, "b": 2 * x}, y[:, :2]),
        support.trainer(Model, Distance(), model_dir=tmp_path / "run"),
    )
    trainer.fit(data, batch_size=4)
    outputs = trainer.model(data[0]).numpy()
    with pytest.raises(InputError, match="pass model=yours"):
        Run(tmp_path / "run").predict(data[0])
    with pytest.raises(InputError, match="as task="):
        Run(tmp_path / "run", model=Model()).evaluate(data)
    run = Run(tmp_path / "run", model=Model(), task=Distance())
    assert run.evaluate(data)["loss"] == pytest.approx(np.abs(outputs - data[1]).mean(), abs=1e-6)
    np.testing.assert_allclose(run.predict(data[0]).scores, outputs, atol=1e-6)
    saved = tf.saved_model.load(str(run.export(tmp_path / "saved")))
    np.testing.assert_allclose(saved.serve(data[0]), outputs, atol=1e-6)
    assert "Loss" in run.report().read_text()


def test_evaluate_runs_the_model_once(on_arrays):
    class Counting(tfloop.MultiClass):
        def forward(self, model, x, training):
            tf.numpy_function(lambda x: rows.append(len(x)), [x], [])
            return model(x)

    (folder, x, y, *_), rows = on_arrays, []
    Run(folder, task=Counting(3)).evaluate((x, y), resamples=0)
    assert sum(rows) == len(x)


def test_the_same_layers_in_another_order_are_refused(tmp_path):
    def model(*names):
        return keras.Sequential([keras.Input([3]), *(keras.layers.Dense(3, name=n) for n in names)])

    support.trainer(lambda: model("a", "b"), tfloop.MultiLabel(3), model_dir=tmp_path).fit(
        (np.eye(3),) * 2, batch_size=3
    )
    with pytest.raises(InputError, match="has b/kernel where it had a/kernel"):
        tfloop.load_model(tmp_path, model=model("b", "a"))


class Batches(keras.utils.PyDataset):
    """Its examples move on by one after each epoch."""

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.data, self.given = weighted(10), []

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.given.append(tuple(array[4 * index : 4 * index + 4] for array in self.data))
        return self.given[-1]

    def on_epoch_end(self):
        self.data = [np.roll(array, 1, 0) for array in self.data]


def test_a_py_dataset_trains_as_a_plain_loop_would_and_resumes(tmp_path):
    def fit(folder, *callbacks, **keywords):
        options = {"model_dir": folder, "callbacks": callbacks, "log_interval": 1}
        trainer, data = (
            support.trainer(lambda: dense(3), tfloop.MultiLabel(3), 2, momentum, **options),
            Batches(**keywords),
        )
        trainer.fit(data, Batches(), epochs=3)
        return trainer, data

    trainer, data = fit(tmp_path / "whole")
    expected = plain_loop(dense(3), momentum(), data.given[-9:])
    support.assert_same_weights(trainer.model.get_weights(), expected, 1e-5)
    np.testing.assert_array_equal(data.data[0], np.roll(weighted(10)[0], 2, 0))
    np.testing.assert_allclose(
        trainer.predict(Batches()), trainer.model(weighted(10)[0]), atol=1e-6
    )
    fit(tmp_path / "broken", Records(lambda t, row: row["step"] == 5 and t.stop()), workers=2)
    fit(tmp_path / "broken", workers=2)
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_data_set_of_dicts_gets_the_line_that_maps_it():
    data = batched(dict(zip(("id", "waveform", "label"), (np.arange(4), *tagged(4)))), 2)
    with pytest.raises(InputError, match=r"map\(lambda e: \(e\['waveform'\], e\['label'\]\)\)"):
        support.trainer(lambda: dense(3), tfloop.MultiLabel(3)).fit(data)


CELL = """
import keras, numpy as np, tfloop
x = np.random.default_rng(0).normal(size=(64, 4))
model, options = keras.Sequential([keras.layers.Dense(1)]), dict(log_interval=1, jit_compile=False)
trainer = tfloop.Trainer(model, keras.optimizers.SGD(), tfloop.Binary(), model_dir="run", **options)
trainer.fit((x, x[:, 0] > 0), epochs=2, batch_size=4)
tfloop.Run("run")
"""


@pytest.mark.slow
def test_in_a_notebook_the_bar_stays_on_its_line_and_a_run_shows_its_curves(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=300)
    outputs = notebook.cells[0].outputs
    text = "".join(output.text for output in outputs if output.get("name") == "stdout")
    epochs, _, time_shares = text.partition("Time: ")
    assert epochs.count("\r") >= 4
    assert epochs.count("\n") == 6  # A heading, a bar and a summary, twice.
    assert time_shares.count("\n") == 1
    assert outputs[-1].data["text/html"].count("<img") >= 3


def test_a_run_that_a_callback_stopped_goes_on_without_it(home, tmp_path):
    flags = {"flagfile": home / "data" / "data.cfg", "model_dir": tmp_path, **QUICK}
    flags |= {"model": f"{support.TINY}:stateless", "window_seconds": 0.25, "log_interval": 1}
    assert not Run.train(**flags, callbacks=[Records(lambda trainer, _: trainer.stop())]).history
    assert Run.train(**flags).history == Run(home / "run").history


def test_a_py_dataset_whose_labels_turn_to_floats_is_refused():
    class Mixed(keras.utils.PyDataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return np.ones((2, 6)), np.full((2, 3), 0.5 if index == 1 else 1)

    with pytest.raises(InputError, match="Batch 1 of the PyDataset has floats"):
        support.trainer(lambda: dense(3), tfloop.MultiLabel(3)).fit(Mixed())
