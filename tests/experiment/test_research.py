"""Comparing runs, cross-validation and finding settings."""

import csv
import json
import os
import re
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import soundfile
import support
from scipy import special, stats
from sklearn import metrics
from support import ROOT, TINY, example, job, rows_of, write_records

import tfloop
from tfloop import InputError
from tfloop.analysis import comparison
from tfloop.analysis.scores import Scores
from tfloop.data.clips import folds, opening
from tfloop.data.settings import DataSettings
from tfloop.experiment import settings
from tfloop.experiment.training import rate_finder

LABELS = np.arange(90) % 3
X = np.random.default_rng(0).normal(size=(90, 6)) + 1.5 * np.eye(6)[LABELS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = [
        example(audio=X[i], label=int(LABELS[i]), id=f"c{i}", site=f"s{i // 6}", take=i % 2)
        for i in range(90)
    ]
    return write_records(tmp_path_factory.mktemp("data") / "a.tfrecord", rows)


def flags(data, *more):
    usual = [f"--train_files={data}", f"--model={TINY}:linear", "--epochs=2", "--batch_size=10"]
    return [*usual, "--nojit_compile", "--notensorboard", "--learning_rate=0.1", *more]


def test_students_quantile_is_scipys():
    for freedom in (1, 2.5, 8, 100, 5000):
        assert comparison.student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "luck"), [((1, 1), 0), ((5, 5), 0.15)])
def test_the_intervals_cover_the_truth(seeds, luck):
    """The quick form of benchmarks/intervals.py, whose bounds allow for its few trials."""
    coverage = runpy.run_path(str(ROOT / "benchmarks" / "intervals.py"))["coverage"]
    assert all(0.91 < share < 0.985 for share in coverage(seeds, luck, 250, 100).values())


def test_a_paired_interval_is_that_of_the_clips_differences():
    random = np.random.default_rng(0)
    truth = random.normal(size=(400, 1))
    a = truth + random.normal(size=truth.shape)
    b = a + 0.1 * random.normal(size=truth.shape)
    sides = ([Scores("regression", ["y"], ["id"] * 400, truth, said)] for said in (a, b))
    found, gaps = comparison.compare(*sides, 2000).metrics["mae"], abs(b - truth) - abs(a - truth)
    assert found.difference == pytest.approx(gaps.mean())
    assert found.high - found.low == pytest.approx(2 * 1.96 * stats.sem(gaps)[0], rel=0.05)


def test_compare(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, more in {
        "a-0": [],
        "a-1": ["--seed=1"],
        "b<b>": ["--top_labels=3", "--learning_rate=1e-4", "--steps_per_epoch=1"],
    }.items():
        job("train", *flags(data, f"--model_dir={name}", *more))
    given = ["--model_dirs=b<b>,a-*", f"--files={data}", "--resamples=100"]
    found = json.loads(job("compare", *given, "--json"))
    scores = [tfloop.Run(name).predict(data).scores for name in ("b<b>", "a-0", "a-1")]
    a, *b = (metrics.roc_auc_score(LABELS, each, multi_class="ovr") for each in scores)
    assert found["auc_roc"]["difference"] == pytest.approx(np.mean(b) - a, abs=1e-6)
    assert all(each["low"] < each["difference"] < each["high"] for each in found.values())
    said = job("compare", *given, "--report=page.html")
    assert re.search(r"learning_rate +0.0001 +0.1", said) and "B is better" in said
    assert "b&lt;b&gt;" in (page := (tmp_path / "page.html").read_text()) and page.count("<img") > 4
    job("train", *flags(data, "--model_dir=c", "--top_labels=2", "--epochs=1"))
    for sides, message in {
        "a-0,c": "cannot be compared",
        "a-0": "two sides",
        "a-0,z*": "no run",
    }.items():
        with pytest.raises(InputError, match=message):
            job("compare", f"--model_dirs={sides}", f"--files={data}")


def test_folds_are_stratified_and_keep_groups_whole(data):
    clips = opening.open_and_infer([data], DataSettings(), opening.Part(), True)
    splits = [folds.split(clips, 5, fold, 0.2, "site", None) for fold in range(1, 6)]
    assert sorted(np.concatenate([each.held_out.records for each in splits])) == list(range(90))
    for each in splits:
        sites = [set(part.records // 6) for part in each[:3]]
        assert sum(map(len, sites)) == len(set.union(*sites)) == 15 and len(each.valid) in (12, 18)
    for fold in range(1, 6):
        held = folds.split(clips, 5, fold, None, None, None).held_out
        assert np.bincount(LABELS[held.records]).tolist() == [6, 6, 6]
    assert set(folds.split(clips, 2, 2, 0.1, None, "take").held_out.records % 2) == {1}
    for count, keys, message in [
        (3, (None, "take"), "have 2 folds"),
        (16, ("site", None), "in 15"),
    ]:
        with pytest.raises(InputError, match=message):
            folds.split(clips, count, 1, None, *keys)


@pytest.mark.slow
def test_cross_validation_by_an_array_and_continued(data, tmp_path):
    given = flags(
        data, f"--model_dir={tmp_path}", "--folds=3", "--group_key=site", "--fold_key=none"
    )
    env = {**os.environ, "SLURM_ARRAY_TASK_ID": "2", "PYTHON": sys.executable}
    task = subprocess.run(
        ["bash", ROOT / "examples/folds.sbatch", *given], env=env, capture_output=True
    )
    assert b"waits for fold 1, 3" in task.stdout, task.stderr
    with pytest.raises(InputError, match="--batch_size was 10"):
        job("train", *given, "--fold=1", "--batch_size=5")
    said = job("train", f"--model_dir={tmp_path}")
    assert "fold-2 is done" in said and "On the held-out folds" in said
    rows = list(csv.DictReader((tmp_path / "out_of_fold.csv").read_text().splitlines()))
    assert sorted(row["id"] for row in rows) == sorted(f"c{i}" for i in range(90))
    accuracies = []
    for fold in "123":
        own, run = (
            [row for row in rows if row["fold"] == fold],
            tfloop.Run(tmp_path / f"fold-{fold}"),
        )
        clips, (kernel, bias) = (
            [int(row["id"][1:]) for row in own],
            tfloop.load_model(run.model_dir).get_weights(),
        )
        scores = special.softmax(X[clips] @ kernel + bias, 1)
        np.testing.assert_allclose(
            [[float(row[c]) for c in "012"] for row in own], scores, atol=1e-5
        )
        assert [int(row["truth"]) for row in own] == LABELS[clips].tolist()
        accuracies.append(np.mean(scores.argmax(1) == LABELS[clips]))
        assert run.history[-1]["examples"] + run.history[-1]["val_examples"] + len(own) == 90
    found = json.loads((tmp_path / "folds.json").read_text())["accuracy"]
    expected = [np.mean(accuracies), np.std(accuracies, ddof=1), *accuracies]
    assert [found["mean"], found["std"], *found["values"]] == pytest.approx(expected)
    job("train", f"--model_dir={tmp_path}/fold-1", "--epochs=3")
    assert rows_of(tmp_path / "fold-1")[-1]["epoch"] == 3


def test_prepare_stores_groups_and_folds_and_a_backbone_embeds_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFLOOP_CACHE_DIR", "cache")
    for i in range(24):
        soundfile.write(
            f"{i}.wav", support.tone(i % 2, 400, np.random.default_rng(i)), support.RATE
        )
    lines = [f"{i}.wav,{i % 2},p{i // 4},{1 + i // 12}" for i in range(24)]
    (tmp_path / "a.csv").write_text("\n".join(["path,label,speaker,part", *lines]))
    job("prepare", "--manifest=a.csv", "--output_dir=data", "--fold_column=part")
    given = {"flagfile": "data/data.cfg", "epochs": 1, "jit_compile": False, "folds": 2}
    run = tfloop.Run.train(**given, model_dir="cv", backbone=support.PRETRAINED / "whisper")
    rows = list(csv.DictReader((tmp_path / "cv/out_of_fold.csv").read_text().splitlines()))
    assert {row["id"]: row["fold"] for row in rows} == {
        f"{i}.wav": str(1 + i // 12) for i in range(24)
    }
    assert run.history[0]["val_examples"] == 4 and len(list(tmp_path.glob("cache/*.npy"))) == 1


@pytest.mark.parametrize("accum_steps", [1, 2])
def test_find_lr_has_each_steps_own_loss_and_leaves_no_run(
    accum_steps, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    seen, suggestion = [], rate_finder.suggestion
    monkeypatch.setattr(rate_finder, "suggestion", lambda *a: seen.extend(a) or suggestion(*a))
    given = [
        "--optimizer=sgd",
        "--momentum=0",
        f"--batch_size={90 // accum_steps}",
        "--cpu_replicas=2",
    ]
    given += ["--rate_range=1e-3,100", "--range_steps=40", f"--accum_steps={accum_steps}"]
    last = job("find_lr", *flags(data, *given, "--model_dir=run")).splitlines()[-1]
    assert 0.05 < float(last.removeprefix("--learning_rate=")) < 2
    assert os.listdir() == ["find_lr.html"]
    x, weights, expected = np.c_[X, np.ones(90)], np.zeros((7, 3)), []
    for rate in np.geomspace(1e-3, 100, 40)[:28]:
        scores = special.softmax(x @ weights, 1)
        expected.append(metrics.log_loss(LABELS, scores))
        weights -= rate * x.T @ (scores - np.eye(3)[LABELS]) / 90
    np.testing.assert_allclose(seen[1][:28], expected, atol=1e-4)


def test_the_recent_loss_is_that_since_the_last_log_in_the_same_epoch():
    x, y = support.tagged(20)
    records = support.Records()
    keywords = {
        "callbacks": [records],
        "log_interval": 3,
        "optimizer": lambda: keras.optimizers.SGD(0.0),
    }
    trainer = support.trainer(lambda: support.dense(3), tfloop.MultiLabel(3), 2, **keywords)
    trainer.fit(support.batched((x, y), 4), epochs=3)
    losses = np.mean(keras.ops.binary_crossentropy(y, trainer.model(x), True), 1)
    recent = [row["recent_loss"] for row in records.rows if row["event"] == "train"]
    # The logs come after steps 3, 1, 4, 2 and 5 of their epochs, of four examples each.
    spans = [(0, 12), (0, 4), (4, 16), (0, 8), (8, 20)]
    np.testing.assert_allclose(recent, [losses[a:b].mean() for a, b in spans], atol=1e-6)


def test_small_gains_keep_the_best_weights_but_not_the_patience():
    values = iter([1.0, 0.97, 0.94, 0.88, 0.87, 0.86, 0.85, 0.1])

    class Scripted(tfloop.Callback):
        def on_validation(self, trainer):
            return {"error": next(values)}

    keywords = {"callbacks": [Scripted()], "monitor": "error", "patience": 3, "min_delta": 0.1}
    trainer = support.trainer(lambda: support.dense(3), tfloop.MultiLabel(3), **keywords)
    assert len(trainer.fit(support.tagged(4), support.tagged(4), epochs=9, batch_size=4)) == 7
    assert trainer.best["value"] == 0.85


@pytest.mark.parametrize(
    ("more", "rates"),
    [
        (["--schedule=cyclic", "--cycle_epochs=4"], [0.01, 0.055, 0.1, 0.055, 0.01]),
        (
            ["--schedule=step", "--decay_epochs=2", "--min_learning_rate=0.005"],
            [0.1, 0.1, 0.01, 0.01, 0.005],
        ),
        (
            [
                "--schedule=plateau",
                "--decay_epochs=1",
                "--min_delta=9",
                "--min_learning_rate=0.005",
            ],
            [0.1, 0.1, 0.01, 0.005, 0.005],
        ),
    ],
)
def test_schedules_and_their_floor(more, rates, data, tmp_path):
    job(
        "train",
        *flags(
            data,
            f"--model_dir={tmp_path}",
            f"--valid_files={data}",
            "--batch_size=90",
            "--epochs=5",
            *more,
        ),
    )
    assert [row["learning_rate"] for row in rows_of(tmp_path)] == pytest.approx(rates, rel=1e-4)


def test_every_optimizer_of_keras_has_its_name(data, tmp_path):
    from tfloop.experiment.training import optimizers
    from tfloop.settings.options import options_of

    base, wrappers = (
        keras.optimizers.Optimizer,
        {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"},
    )
    kinds = {
        n for n, v in vars(keras.optimizers).items() if isinstance(v, type) and issubclass(v, base)
    }
    names = options_of(settings.TrainSettings)["optimizer"].choices
    for kind in kinds - wrappers:
        name = next(name for name in names if name.replace("_", "") == kind.lower())
        made = optimizers.make_optimizer(optimizers.OptimizerSettings(name, 0.9, 0.1), 0.1)
        assert type(made).__name__ == kind
    job("train", *flags(data, f"--model_dir={tmp_path}", "--optimizer=RMSprop"))
    assert rows_of(tmp_path)[-1]["accuracy"] > 0.6
