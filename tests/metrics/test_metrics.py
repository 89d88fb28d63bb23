"""The metrics, against scikit-learn."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from scipy import special
from sklearn import metrics as oracle
from support import batched, passthrough

import tfloop
from tfloop.metrics import AUC


def areas(y, scores):
    both = [c for c in range(y.shape[1]) if 0 < y[:, c].sum() < len(y)]
    return {
        "auc_roc": np.mean([oracle.roc_auc_score(y[:, c], scores[:, c]) for c in both]),
        "auc_pr": np.mean([oracle.average_precision_score(y[:, c], scores[:, c]) for c in both]),
        "auc_roc_micro": oracle.roc_auc_score(y.ravel(), scores.ravel()),
        "auc_pr_micro": oracle.average_precision_score(y.ravel(), scores.ravel()),
    }


def assert_figures(figures, expected, tolerance=1e-6):
    assert {name: float(figures[name]) for name in expected} == pytest.approx(
        expected, abs=tolerance
    )


def scored(rows=501, classes=4, rate=0.03):
    random = np.random.default_rng(0)
    y = random.random((rows, classes)) < rate
    return (random.normal(size=y.shape) + 2 * y - 1).astype("float32"), y.astype("float32")


HARD = {
    "rare": lambda z: z - 9,
    "ties": np.round,
    "huge": lambda z: z * 1e6,
    "nearly equal": lambda z: 1 + z * 1e-6,
}


@pytest.mark.parametrize("replicas", [1, 3])
def test_multilabel_figures_are_exact(replicas):
    trainer = support.trainer(lambda: passthrough(4), tfloop.MultiLabel(4), replicas)
    for change in HARD.values():
        z, y = scored()
        z = change(z)
        figures = trainer.evaluate(batched((z, y), 50))  # The last batch leaves replicas empty.
        assert_figures(
            figures,
            {**areas(y, z), "f1": oracle.f1_score(y, z > 0, average="macro"), "examples": 501},
        )
        assert figures["loss"] == pytest.approx(
            np.mean(np.logaddexp(0, z.astype(float)) - y * z), rel=1e-6
        )


def test_multiclass_figures_rank_log_probabilities():
    trainer = support.trainer(lambda: passthrough(4), tfloop.MultiClass(4), 2)
    y = np.arange(301) % 4
    for change in HARD.values():
        z = change(np.random.default_rng(1).normal(size=(301, 4)) + np.eye(4)[y]).astype("float32")
        expected = areas(np.eye(4)[y], special.log_softmax(z.astype(float), 1))
        expected["f1"] = oracle.f1_score(y, z.argmax(1), average="macro")
        expected["accuracy"] = oracle.accuracy_score(y, z.argmax(1))
        assert_figures(trainer.evaluate((z, y), batch_size=64), expected)


def test_binary_labels_do_not_broadcast_against_a_column_of_probabilities():
    def model():
        return keras.Sequential([passthrough(1), keras.layers.Activation("sigmoid")])

    z, y = scored(classes=1, rate=0.3)
    figures = support.trainer(model, tfloop.Binary(from_logits=False)).evaluate(
        (z, y[:, 0]), batch_size=64
    )
    p = special.expit(z.astype(float))
    expected = {"loss": oracle.log_loss(y, p), "accuracy": oracle.accuracy_score(y, p > 0.5)}
    assert_figures(figures, {**areas(y, p), **expected, "f1": oracle.f1_score(y, p > 0.5)})


@pytest.mark.parametrize("classes", [1, 4])
def test_running_figures_of_training(classes):
    z, y = scored(2000, classes, rate=0.2)
    z[:30], z[30:60] = 0, 1e-20  # On the threshold, and just above it.
    task = tfloop.MultiLabel(4) if classes > 1 else tfloop.Binary()
    trainer = support.trainer(
        lambda: passthrough(classes), task, 2, lambda: keras.optimizers.SGD(0.0)
    )
    record = trainer.fit((z, y), batch_size=300)[0]
    assert_figures(record, {name: areas(y, z)[name] for name in ("auc_roc", "auc_pr")}, 2e-3)
    assert record["f1"] == pytest.approx(
        np.mean([oracle.f1_score(a, b > 0) for a, b in zip(y.T, z.T)])
    )
    assert record.get("accuracy") == (oracle.accuracy_score(y, z > 0) if classes == 1 else None)


def test_a_class_without_positives_is_left_out_and_named_once(caplog):
    z, y = scored()
    y[:, 2], y[:, 3] = 0, np.arange(len(y)) == 150  # One positive, on replica 1.
    trainer = support.trainer(lambda: passthrough(4), tfloop.MultiLabel(4), 2)
    for _ in range(2):
        figures = trainer.evaluate((z, y), batch_size=200)
    f1 = oracle.f1_score(y, z > 0, labels=[0, 1, 3], average="macro")
    assert_figures(figures, {**areas(y, z), "f1": f1})
    assert caplog.text.count("no positive example: class 2.") == 1


def test_nan_scores_are_reported(caplog):
    z, y = scored()
    z[7, 1] = np.nan
    figures = support.trainer(lambda: passthrough(4), tfloop.MultiLabel(4)).evaluate(
        (z, y), batch_size=200
    )
    assert np.isnan([figures[name] for name in ("loss", "auc_roc", "auc_pr", "f1")]).all()
    assert "scores are NaN" in caplog.text


def test_past_the_capacity_a_histogram_serves_and_says_so(caplog):
    z, y = scored(3000)
    trainer = support.trainer(lambda: passthrough(4), tfloop.MultiLabel(4, auc_capacity=1000), 2)
    assert_figures(
        trainer.evaluate((z[:1000], y[:1000]), batch_size=128), areas(y[:1000], z[:1000])
    )
    assert "histogram" not in caplog.text
    assert_figures(trainer.evaluate((z, y), batch_size=128), areas(y, z), 1e-3)
    assert "histogram" in caplog.text
    assert AUC(527).capacity >= 100_000


def test_counts_stay_exact_past_2_to_the_24():
    metric, rows = AUC(1, capacity=0), 1 << 20
    for _ in range(16):
        metric.update_state(tf.ones([rows]), tf.ones([rows]))
    for _ in range(3):  # A float32 counter would not move.
        metric.update_state([1.0], [1.0])
    metric.update_state([0.0, 1.0], [0.0, -1.0])
    assert float(metric.result()["auc_roc"]) == pytest.approx((2**24 + 3) / (2**24 + 4), abs=1e-15)


@pytest.mark.parametrize("xla", [False, True])
def test_auc_works_in_plain_keras(xla, tmp_path):
    z, y = scored(rate=0.2)
    model = passthrough(4)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=[AUC(4, micro=True)], jit_compile=xla)
    history = model.fit(z, y, batch_size=167, epochs=2, verbose=0).history
    assert_figures({name: values[-1] for name, values in history.items()}, areas(y, z))
    model.save(tmp_path / "model.keras")
    assert (tmp_path / "model.keras").stat().st_size < 2 << 20


class Above(keras.metrics.Metric):
    """Has an argument that its config lacks, and takes a mean that is NaN on an empty batch."""

    def __init__(self, level):
        super().__init__(name="above")
        self.level = level
        self.total = self.add_weight(initializer="zeros", name="total")

    def update_state(self, y, outputs, sample_weight=None):
        share = tf.reduce_mean(tf.cast(outputs > self.level, tf.float32))
        self.total.assign_add(share * tf.cast(tf.size(outputs), tf.float32))

    def result(self):
        return self.total


def test_users_own_loss_and_metrics():
    z, y = scored(65, rate=0.4)
    own = [
        keras.metrics.MeanAbsoluteError(),
        Above(1.0),
        keras.metrics.F1Score("macro", 0.7),
        AUC(4),
    ]
    task = tfloop.MultiLabel(4, loss=keras.losses.MeanSquaredError(), metrics=own)
    trainer = support.trainer(lambda: passthrough(4), task, 2, lambda: keras.optimizers.SGD(0.0))
    record = trainer.fit((z, y), (z[:33], y[:33]), batch_size=32, epochs=2)[-1]
    for prefix, (scores, labels) in {"": (z, y), "val_": (z[:33], y[:33])}.items():
        expected = {
            "loss": oracle.mean_squared_error(labels, scores),
            "mean_absolute_error": oracle.mean_absolute_error(labels, scores),
            "above": np.sum(scores > 1),
            "f1_score": oracle.f1_score(labels, scores > 0.7, average="macro"),
        }
        assert_figures(record, {prefix + name: value for name, value in expected.items()}, 1e-5)
    assert record["val_auc_pr"] == pytest.approx(areas(y[:33], z[:33])["auc_pr"], abs=1e-6)
