"""What a user asks for happens, or is named."""

import os
import signal
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from sklearn import metrics as oracle
from support import Records, dense, tagged

import tfloop
from tfloop.errors import public_uri, without_passwords

L = keras.layers
DATA = X, Y = tagged(16)


def fit(*callbacks, model=lambda: dense(3), optimizer=keras.optimizers.Adam, epochs=2, **options):
    trainer = support.trainer(
        model, tfloop.MultiLabel(3), 1, optimizer, callbacks=callbacks, **options
    )
    return trainer.fit(DATA, epochs=epochs, batch_size=8)


@pytest.mark.parametrize("layer", [0, 1], ids=["dense", "statistics alone"])
def test_freezing_a_layer_in_a_callback_is_refused(layer):
    freeze = Records(lambda trainer, _: setattr(trainer.model.layers[layer], "trainable", False))
    with pytest.raises(tfloop.InputError, match="trainable weights changed"):
        fit(freeze, model=lambda: dense(3, L.BatchNormalization(center=False, scale=False)))


def test_a_constant_that_a_callback_changes_is_named_but_not_the_rate(caplog):
    def change(trainer, _):
        trainer.optimizer.learning_rate = 0.5
        trainer.optimizer.beta_1, trainer.model.layers[1].rate = 0.5, 0.9

    history = fit(Records(change), model=lambda: dense(3, L.Dropout(0.1, name="drop")))
    assert history[-1]["learning_rate"] == 0.5 and "learning_rate" not in caplog.text
    assert "new beta_1 of adam" in caplog.text and "new rate of drop is ignored" in caplog.text


def test_resuming_with_other_layers_frozen_is_refused(tmp_path):
    def model(frozen):
        return dense(3, *(L.Dense(8, name=name, trainable=name != frozen) for name in "ab"))

    fit(model=lambda: model("a"), model_dir=tmp_path)
    with pytest.raises(tfloop.InputError, match="a/kernel was frozen and is now trained"):
        fit(model=lambda: model("b"), model_dir=tmp_path)


def test_keras_hooks_that_are_not_served_are_named(tmp_path, caplog):
    callbacks = keras.callbacks
    fit(callbacks.EarlyStopping("loss"), callbacks.ModelCheckpoint(tmp_path / "a.keras"), epochs=0)
    fit(callbacks.LambdaCallback(on_epoch_end=print), callbacks.TerminateOnNaN(), epochs=0)
    assert not caplog.text

    class Mine(callbacks.Callback):
        def on_test_end(self, logs=None):
            pass

    begin = callbacks.LambdaCallback(on_train_batch_begin=print, on_train_batch_end=print)
    fit(Mine(), begin, callbacks.ModelCheckpoint(tmp_path / "a.keras", save_freq=7), epochs=0)
    for text in (
        "on_test_end is never",
        "on_train_batch_begin is never",
        "only at log",
        "save_freq",
    ):
        assert text in caplog.text


def test_other_settings_of_the_update_in_the_same_folder_are_named(tmp_path, caplog):
    def again(peak=1e-3, beta=0.9, **options):
        caplog.clear()
        schedule = tfloop.schedules.cosine(peak, 8)
        fit(optimizer=lambda: keras.optimizers.Adam(schedule, beta), model_dir=tmp_path, **options)
        return caplog.text

    assert not again() and not again()
    assert "learning_rate at step 0 was '0.001' and is now '0.1'" in again(peak=0.1)
    assert "beta_1 was 0.9 and is now 0.5" in again(beta=0.5)
    assert "clip_norm was None and is now 1" in again(clip_norm=1)


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
def test_a_late_signal_is_raised_and_the_run_is_whole(hook, tmp_path):
    late = keras.callbacks.LambdaCallback(**{hook: lambda *_: support.signal_now()})
    with pytest.raises(tfloop.Interrupted, match="SIGTERM"):
        fit(late, epochs=1, model_dir=tmp_path)
    assert fit(epochs=1, model_dir=tmp_path) == fit(epochs=1)


def test_sighup_is_left_alone_where_it_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert len(fit(Records(lambda *_: support.signal_now(signal.SIGHUP)))) == 2
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_run_is_saved_when_its_terminal_closes(tmp_path):
    flags = [f"--train_files={support.tone_records(tmp_path / 'a', 9)}", "--steps_per_epoch=99999"]
    flags += [f"--model={support.TINY}:stateless", "--log_interval=1", "--nojit_compile"]
    ours, theirs = os.openpty()
    command = ["env", "--default-signal=HUP"]  # The tests themselves may run under nohup.
    command += ["setsid", "--ctty", sys.executable, "-m", "tfloop.train", *flags, "--model_dir=run"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tmp_path) as run:
        try:
            support.wait_for(lambda: b"ms/step" in os.read(ours, 9999))
        finally:
            os.close(ours)
            os.close(theirs)
        assert run.wait(120) == 75
    assert list(tmp_path.glob("run/checkpoints/step-*.npz"))


class Mine(tfloop.Task):
    def __init__(self, loss, *metrics):
        self.loss, self.make_metrics = loss, lambda training: [make() for make in metrics]


@pytest.mark.parametrize(
    ("labels", "outputs", "loss"),
    [
        (lambda x: {"a": x[:, 0]}, lambda x: {"a": x}, lambda y, o: y["a"] - o["a"]),
        (lambda x: {"a": x[:, 0]}, lambda x: {"a": x}, lambda y, o: y["a"] - o["a"][:, 0]),
        (
            lambda x: (x, x[:, 0]),
            lambda x: [x[:, 0], x],
            lambda y, o: tf.abs(y[0] - o[0]) + tf.abs(y[1] - o[1])[:, 0],
        ),
        (lambda x: x[:, 0], lambda x: {"a": x}, lambda y, o: y - o["a"]),
        (lambda x: x[:, 0], lambda x: x, lambda y, o: y - o[:, 0]),
        (lambda x: x, lambda x: x[:, 0], lambda y, o: y - o),
        (
            lambda x: np.tile(x, 3),
            lambda x: keras.ops.concatenate([x] * 3, 1)[..., None],
            lambda y, o: y - o,
        ),
    ],
)
def test_labels_never_broadcast_against_outputs(labels, outputs, loss):
    def model():
        inputs = keras.Input([1])
        return keras.Model(inputs, outputs(support.passthrough(1)(inputs)))

    x = X[:, :1]
    task = Mine(lambda y, o: tf.square(loss(y, o)))
    assert support.trainer(model, task).evaluate((x, labels(x + 1)), batch_size=8)[
        "loss"
    ] == pytest.approx(4 if isinstance(labels(x), tuple) else 1, abs=1e-5)


def long_clips(tmp_path, **settings):
    clips = np.random.default_rng(0).normal(size=(5, 4, 3)) - 9
    path = support.write_records(tmp_path / "a", [support.example(audio=c, label=0) for c in clips])
    return clips, tfloop.data.TFRecords(path, feature_shape=3, **settings)


def frames(*layers):
    return lambda: keras.Sequential([keras.Input((1, 3)), *layers])


def test_the_maximum_of_negative_outputs_is_negative(tmp_path):
    clips, data = long_clips(tmp_path, pooling="max")
    pooled = support.trainer(frames(L.Flatten()), tfloop.Task(), 2).predict(data, batch_size=6)
    np.testing.assert_allclose(pooled, clips.max(1), rtol=1e-6)


@pytest.mark.parametrize(
    ("layer", "task", "message"),
    [
        (L.Flatten, tfloop.MultiLabel(2), "3 values a window, which cannot be pooled"),
        (L.Identity, tfloop.Task(), "one row of numbers"),
    ],
)
def test_what_cannot_be_pooled_is_refused(layer, task, message, tmp_path):
    with pytest.raises(tfloop.InputError, match=message):
        support.trainer(frames(layer()), task).predict(long_clips(tmp_path)[1], batch_size=6)


def test_a_metric_that_builds_late_equals_scikit_learns():
    task = Mine(lambda y, o: tf.square(y - o), lambda: keras.metrics.R2Score(name="r2"))
    trainer = support.trainer(lambda: dense(2), task, 2)
    last = trainer.fit(*[(X, X[:, :2])] * 2, batch_size=5)[-1]
    assert last["val_r2"] == pytest.approx(oracle.r2_score(X[:, :2], trainer.model(X)), abs=1e-5)


def test_a_window_of_nearly_all_padding_is_refused(tmp_path):
    path = support.tone_records(tmp_path / "a", 3)
    assert tfloop.data.TFRecords(path, window_seconds=10).input_shape == (40_000,)
    with pytest.raises(tfloop.InputError, match="16000 would be nearly all padding"):
        support.job(
            "train",
            f"--train_files={path}",
            f"--model_dir={tmp_path}/run",
            "--window_seconds=16000",
        )


def test_blocks_that_compile_are_left_out_of_the_speed():
    class Slow(tfloop.MultiLabel):
        def loss(self, y, outputs):
            def compile_(rows):
                time.sleep(0 if int(rows) in sizes else 3)
                sizes.add(int(rows))

            tf.numpy_function(compile_, [tf.shape(y)[0]], [])
            return super().loss(y, outputs)

    sizes, records = set(), Records()
    support.trainer(lambda: dense(3), Slow(3), callbacks=[records]).fit(DATA, batch_size=3)
    assert sizes == {3, 1} and records.rows[-1]["ms_per_step"] < 3000 / 6


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("https://me:s3cret@host:5000/path", "https://host:5000/path"),
        ("postgresql://me:s3c/r@et@host/db", "postgresql://host/db"),
        ("postgresql://host/db?user=me&password=s3cret", "postgresql://host/db"),
        ("postgresql://host/db?password=s3c@ret", "postgresql://"),
        ("mysql://me:s3c?ret@host/db", "mysql://"),
        ("mssql://host;PWD=s3cret", "mssql://host"),
    ],
)
def test_no_part_of_a_password_is_stored_or_shown(uri, public):
    assert public_uri(uri) == public
    said = without_passwords(f"Cannot reach {uri} (bad port: {uri[uri.index('s3c') :]})", uri)
    assert "s3c" not in said and "ret" not in said and said.startswith(f"Cannot reach {public}")


def test_a_password_reaches_no_file_and_no_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    uri = f"http://127.0.0.1:{support.free_ports(1)[0]}/?token=s3cret"
    flags = [f"--train_files={support.tone_records(tmp_path / 'a', 3)}", f"--mlflow_uri={uri}"]
    flags += [f"--model={support.TINY}:stateless", "--epochs=1", "--nojit_compile"]
    support.job("train", *flags, f"--model_dir={tmp_path}/run")
    assert "MLflow failed" in caplog.text and "s3cret" not in caplog.text
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.glob("run/*.*"))


def test_a_loss_that_compares_labels_with_class_numbers_keeps_its_shapes():
    task = Mine(lambda y, outputs: tf.cast(y > tf.range(3.0), tf.float32) * outputs)
    y = np.arange(16.0)[:, None] % 4
    loss = support.trainer(lambda: support.passthrough(3), task).evaluate(
        (X[:, :3], y), batch_size=8
    )
    assert loss["loss"] == pytest.approx(((y > np.arange(3)) * X[:, :3]).mean(), abs=1e-6)


def test_numpy_numbers_and_a_schedule_that_ends_with_the_run_can_be_stored(tmp_path):
    class Table(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.gather([0.5, 0.25, 0.125], step)

    task, options = tfloop.MultiLabel(np.int64(3)), {"model_dir": tmp_path, "seed": np.int64(1)}
    trainer = support.trainer(
        lambda: dense(3), task, 1, lambda: keras.optimizers.SGD(Table()), **options
    )
    assert trainer.fit(DATA, batch_size=np.int64(8))[0]["learning_rate"] == 0.25


def test_other_classes_in_a_second_fit_are_named(tmp_path, caplog):
    trainer = support.trainer(lambda: dense(2), tfloop.MultiLabel(2))
    for epochs, labels in enumerate(([0, 0, 1], [0, 1, 1]), 1):
        path = support.write_records(
            tmp_path / str(epochs), [support.example(audio=X[0], label=v) for v in labels]
        )
        trainer.fit(tfloop.data.TFRecords(path, top_labels=2), batch_size=3, epochs=epochs)
    assert "stood for 0, 1, and now for 1, 0" in caplog.text


def test_a_command_that_fails_inside_a_program_leaves_it_running():
    code = "import runpy\ntry: runpy.run_module('tfloop.train', run_name='__main__')\n"
    assert support.python("-c", code + "except SystemExit as e: print(e.code)").stdout == "2\n"
