"""Unknown labels, regression and several heads, against scikit-learn and plain loops."""

import csv
import io
import json

import keras
import numpy as np
import pytest
import real_labels
import soundfile
import support
import tensorflow as tf
from scipy import special
from sklearn import metrics
from support import TINY, assert_same_weights, batched, example, job, write_records

import tfloop
from tfloop import InputError
from tfloop.analysis import evaluation, thresholds
from tfloop.analysis.bootstrap import Resampler
from tfloop.analysis.scores import Scores


def by_label(function, truth, said, known):
    return np.mean([function(truth[k, c], said[k, c]) for c, k in enumerate(known.T)])


def tag_figures(truth, scores, known):
    figures = {"f1": by_label(metrics.f1_score, truth, (scores > 0.5) * 1.0, known)}
    for name, area in (("roc", metrics.roc_auc_score), ("pr", metrics.average_precision_score)):
        figures[f"auc_{name}"] = by_label(area, truth, scores, known)
        figures[f"auc_{name}_micro"] = area(truth[known], scores[known])
    return figures


def value_figures(truth, said):
    functions = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
    arrays = np.float64(truth), np.float64(said), ~np.isnan(truth)
    return {name: by_label(f, *arrays) for name, f in zip(("mae", "rmse", "r2"), functions)}


def assert_as_scikit_learn(found):
    x, y = real_labels.data()
    tags, kinds = special.expit(np.float64(x["tags"])), special.softmax(np.float64(x["kind"]), 1)
    known, told = y["tags"] >= 0, y["kind"] >= 0
    heads = {
        "tags": tag_figures(y["tags"], tags, known),
        "tempo": value_figures(y["tempo"], x["tempo"]),
    }
    heads["tags"]["loss"] = metrics.log_loss(y["tags"][known], tags[known])
    heads["tempo"]["loss"] = np.nanmean(np.float64(y["tempo"] - x["tempo"]) ** 2)
    heads["kind"] = {
        "loss": metrics.log_loss(y["kind"][told], kinds[told]),
        "accuracy": metrics.accuracy_score(y["kind"][told], kinds[told].argmax(1)),
        "auc_roc": metrics.roc_auc_score(y["kind"][told], kinds[told], multi_class="ovr"),
        "examples": told.sum(),
    }
    expected = {f"{head}_{name}": value for head in heads for name, value in heads[head].items()}
    expected["loss"] = expected["tags_loss"] + expected["kind_loss"] + expected["tempo_loss"] / 2
    for name, value in expected.items():
        assert found[f"val_{name}"] == pytest.approx(value, abs=1e-6), name
        if "micro" not in name:  # The running AUCs come from a histogram.
            assert found[name] == pytest.approx(value, abs=2e-3 if "auc" in name else 1e-6), name


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 3])
def test_every_heads_figures_are_scikit_learns(replicas):
    assert_as_scikit_learn(real_labels.epoch_metrics(support.strategy(replicas)))


@pytest.mark.slow
def test_and_on_two_workers():
    with support.started([real_labels.__file__], support.tf_configs(2)) as workers:
        for output in support.ended(workers, 0, 0):
            assert_as_scikit_learn(json.loads(next(l for l in output.splitlines() if l[:1] == "{")))  # noqa: E741


def plain_losses(y, outputs):
    """Each head's mean over the labels that are known."""
    known, told, given = y["tags"] >= 0, y["kind"] >= 0, ~tf.math.is_nan(y["tempo"])
    losses = [
        tf.nn.sigmoid_cross_entropy_with_logits(
            tf.cast(y["tags"][known], "float32"), outputs["tags"][known]
        ),
        tf.nn.sparse_softmax_cross_entropy_with_logits(y["kind"][told], outputs["kind"][told]),
        0.5 * tf.square(y["tempo"][given] - outputs["tempo"][given]),
    ]
    return sum(tf.reduce_sum(each) / max(len(each), 1) for each in losses)


@pytest.mark.slow
def test_a_multi_task_run_equals_a_plain_loop_and_opens_again(tmp_path):
    x, y = real_labels.data(23)
    x["tempo"][:, 0] -= 1e6
    y["tempo"][:, 0] -= 1e6
    data, model = batched((x, y), 7), real_labels.model()  # The last batch leaves a replica out.
    for inputs, labels in data.repeat(2):
        with tf.GradientTape() as tape:
            loss = plain_losses(labels, model(inputs))
        for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights)):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
    keywords = {"model_dir": tmp_path, "monitor": "val_tempo_r2", "jit_compile": None}
    trainer = support.trainer(real_labels.model, real_labels.task(), 3, **keywords)
    history = trainer.fit(data, data, epochs=2)
    assert_same_weights(trainer.model.weights, model.weights, 1e-5)
    assert trainer.best["value"] == max(epoch["val_tempo_r2"] for epoch in history)
    run = tfloop.Run(tmp_path)
    figures = run.evaluate(data, weights="last")
    assert figures["loss"] == pytest.approx(history[-1]["val_loss"], abs=1e-6)
    scores = run.predict(x, weights="last").scores["kind"]
    np.testing.assert_allclose(scores, special.softmax(model(x)["kind"], 1), atol=1e-5)


@pytest.mark.parametrize("loss", [None, keras.losses.BinaryCrossentropy(from_logits=True)])
def test_masked_and_weighted_labels_equal_a_plain_loop(loss, caplog):
    x, y = support.tagged(19)
    random = np.random.default_rng(1)
    weights, known = random.random(y.shape, "f") + 0.5, random.random(y.shape) < 0.6
    model = support.dense(3)
    for rows in (slice(0, 8), slice(8, 16), slice(16, 19)):
        with tf.GradientTape() as tape:
            losses = (
                tf.nn.sigmoid_cross_entropy_with_logits(y[rows], model(x[rows])) * weights[rows]
            )
            mean = tf.reduce_mean(losses[known[rows]])
        for weight, gradient in zip(model.weights, tape.gradient(mean, model.weights)):
            weight.assign_sub(0.1 * gradient)
    own = [keras.metrics.BinaryAccuracy(threshold=0), keras.metrics.Recall(0, name="recall"), "acc"]
    task = tfloop.MultiLabel(3, ignore_label=np.nan, loss=loss, metrics=own)
    trainer, data = (
        support.trainer(lambda: support.dense(3), task, 2),
        (x, np.where(known, y, np.nan), weights),
    )
    last = trainer.fit(batched(data, 8), batched(data, 8))[0]
    assert_same_weights(trainer.model.weights, model.weights, 1e-6)
    truth, said = y[known], np.array(model(x))[known] > 0
    assert last["val_recall"] == pytest.approx(metrics.recall_score(truth, said))
    assert [last["val_binary_accuracy"], last["val_acc"]] == pytest.approx(
        [np.mean(truth == said)] * 2
    )
    assert "ignore_label" not in caplog.text


def test_a_task_of_the_users_may_have_an_ignore_label_of_its_own():
    class Frames(tfloop.Task):
        ignore_label = -1

        def loss(self, y, outputs):
            return tf.where(y == self.ignore_label, 0.0, tf.abs(y - outputs))

    x, y = support.tagged(8)
    y, trainer = 2 * y - 1, support.trainer(lambda: support.dense(3), Frames())
    found = trainer.evaluate((x, y), batch_size=4)["loss"]
    assert found == pytest.approx(np.mean(abs(y - np.array(trainer.model(x))) * (y > 0)))


def test_a_users_task_as_a_head_is_a_mean_over_the_examples_that_it_knows_whole():
    class Distance(tfloop.Task):
        ignore_label = np.nan

        def loss(self, y, outputs):
            return tf.square(y - outputs)

    def with_head():
        inputs = keras.Input([6])
        return keras.Model(inputs, {"a": support.dense(3)(inputs)})

    x, y = support.tagged(8)
    y[:3, 0], model = np.nan, support.dense(3)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(y[3:] - model(x[3:])))
    expected = [w - 0.1 * g for w, g in zip(model.weights, tape.gradient(loss, model.weights))]
    trainer = support.trainer(with_head, tfloop.MultiTask({"a": Distance()}))
    trainer.fit((x, {"a": y}), batch_size=8)
    assert_same_weights(trainer.model.weights, expected, 1e-6)


def test_zero_weights_get_one_warning_and_a_strange_label_a_hint(caplog):
    x, y = support.tagged(8)
    trainer = support.trainer(lambda: support.dense(3), tfloop.MultiLabel(3))
    trainer.fit((x, y, y), (x, y, y), epochs=2, batch_size=4)
    assert caplog.text.count("ignore_label") == 1
    with pytest.raises(InputError, match="give it as ignore_label"):
        trainer.evaluate((x, y - 1), batch_size=4)


def test_resamples_and_thresholds_leave_unknown_labels_out():
    random = np.random.default_rng(0)
    truth, known = random.random((2, 60, 3)) < 0.5
    scores, drawn = (
        np.round(random.random((60, 3)) / 2 + truth / 4, 1),
        random.integers(60, size=60),
    )
    scored = Scores(
        "multilabel", list("abc"), list(map(str, range(60))), truth & known, scores, known
    )
    found = Resampler(scored).metrics(np.bincount(drawn, minlength=60)[:, None])
    expected = tag_figures(truth[drawn], scores[drawn], known[drawn])
    assert all(
        found[name][0] == pytest.approx(expected[name]) for name in ("auc_roc", "auc_pr", "f1")
    )
    tuned = evaluation.evaluate(scored, thresholds=thresholds.tune(scored), resamples=0).per_class
    for c, k in enumerate(known.T):
        best = max(metrics.f1_score(truth[k, c], scores[k, c] >= cut) for cut in scores[k, c])
        assert tuned[c]["f1_tuned"] == pytest.approx(best)


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def partial(tmp_path_factory):
    """The same labels twice: marked with -1, and with junk under a mask."""
    x, y = support.tagged(60)
    known = np.random.default_rng(0).random(y.shape) < 0.6
    rows = [
        example(
            audio=x[i], tags=np.where(k, y[i], -1), raw=np.where(k, y[i], 7), seen=k * 1, id=str(i)
        )
        for i, k in enumerate(known)
    ]
    return write_records(tmp_path_factory.mktemp("partial") / "a.tfrecord", rows), x, y, known


def test_marks_and_masks_in_records_give_the_same_right_run(partial, tmp_path):
    path, _, y, known = partial
    flags = [
        f"--train_files={path}",
        f"--valid_files={path}",
        f"--model={TINY}:linear",
        "--epochs=2",
    ]
    flags += [
        "--learning_rate=0.1",
        "--batch_size=8",
        "--mixup=0.3",
        "--balance",
        "--nojit_compile",
    ]
    flags += ["--class_weights=balanced"]
    with pytest.raises(InputError, match="give --ignore_label=-1"):
        job("train", *flags, f"--model_dir={tmp_path}/a", "--label_format=multi_hot")
    assert "Unknown:" in job("train", *flags, f"--model_dir={tmp_path}/a", "--ignore_label=-1")
    job(
        "train",
        *flags,
        f"--model_dir={tmp_path}/b",
        "--label_key=raw",
        "--mask_key=seen",
        "--label_format=multi_hot",
    )
    support.assert_same_run(tmp_path / "a", tmp_path / "b")
    run = tfloop.Run(tmp_path / "b")
    scored, figures = run.predict(path, with_labels=True), run.evaluate(path)
    np.testing.assert_array_equal(scored.labels, np.where(known, y, np.nan))
    for name, value in tag_figures(y, scored.scores, known).items():
        assert figures[name] == pytest.approx(value, abs=1e-6)
    assert figures["auc_pr"] > 0.7 and figures["examples"] == known.any(1).sum()

    other = run.evaluate(path, label_key="seen", mask_key="none", resamples=0)["auc_roc"]
    assert other == pytest.approx(metrics.roc_auc_score(known, scored.scores))
    cuts = json.loads((tmp_path / "b/best/thresholds.json").read_text())["thresholds"]
    rows = table(
        job(
            "predict",
            f"--model_dir={tmp_path}/b",
            f"--files={path}",
            "--thresholded",
            "--with_labels",
        )
    )
    assert {(int(r["id"]), int(r["label"])) for r in rows if r["label"]} == set(
        zip(*np.nonzero(scored.scores >= cuts))
    )
    truths = [
        ";".join(f"{c}{'' if k[c] else '?'}" for c in range(3) if row[c] or not k[c])
        for row, k in zip(y, known)
    ]
    assert {r["id"]: r["truth"] for r in rows} == {str(i): truth for i, truth in enumerate(truths)}


def test_mixup_gives_no_label_where_either_clips_is_unknown(partial):
    path, *_, known = partial
    source = tfloop.data.TFRecords(path, ignore_label=-1, mixup=1.0)
    loader = support.loader(source, "train", 16, seed=0)
    clips = np.flatnonzero(known.any(1))[loader.inner.plan(0, slice(0, 16)).clips]
    np.testing.assert_array_equal(
        np.isnan(loader.load(0).y), ~(known[clips[:-1]] & known[clips[1:]])
    )


def test_an_unknown_class_leaves_its_clip_out_or_the_other_tags_open(tmp_path):
    def read(labels, **keywords):
        rows = [example(audio=np.ones(3), label=label, id=str(i)) for i, label in enumerate(labels)]
        source = tfloop.data.TFRecords(write_records(tmp_path / f"{len(labels)}", rows), **keywords)
        return source.ids, source.class_names, np.nan_to_num(source.labels, nan=-1).tolist()

    assert read(["?", "owl", "cat"], ignore_label="?") == (
        ["1", "2"],
        ["cat", "owl"],
        [[0, 1], [1, 0]],
    )
    assert read([0, -1, 1, 1], ignore_label=-1) == (["0", "2", "3"], ["1"], [[0], [1], [1]])
    assert read([[0, 2], [1, 9]], ignore_label=9)[2] == [[1, 0, 1], [-1, 1, -1]]


@pytest.mark.slow
def test_a_regression_from_a_manifest_to_an_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, lines = np.random.default_rng(0), ["path,pitch,valence"]
    values = np.float32(np.round(random.random((40, 2)) * [3, 1] + [1000, 0], 3))
    values[::7, 1] = np.nan
    for i, (pitch, valence) in enumerate(values):
        soundfile.write(f"{i:02}.wav", support.tone(pitch - 1000, 900, random), support.RATE)
        lines.append(f"{i:02}.wav,{pitch!s},{'' if np.isnan(valence) else str(valence)}")
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="is no number"):
        tfloop.prepare_data(manifest="a.csv", label_column="path", output_dir="x", regression=True)
    job(
        "prepare",
        "--manifest=a.csv",
        "--label_column=pitch,valence",
        "--output_dir=data",
        "--regression",
    )
    said = job(
        "train", "--flagfile=data/data.cfg", "--model_dir=run", "--epochs=12", "--batch_size=6"
    )
    assert "regression, 2 outputs: pitch; valence" in said
    run = tfloop.Run("run")
    scored, figures = (
        run.predict("data/*.tfrecord", with_labels=True),
        run.evaluate("data/*.tfrecord"),
    )
    np.testing.assert_array_equal(scored.labels, values[[int(name[:2]) for name in scored.ids]])
    for name, value in value_figures(scored.labels, scored.scores).items():
        assert figures[f"{name}_low"] < figures[name] == pytest.approx(value, abs=1e-5)
    assert figures.per_class[0]["r2"] > 0.5 and "Largest errors" in run.report(figures).read_text()
    assert "pitch" in job("evaluate", "--model_dir=run", "--files=data/valid-*")
    served = tf.saved_model.load(str(run.export("saved")))
    clip = soundfile.read("00.wav", dtype="float32")[0]
    np.testing.assert_allclose(served.serve(clip[None]), run.predict("00.wav").scores, atol=1e-3)


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([0.2, 0.7, 0.4, 0.9], "regression"),
        ([120.0, 90.0, 77.0], "regression"),
        ([[-0.5, 0.1], [0.2, 0.3]], "regression"),
        ([0.0, 1.0, 1.0, 0.5], "binary"),
        ([0.0, 1.0, 2.0], "multiclass"),
        ([[0.9, 0.4], [0.2, 0.3]], "multilabel"),
    ],
)
def test_describe_tells_measures_from_classes(labels, task, tmp_path):
    path = write_records(tmp_path / "a", [example(audio=np.ones(9), valence=v) for v in labels])
    assert f"--task={task}" in job("describe", f"--files={path}", "--label_key=valence")
