"""AudioSet's real TFRecords."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from sklearn import metrics as oracle

import tfloop
from tfloop.data import TFRecords

pytestmark = pytest.mark.slow


def test_audioset_figures_equal_scikit_learns(real_data):
    def model():
        layers = [keras.layers.Rescaling(1 / 64, -2), keras.layers.GlobalAveragePooling1D()]
        head = keras.layers.Dense(527, bias_initializer=keras.initializers.Constant(-5))
        return keras.Sequential([*layers, keras.layers.Dense(256, "relu"), head])

    train, valid = (real_data / "audioset" / name for name in ("bal_train", "eval"))
    trainer = support.trainer(model, tfloop.MultiLabel(527), 2, lambda: keras.optimizers.Adam(5e-3))
    last = trainer.fit(TFRecords(train), TFRecords(valid), epochs=2, batch_size=128)[-1]
    assert (last["examples"], last["val_examples"]) == (22_160, 20_371)
    assert last["val_auc_roc"] > 0.92

    y = np.zeros((20_371, 527), bool)
    records = (
        tf.data.TFRecordDataset(sorted(map(str, valid.iterdir())))
        .batch(len(y))
        .get_single_element()
    )
    for row, record in zip(y, records.numpy()):
        labels = tf.train.SequenceExample.FromString(record).context.feature["labels"]
        row[list(labels.int64_list.value)] = True
    scores = trainer.predict(TFRecords(valid), batch_size=128)
    roc, pr = oracle.roc_auc_score(y, scores), oracle.average_precision_score(y, scores)
    assert (last["val_auc_roc"], last["val_auc_pr"]) == pytest.approx((roc, pr), abs=1e-6)

    (running,) = [m for m in tfloop.MultiLabel(527).make_metrics(training=True) if m.name == "auc"]
    running.update_state(y, scores)
    figures = {name: float(value) for name, value in running.result().items()}
    assert figures == {
        "auc_roc": pytest.approx(roc, abs=2e-3),
        "auc_pr": pytest.approx(pr, abs=5e-3),
        "f1": pytest.approx(oracle.f1_score(y, scores > 0, average="macro")),
    }


def test_small_on_fsdd_is_the_same_on_one_and_three_replicas(real_data, tmp_path):
    manifest = f"--manifest={real_data}/fsdd/manifest.csv"
    support.python("-m", "tfloop.prepare", manifest, f"--output_dir={tmp_path}")
    flags = [f"--flagfile={tmp_path}/data.cfg", "--valid_files=", "--replica_invariant"]
    flags += ["--optimizer=sgd", "--epochs=5", "--steps_per_epoch=1", "--keep_every_epochs=1"]
    # At a high rate, one ReLU that rounding tips the other way soon grows past any bound.
    flags += ["--learning_rate=0.003", "--schedule=constant", "--nojit_compile"]
    for count in (1, 3):
        support.job("train", *flags, f"--cpu_replicas={count}", f"--model_dir={tmp_path}/{count}")
    for step, tolerance in ((1, 1e-6), (5, 1e-4)):
        one, three = (np.load(f"{tmp_path}/{n}/checkpoints/epoch-0000{step}.npz") for n in (1, 3))
        names = [name for name in one if name.startswith("weights/")]
        support.assert_same_weights(
            *([run[name] for name in names] for run in (one, three)), tolerance
        )
