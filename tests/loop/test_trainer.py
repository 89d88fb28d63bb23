"""The Trainer: what it takes, what it returns and shows, and what it refuses."""

import contextlib
import io
import re
import signal
import time

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import Records, assert_same_weights, batched, dense, tagged

import tfloop


class TwoInputs(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Dense(4), keras.layers.Dropout(0.1), keras.layers.Dense(3)]

    def call(self, inputs, training=False):
        x = tf.concat([inputs["a"], inputs["b"]], 1)
        return self.parts[2](self.parts[1](self.parts[0](x), training=training))


class Seen(tfloop.Task):
    """Its loss is the label, so the figures tell which examples were counted."""

    def __init__(self):
        self.traces = 0

    def forward(self, model, x, training):
        self.traces += 1
        return model(x, training=training)

    def loss(self, y, outputs):
        return tf.cast(y, tf.float32) + 0 * outputs[:, 0]


def test_an_unbuilt_subclass_with_dict_inputs_trains_predicts_and_loads(tmp_path):
    x, y = tagged(21)
    inputs = {"a": x[:, :2], "b": x[:, 2:]}
    trainer = support.trainer(TwoInputs, tfloop.MultiLabel(3), 2, model_dir=tmp_path)
    history = trainer.fit((inputs, y), batch_size=10, epochs=4)
    assert history[-1]["loss"] < history[0]["loss"]
    expected = trainer.model(inputs).numpy()
    for data in (inputs, (inputs, y), batched(inputs, 4)):
        np.testing.assert_allclose(trainer.predict(data, batch_size=5), expected, atol=1e-6)
    np.testing.assert_allclose(
        tfloop.load_model(tmp_path, model=TwoInputs())(inputs), expected, atol=1e-6
    )
    with pytest.raises(tfloop.InputError, match="model=yours"):
        tfloop.load_model(tmp_path)


def test_a_users_own_strategy_and_tuple_inputs():
    x, y = tagged(11)
    with tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"]).scope():
        a, b = keras.Input([2]), keras.Input([4])
        model = keras.Model([a, b], keras.layers.Dense(3)(keras.layers.Concatenate()([a, b])))
        optimizer = keras.optimizers.SGD()
    trainer = tfloop.Trainer(model, optimizer, tfloop.MultiLabel(3), verbose=0, jit_compile=False)
    inputs = (x[:, :2], x[:, 2:])
    assert trainer.fit((inputs, y), batch_size=4)[0]["examples"] == 11
    assert trainer.strategy.num_replicas_in_sync == 2
    np.testing.assert_allclose(trainer.predict(inputs, batch_size=4), model(inputs), atol=1e-6)


@pytest.mark.parametrize("source", ["known", "generator", "arrays"])
def test_every_example_counts_once_and_nothing_is_traced_again(source):
    x, y = tagged(23)[0], np.arange(23.0) ** 2
    spec = batched((x, y), 5).element_spec
    data = {
        "known": batched((x, y), 5),
        "generator": tf.data.Dataset.from_generator(
            lambda: iter(batched((x, y), 5)), output_signature=spec
        ),
        "arrays": (x, y),
    }[source]
    task = Seen()
    trainer = support.trainer(lambda: dense(1), task, 4, log_interval=3)
    trainer.fit(data, data, batch_size=5)
    assert task.traces == 2 * (1 + 4)  # A dry run and each replica, for training and validation.
    history = trainer.fit(data, data, epochs=3, batch_size=5)
    assert task.traces == 10
    assert [(h["epoch"], h["step"], h["examples"], h["val_examples"]) for h in history] == [
        (e, 5 * e, 23, 23) for e in (1, 2, 3)
    ]
    assert [(h["loss"], h["val_loss"]) for h in history] == [(y.mean(), y.mean())] * 3


@pytest.mark.parametrize("endless", [True, False])
def test_with_steps_per_epoch_one_iterator_runs_on_across_epochs_and_calls(endless):
    data = batched((tagged(10)[0], np.arange(10.0)), 2)
    data = data.repeat() if endless else data
    trainer = support.trainer(lambda: dense(1), Seen())
    trainer.fit(data, epochs=2, steps_per_epoch=2)
    history = trainer.fit(data, epochs=3, steps_per_epoch=2)
    assert [row["loss"] for row in history] == [1.5, 5.5, (8 + 9 + 0 + 1) / 4]


def test_arrays_are_shuffled_anew_each_epoch_and_stay_out_of_the_graph():
    # 4 GB as far as TensorFlow could tell, which no graph can hold.
    x = np.broadcast_to(np.zeros(1000, "float32"), (1_000_000, 1000))
    records = Records()
    trainer = support.trainer(
        lambda: dense(1, inputs=1000), Seen(), log_interval=1, callbacks=[records]
    )
    trainer.fit((x, np.arange(len(x))), batch_size=4, steps_per_epoch=1, epochs=2)
    assert len({row["loss"] for row in records.rows}) == 2
    assert min(row["loss"] for row in records.rows) > 1000


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_the_display_the_file_and_the_history_agree(stream, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    data = tagged(40)
    trainer = support.trainer(
        lambda: dense(3),
        tfloop.MultiLabel(3),
        model_dir=tmp_path,
        log_interval=3,
        valid_interval=4,
        verbose=1,
    )
    with contextlib.redirect_stdout(stream()) as output:
        history = trainer.fit(data, data, epochs=2, batch_size=8)
    text, rows = output.getvalue(), support.rows_of(tmp_path)
    events = [
        ("train", 3),
        ("valid", 4),
        ("epoch", 5),
        ("train", 6),
        ("valid", 8),
        ("train", 9),
        ("epoch", 10),
    ]
    assert [(row["event"], row["step"]) for row in rows] == events
    assert [{"event": "epoch", **h} for h in history] == support.steady([rows[2], rows[6]])
    if stream is Terminal:
        for row in history:
            assert re.search(
                rf"5/5[^\r\n]*━[^\r\n]* - loss: {row['loss']:.4f} - auc_roc: {row['auc_roc']:.4f}",
                text,
            )
            assert f" - val_loss: {row['val_loss']:.4f}" in text
    else:
        assert re.fullmatch(r"[ -~\n]*", text)
        pattern = r"epoch 1/2  step 3/5  lr 0.1  [\d.]+ ms/step  \d+ examples/s .* loss (\S+)"
        assert re.search(pattern, text)[1] == f"{rows[0]['loss']:.4f}"


class Scripted(tfloop.Callback):
    def __init__(self, values):
        self.values, self.weights = list(values), []

    def on_validation(self, trainer):
        self.weights.append(trainer.model.get_weights())
        return {"bleu": self.values[len(self.weights) - 1]}


def test_a_callbacks_figure_picks_the_best_cuts_the_rate_and_stops_early(tmp_path):
    data, script = tagged(8), Scripted([1, 3, 2, 2, np.nan, 9])
    callbacks = [script, tfloop.callbacks.ReduceOnPlateau(factor=0.5, patience=2)]
    trainer = support.trainer(
        lambda: dense(3),
        tfloop.MultiLabel(3),
        model_dir=tmp_path,
        monitor="bleu",
        patience=3,
        callbacks=callbacks,
    )
    history = trainer.fit(data, data, epochs=None, batch_size=8)
    assert [row["learning_rate"] for row in history] == [0.1, 0.1, 0.1, 0.1, 0.05]
    assert [row["val_bleu"] for row in support.rows_of(tmp_path)] == [1, 3, 2, 2, None]
    assert_same_weights(tfloop.load_model(tmp_path).get_weights(), script.weights[1])


def test_keras_callbacks_run_at_epochs_and_log_intervals():
    data, batches = tagged(16), []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1)),
        keras.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: batches.append(batch)
        ),
    ]
    trainer = support.trainer(
        lambda: dense(3), tfloop.MultiLabel(3), callbacks=callbacks, log_interval=2
    )
    history = trainer.fit(data, data, epochs=9, batch_size=4)
    assert [row["learning_rate"] for row in history] == pytest.approx([0.1, 0.05, 0.1 / 3])
    assert batches == [1, 3] * 3


def test_a_slow_pipeline_is_called_input_bound(capsys):
    def slow(x, y):
        wait = tf.numpy_function(lambda: time.sleep(0.25) or np.float32(0), [], tf.float32)
        return x + tf.reshape(wait, []), y

    records = Records()
    trainer = support.trainer(
        lambda: dense(3), tfloop.MultiLabel(3), verbose=1, callbacks=[records]
    )
    trainer.fit(batched(tagged(40), 2).map(slow))
    assert records.rows[-1]["input_wait"] > 0.25
    assert "input-bound" in capsys.readouterr().out


def test_fit_writes_nothing_without_a_folder_and_puts_signal_handlers_back(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    before = [
        signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    ]
    support.trainer(lambda: dense(3), tfloop.MultiLabel(3)).fit(tagged(8), batch_size=4)
    assert [
        signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    ] == before
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


X, Y = tagged(8)


@pytest.mark.parametrize(
    ("model", "task", "data", "message"),
    [
        (lambda: dense(4), tfloop.MultiLabel(3), (X, Y), r"output has shape \(None, 4\)"),
        (lambda: dense(3, inputs=5), tfloop.MultiLabel(3), (X, Y), "does not fit the data"),
        (
            lambda: keras.Sequential([keras.layers.Dense(3, "sigmoid")]),
            tfloop.MultiLabel(3),
            (X, Y),
            "ends in a sigmoid",
        ),
        (
            lambda: dense(3),
            tfloop.MultiLabel(3, from_logits=False),
            (X, Y),
            "without an activation",
        ),
        (lambda: dense(3), tfloop.MultiLabel(3), (X, Y[:, 0]), "labels have shape"),
        (lambda: dense(3), tfloop.MultiClass(3), (X, np.arange(8)), "out of range.*0 to 2"),
        (lambda: dense(3), tfloop.MultiLabel(3), (X, Y[:7]), "one row per example"),
        (lambda: dense(3), tfloop.MultiLabel(3), batched((X, Y), 2).repeat(), "steps_per_epoch"),
        (
            lambda: dense(3),
            tfloop.MultiLabel(3),
            batched((X, Y), 2).filter(lambda *_: False),
            "no batch",
        ),
        (lambda: dense(3), tfloop.MultiLabel(3), batched(X, 2), r"\(x, y\)"),
        (
            lambda: dense(3),
            tfloop.MultiClass(3),
            batched((X, np.arange(8)), 2).unbatch(),
            r"\.batch",
        ),
    ],
)
def test_bad_input_names_the_cause(model, task, data, message):
    with pytest.raises(tfloop.InputError, match=message):
        support.trainer(model, task).fit(data, batch_size=4)


def test_a_model_from_outside_the_scope_and_an_unclear_monitor_are_refused():
    outside = dense(3)
    with pytest.raises(tfloop.InputError, match=r"strategy\.scope"):
        support.trainer(lambda: outside, tfloop.MultiLabel(3), 2).fit((X, Y), batch_size=4)
    with pytest.raises(tfloop.InputError, match="val_mine:max"):
        support.trainer(lambda: outside, tfloop.MultiLabel(3), monitor="mine")
    with pytest.raises(tfloop.InputError, match="Did you mean 'val_auc_roc'"):
        support.trainer(lambda: outside, tfloop.MultiLabel(3), monitor="val_aucroc").fit(
            (X, Y), (X, Y), batch_size=4
        )


@pytest.mark.parametrize("case", ["indices", "one-hot", "binary", "multilabel", "tokens"])
def test_the_word_accuracy_means_the_tasks_own(case):
    random = np.random.default_rng(0)
    z, classes = random.normal(size=(20, 3)).astype("float32"), random.integers(0, 3, 20)
    tags, right, metrics = random.random((20, 3)) > 0.5, z.argmax(1) == classes, ["accuracy"]
    task, x, y, expected = {
        "indices": (tfloop.MultiClass(3, metrics=metrics), z, classes, right),
        "one-hot": (tfloop.MultiClass(3, metrics=metrics), z, np.eye(3)[classes], right),
        "binary": (
            tfloop.Binary(metrics=metrics),
            z[:, :1],
            tags[:, 0],
            (z > 0)[:, 0] == tags[:, 0],
        ),
        "multilabel": (tfloop.MultiLabel(3, metrics=metrics), z, tags, (z > 0) == tags),
        "tokens": (
            tfloop.TokenPrediction(0, metrics=metrics),
            z[:, None],
            classes[:, None],
            right[classes > 0],
        ),
    }[case]
    layer = lambda: keras.layers.Dense(x.shape[-1], kernel_initializer="identity")  # noqa: E731
    trainer = support.trainer(lambda: keras.Sequential([layer()]), task, 2)
    assert trainer.evaluate((x, y), batch_size=7)["accuracy"] == pytest.approx(expected.mean())
