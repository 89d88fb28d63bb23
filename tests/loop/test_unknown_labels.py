"""Records with unknown labels are judged by a copy of the task, and the user's stays as it is."""

import json

import keras
import numpy as np
import pytest
import support

import tfloop

CLIPS = 8
CLASSES = 3
RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(CLIPS, CLASSES)).astype("float32")
LABELS = (RANDOM.random((CLIPS, CLASSES)) < 0.5).astype("float32")
KNOWN = RANDOM.random((CLIPS, CLASSES)) < 0.7
KNOWN[:, 0] = True
LOSSES = np.logaddexp(0, LOGITS) - LABELS * LOGITS  # The cross-entropy of each label.


def records(path, *, with_unknown):
    """Returns clips of one frame each, which holds the logits."""
    labels = np.where(KNOWN, LABELS, -1) if with_unknown else LABELS
    rows = [support.example(audio=x, label=y.astype(float)) for x, y in zip(LOGITS, labels)]
    marks = {"ignore_label": -1} if with_unknown else {}
    path = support.write_records(path, rows)
    return tfloop.data.TFRecords(path, feature_shape=[CLASSES], **marks)


def still_trainer(task, **options):
    """Returns a trainer whose model gives its inputs as the logits, and never changes."""

    def model():
        dense = keras.layers.Dense(CLASSES, use_bias=False, kernel_initializer="identity")
        return keras.Sequential([keras.layers.Flatten(), dense])

    return support.trainer(model, task, optimizer=lambda: keras.optimizers.SGD(0.0), **options)


def stored_ignore_label(folder):
    return json.loads((folder / "model.json").read_text())["task"]["ignore_label"]


def test_training_on_them_leaves_the_task_alone_and_nan_unknown_from_then_on(tmp_path):
    task = tfloop.MultiLabel(CLASSES, metrics=[])
    before = dict(vars(task))
    trainer = still_trainer(task, model_dir=tmp_path / "run")
    (epoch,) = trainer.fit(records(tmp_path / "train", with_unknown=True), batch_size=4)
    assert epoch["loss"] == pytest.approx(LOSSES[KNOWN].mean())
    assert stored_ignore_label(tmp_path / "run") == "nan"

    arrays = (LOGITS[:, None], np.where(KNOWN, LABELS, np.nan))
    assert trainer.evaluate(arrays, batch_size=4)["loss"] == pytest.approx(LOSSES[KNOWN].mean())
    assert trainer.task is task
    assert vars(task) == before


def test_the_validation_data_alone_may_have_them(tmp_path):
    task = tfloop.MultiLabel(CLASSES, metrics=[])
    trainer = still_trainer(task, model_dir=tmp_path / "run")
    valid = records(tmp_path / "valid", with_unknown=True)
    (epoch,) = trainer.fit((LOGITS[:, None], LABELS), valid, batch_size=4)
    assert epoch["loss"] == pytest.approx(LOSSES.mean())
    assert epoch["val_loss"] == pytest.approx(LOSSES[KNOWN].mean())
    assert stored_ignore_label(tmp_path / "run") == "nan"
    assert task.ignore_label is None


def test_a_later_evaluation_may_be_the_first_to_have_them(tmp_path):
    task = tfloop.MultiLabel(CLASSES, metrics=[keras.metrics.BinaryAccuracy(threshold=0)])
    trainer = still_trainer(task)
    is_right = (LOGITS > 0) == LABELS
    for with_unknown, counted in ((False, np.ones_like(KNOWN)), (True, KNOWN)):
        data = records(tmp_path / str(with_unknown), with_unknown=with_unknown)
        metrics = trainer.evaluate(data, batch_size=4)
        assert metrics["loss"] == pytest.approx(LOSSES[counted].mean())
        assert metrics["binary_accuracy"] == pytest.approx(is_right[counted].mean())
    assert task.ignore_label is None
