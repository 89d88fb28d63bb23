"""Exact AUCs that are ranked on the replicas, against scikit-learn."""

import json

import numpy as np
import pytest
import support
import tensorflow as tf
from loop.test_gpu import trainer_on
from metrics.test_metrics import HARD, areas, assert_figures, scored
from scipy import special
from sklearn import metrics as oracle

import tfloop
from tfloop.metrics import device_ranking


def scorer(where, task, classes=4):
    return trainer_on(where, lambda: support.passthrough(classes), task=task)


def areas_of_known(y, scores, known):
    columns = [(y[known[:, c], c], scores[known[:, c], c]) for c in range(y.shape[1])]
    return {
        "auc_roc": np.mean([oracle.roc_auc_score(*column) for column in columns]),
        "auc_pr": np.mean([oracle.average_precision_score(*column) for column in columns]),
        "auc_roc_micro": oracle.roc_auc_score(y[known], scores[known]),
        "auc_pr_micro": oracle.average_precision_score(y[known], scores[known]),
    }


def test_hard_scores_are_ranked_exactly(strategy):
    trainer = scorer(strategy, tfloop.MultiLabel(4))
    for change in (*HARD.values(), np.zeros_like, lambda z: np.sign(z) * 0.0):
        z, y = scored()
        z = change(z)
        # The last batch leaves replicas empty.
        assert_figures(trainer.evaluate((z, y), batch_size=50), areas(y, z), 1e-12)


@pytest.mark.parametrize("rate", [0.03, 0.9])
def test_many_chunks_and_rounds_give_the_same(strategy, rate, monkeypatch):
    monkeypatch.setattr(device_ranking, "_SCORES_IN_A_CHUNK", 256)
    monkeypatch.setattr(device_ranking, "_POSITIVES_IN_A_ROUND", int(600 * rate))
    z, y = scored(rate=rate)
    z = np.round(z, 1)
    figures = scorer(strategy, tfloop.MultiLabel(4)).evaluate((z, y), batch_size=100)
    assert_figures(figures, areas(y, z), 1e-12)


def test_unknown_labels_are_left_out(strategy):
    z, y = scored(rate=0.2)
    z = np.round(z, 1)
    known = np.random.default_rng(1).random(y.shape) < 0.6
    trainer = scorer(strategy, tfloop.MultiLabel(4, ignore_label=-1))
    figures = trainer.evaluate((z, np.where(known, y, -1)), batch_size=64)
    assert_figures(figures, areas_of_known(y, z, known), 1e-12)


def test_classes_that_exclude_each_other_rank_by_log_probability(strategy):
    trainer = scorer(strategy, tfloop.MultiClass(4))
    y = np.arange(301) % 4
    logits = np.random.default_rng(1).normal(size=(301, 4)) + np.eye(4)[y]
    logits[150:] = logits[:151]  # Equal rows tie, whichever replica holds them.
    for name in ("rare", "huge", "nearly equal"):
        z = HARD[name](logits).astype("float32")
        expected = areas(np.eye(4)[y], special.log_softmax(z.astype(float), 1))
        assert_figures(trainer.evaluate((z, y), batch_size=64), expected)


def test_a_class_without_positives_and_data_without_any(strategy):
    trainer = scorer(strategy, tfloop.MultiLabel(4))
    z, y = scored()
    y[:, 0] = 0
    y[:, 3] = 1
    assert_figures(trainer.evaluate((z, y), batch_size=200), areas(y, z), 1e-12)
    assert np.isnan(trainer.evaluate((z, 0 * y), batch_size=200)["auc_roc"])


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_pooled_windows_are_ranked_by_clip(strategy, pooling, tmp_path):
    path = support.tone_records(tmp_path / "tones", 30)
    clips = tfloop.data.TFRecords(path, window_seconds=0.25, pooling=pooling)
    trainer = trainer_on(strategy, lambda: support.dense(3, inputs=1000), task=tfloop.MultiClass(3))
    figures = trainer.evaluate(clips, batch_size=7)
    scores = special.log_softmax(trainer.predict(clips, batch_size=7).astype(float), 1)
    assert_figures(figures, areas(np.eye(3)[np.arange(30) % 3], scores))


def test_no_score_is_read_back(strategy, monkeypatch):
    trainer = scorer(strategy, tfloop.MultiLabel(4))
    data = scored(5000, rate=0.3)
    trainer.evaluate(data, batch_size=500)
    sizes = []
    tensor_class = type(tf.constant(0))
    read = tensor_class._numpy

    def counted_read(tensor):
        sizes.append(tensor.shape.num_elements())
        return read(tensor)

    monkeypatch.setattr(tensor_class, "_numpy", counted_read)
    trainer.evaluate(data, batch_size=500)
    assert 0 < max(sizes) <= 32


WORKER = """
import json, sys, keras, numpy as np, tfloop
from tfloop.cluster.replica_group import ReplicaGroup
strategy = tfloop.make_strategy()
stored = np.load(sys.argv[1])

def evaluate():
    with strategy.scope():
        same = keras.layers.Dense(4, use_bias=False, kernel_initializer="identity")
        model = keras.Sequential([keras.Input([4]), same])
        task = tfloop.MultiLabel(4, ignore_label=-1)
        trainer = tfloop.Trainer(model, keras.optimizers.SGD(), task, verbose=0)
    return trainer.evaluate((stored["z"], stored["y"]), batch_size=50)

by_numpy = evaluate()
ReplicaGroup.on_host = False  # As for workers with GPUs.
by_graphs = evaluate()
print("figures", json.dumps([by_numpy, by_graphs]))
"""


@pytest.mark.slow
def test_three_workers_each_rank_their_own_scores(tmp_path):
    z, y = scored(rate=0.1)
    z = np.round(z, 1)
    known = np.random.default_rng(1).random(y.shape) < 0.8
    np.savez(tmp_path / "data.npz", z=z, y=np.where(known, y, -1))
    argv = ["-c", WORKER, str(tmp_path / "data.npz")]
    with support.started(argv, support.tf_configs(3)) as workers:
        outputs = support.ended(workers, 0, 0, 0)
    for output in outputs:
        for figures in json.loads(output.partition("figures ")[2].splitlines()[0]):
            assert_figures(figures, areas_of_known(y, z, known), 1e-12)
