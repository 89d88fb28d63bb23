import csv
import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn import metrics

from tfloop.analysis import curves, disk_matrix, mistakes
from tfloop.analysis.bootstrap import Resampler
from tfloop.analysis.evaluation import evaluate
from tfloop.analysis.scores import Scores
from tfloop.analysis.thresholds import tune
from tfloop.errors import InputError
from tfloop.report.page import render
from tfloop.report.tables import per_class_csv, summary_text

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:Glyph")

TASKS = ["binary", "multilabel", "multiclass"]
ODD_NAMES = ["<script>x</script>", r"$\frac{a$", "=1+1", "犬の声", 'a,"b"\rc\x1b[2J']


def wrap(task, labels, probabilities, names=None):
    labels = np.asarray(labels, bool)
    names = names or [f"class{index}" for index in range(labels.shape[1])]
    ids = [f"clip{index}" for index in range(len(labels))]
    return Scores(task, names, ids, labels, np.asarray(probabilities, float))


def draw(task, clips=120, classes=5, seed=0, share=0.2, decimals=1, names=None):
    """Scores that are often right and, being rounded, often tied."""
    rng = np.random.default_rng(seed)
    if task == "multiclass":
        labels = np.eye(classes, dtype=bool)[rng.integers(classes, size=clips)]
    else:
        labels = rng.random((clips, 1 if task == "binary" else classes)) < share
    logits = rng.normal(size=labels.shape) + 1.5 * labels - 1
    return wrap(task, labels, np.round(1 / (1 + np.exp(-logits)), decimals), names)


def oracle(task, labels, scores):
    defined = [(y, p) for y, p in zip(labels.T, scores.T) if 0 < y.sum() < len(y)]
    figures = {
        "auc_roc": np.mean([metrics.roc_auc_score(*pair) for pair in defined]),
        "auc_pr": np.mean([metrics.average_precision_score(*pair) for pair in defined]),
    }
    if task == "multilabel":
        occur = np.flatnonzero(labels.any(axis=0))
        f1 = metrics.f1_score(labels, scores > 0.5, labels=occur, average="macro")
        return {**figures, "f1": f1}
    if task == "binary":
        pair, average = (labels[:, 0], scores[:, 0] > 0.5), "binary"
    else:
        pair, average = (labels.argmax(axis=1), scores.argmax(axis=1)), "macro"
    f1 = metrics.f1_score(*pair, labels=np.unique(pair[0]), average=average)
    return {**figures, "f1": f1, "accuracy": metrics.accuracy_score(*pair)}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("task", TASKS)
def test_figures_equal_scikit_learn(task):
    scored = draw(task)
    labels, scores = scored.labels, scored.probabilities
    said = np.eye(5, dtype=bool)[scores.argmax(axis=1)] if task == "multiclass" else scores > 0.5
    expected = oracle(task, labels, scores) | {
        "auc_roc_micro": metrics.roc_auc_score(labels.ravel(), scores.ravel()),
        "auc_pr_micro": metrics.average_precision_score(labels.ravel(), scores.ravel()),
        "f1_micro": metrics.f1_score(labels.ravel(), said.ravel()),
        "examples": 120,
    }
    assessment = evaluate(scored, resamples=0)
    assert assessment.metrics == pytest.approx(expected, abs=1e-12)
    assert assessment.intervals == {}


def test_rows_equal_scikit_learn_at_both_thresholds():
    scored, thresholds = draw("multilabel"), np.array([0.2, 0.3, 0.5, 0.6, 0.7])
    assessment = evaluate(scored, thresholds=thresholds, resamples=0)
    scores = scored.probabilities
    for suffix, said in (("", scores > 0.5), ("_tuned", scores >= thresholds)):
        expected = metrics.precision_recall_fscore_support(scored.labels, said)
        keys = [f"precision{suffix}", f"recall{suffix}", f"f1{suffix}", "support"]
        found = [[row[key] for row in assessment.per_class] for key in keys]
        np.testing.assert_allclose(found, expected)
        assert assessment.metrics[f"f1{suffix}"] == pytest.approx(expected[2].mean())


def test_macro_f1_counts_a_class_only_if_it_has_positives():
    scored = wrap("multilabel", [[1, 0, 0], [0, 0, 0]], [[0.9, 0.1, 0.1], [0.1, 0.9, 0.1]])
    assessment = evaluate(scored)
    assert (assessment.metrics["f1"], assessment.metrics["auc_pr"]) == (1, 1)
    assert "leave out 2 of 3 classes" in summary_text(assessment)


def test_bad_input_is_named():
    scored = draw("multilabel")
    with pytest.raises(InputError, match="2 thresholds for 5 classes"):
        evaluate(scored, thresholds=np.zeros(2))
    scored.probabilities[7, 2] = np.nan
    for function in (evaluate, tune):
        with pytest.raises(InputError, match="'clip7'"):
            function(scored)


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_beats_the_tuned_one(seed):
    scored = draw("multilabel", clips=40, seed=seed, share=0.3)
    for truth, scores, threshold in zip(scored.labels.T, scored.probabilities.T, tune(scored)):
        said = scores[:, None] >= np.append(scores, threshold)
        f1 = 2 * said[truth].sum(axis=0) / (truth.sum() + said.sum(axis=0))
        assert f1[-1] == f1.max()


def test_thresholds_lie_between_scores():
    above = np.nextafter(0.5, 1)
    scored = wrap(
        "multilabel", [[1, 0, 1, 1], [0, 0, 1, 0]], [[0.4, 1, 1, above], [0.2, 0, 0.2, 0.5]]
    )
    assert tune(scored).tolist() == [pytest.approx(0.3), 0.5, 0.1, above]


@pytest.mark.parametrize(
    ("task", "clips", "share"),
    [
        ("binary", 50, 0.3),
        ("binary", 70_000, 0.97),  # Sums beyond 16 bits.
        ("multiclass", 12, 0),  # Classes that drop out of a resample.
        ("multilabel", 40, 0.05),
        ("multilabel", 12, 0.8),
    ],
)
def test_weights_give_the_figures_of_the_resample_itself(task, clips, share):
    scored = draw(task, clips=clips, share=share)
    draws = np.random.default_rng(1).integers(clips, size=(5, clips))
    counts = np.transpose([np.bincount(rows, minlength=clips) for rows in draws])
    found = Resampler(scored).metrics(counts)
    for index, rows in enumerate(draws):
        expected = oracle(task, scored.labels[rows], scored.probabilities[rows])
        assert {name: found[name][index] for name in expected} == pytest.approx(expected, abs=1e-12)


def test_the_accuracy_interval_is_the_binomial_one_and_is_seeded():
    scored = draw("binary", clips=2000)
    assessment = evaluate(scored, resamples=1000)
    accuracy = assessment.metrics["accuracy"]
    half = 1.96 * np.sqrt(accuracy * (1 - accuracy) / 2000)
    expected = (accuracy - half, accuracy + half)
    assert assessment.intervals["accuracy"] == pytest.approx(expected, abs=0.15 * half)
    assert (
        evaluate(scored).intervals
        == evaluate(scored).intervals
        != evaluate(scored, seed=1).intervals
    )


def test_intervals_for_rare_classes_cover_the_mean_over_test_sets():
    sets = [draw("multilabel", 400, 60, seed, share=0.02, decimals=9) for seed in range(30)]
    assessments = [evaluate(scored, resamples=64) for scored in sets]
    for name in ("auc_roc", "auc_pr", "f1"):
        figures = np.array([each.metrics[name] for each in assessments])
        low, high = np.transpose([each.intervals[name] for each in assessments])
        assert ((low < figures) & (figures < high)).all()
        assert np.mean((low < figures.mean()) & (figures.mean() < high)) >= 0.8
        assert np.mean(high - low) < 6 * figures.std()


def test_areas_under_the_drawn_curves_are_the_figures():
    scored = draw("multilabel")
    roc, pr = curves.trace(scored)
    found = [1 - roc.by_class.mean(), pr.by_class.mean(), 1 - roc.micro.mean(), pr.micro.mean()]
    expected = [
        function(scored.labels, scored.probabilities, average=average)
        for average in ("macro", "micro")
        for function in (metrics.roc_auc_score, metrics.average_precision_score)
    ]
    assert found == pytest.approx(expected, abs=0.005)


def test_confusions_equal_scikit_learn():
    scored = draw("multiclass")
    expected = metrics.confusion_matrix(scored.labels.argmax(1), scored.probabilities.argmax(1))
    np.testing.assert_array_equal(mistakes.confusion_matrix(scored), expected)
    np.fill_diagonal(expected, 0)
    [(true, said, count)] = mistakes.confused_pairs(scored, 1)
    assert expected[true, said] == count == expected.max()


def test_the_most_confident_errors_come_first_one_for_each_clip():
    labels, scores = [[0, 0], [1, 0], [1, 1], [1, 0]], [[0.6, 0.7], [0.4, 0.9], [0.2, 0.1], [1, 0]]
    scored = wrap("multilabel", labels, scores)
    assert mistakes.false_alarms(scored, 9) == [(1, 1, 0.9), (0, 1, 0.7)]
    assert mistakes.misses(scored, 9) == [(2, 1, 0.1), (1, 0, 0.4)]


def test_the_summary_lists_the_weakest_of_many_classes():
    scored = draw("multilabel", classes=12)
    precisions = metrics.average_precision_score(scored.labels, scored.probabilities, average=None)
    lines = summary_text(evaluate(scored), most_classes=3).splitlines()
    assert [line.split()[0] for line in lines[-3:]] == [
        f"class{i}" for i in precisions.argsort()[:3]
    ]
    assert f"{precisions.mean():.4f}  95% interval" in lines[1]


def test_names_stay_text_everywhere():
    assessment = evaluate(draw("multiclass", names=ODD_NAMES))
    assert summary_text(assessment).replace("\n", "").isprintable()

    rows = list(csv.DictReader(io.StringIO(per_class_csv(assessment), newline="")))
    assert [row["class"] for row in rows] == [name.replace("=", "'=") for name in ODD_NAMES]
    assert [float(row["auc_pr"]) for row in rows] == [row["auc_pr"] for row in assessment.per_class]

    records = [{"event": "epoch", "step": 1, "epoch": 1, f"val_{ODD_NAMES[1]}犬": 0.5}]
    settings = {"<b>": "<a href=x>\udcff"}
    text = render(title=ODD_NAMES[0], records=records, settings=settings, assessment=assessment)
    page = Page(text.encode().decode())
    assert not {"script", "a", "link"} & set(page.tags)
    assert {*ODD_NAMES[:4], "<b>", f"{ODD_NAMES[1]}犬"} <= set(page.texts)
    assert page.links and all(link.startswith("data:image/") for link in page.links)


@pytest.mark.parametrize(
    ("task", "classes", "heading"),
    [
        ("binary", 1, "Confusion matrix"),
        ("multiclass", 15, "Confusion matrix"),
        ("multiclass", 40, "Most confused pairs"),
        ("multilabel", 527, "Weakest classes"),
    ],
)
def test_the_page_suits_the_task(task, classes, heading):
    scored = draw(task, classes=classes, decimals=9)
    assessment = evaluate(scored, thresholds=tune(scored), resamples=8)
    page = Page(render(title="run", records=[], settings={}, assessment=assessment))
    worst = np.where(scored.decisions() & ~scored.labels, scored.probabilities, 0).max(1).argmax()
    figure = f"{assessment.metrics['auc_roc']:.3f}"
    assert {heading, "ROC curve", figure, f"clip{worst}", *scored.classes} <= set(page.texts)


@pytest.mark.parametrize("clips", [0, 1])
@pytest.mark.parametrize("task", TASKS)
def test_too_few_clips_give_undefined_figures(task, clips):
    scored = draw(task, clips=clips)
    assessment = evaluate(scored, thresholds=tune(scored))
    assert np.isnan(assessment.metrics["auc_pr"])
    assert summary_text(assessment).split()[:2] == ["auc_roc", "-"]
    assert "nan" not in per_class_csv(assessment)
    assert "nan" not in render(title="run", records=[], settings={}, assessment=assessment)


def test_a_long_run_with_gaps_gives_a_small_page():
    records = [
        {
            "event": "train",
            "step": step,
            "epoch": 1,
            "loss": 1 / step,
            "f1": None,
            "input_wait": 0.25,
        }
        for step in range(1, 100_001)
    ]
    records[5].update(loss=None, note="text")
    records[6].update(loss=1.7e308, grad_norm=float("inf"))
    records[7].update(event="valid", val_bleu=0.625)
    records[8].update(event="epoch", val_bleu=0.125, seconds=90)
    best = {"monitor": "val_bleu", "value": 0.625, "step": 8, "epoch": 1}
    text = render(title="run", records=records, settings={"seed": None}, best=best)
    assert {"bleu", "0.625", "25%", "1 min 30 s"} <= set(Page(text).texts)
    assert Page(text).tags.count("img") == 3
    assert len(text) < 300_000


def test_without_matplotlib_the_tables_remain():
    program = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "tensorflow", "keras", "scipy", "sklearn"]))
import numpy as np
from tfloop.analysis import evaluation, scores
from tfloop.report import page
pair = scores.Scores("multiclass", ["cat", "dog"], ["a", "b"], np.eye(2, dtype=bool), np.eye(2))
records = [{"event": "epoch", "step": 1, "epoch": 1, "loss": 0.4321}]
text = page.render(title="run", records=records, settings={}, assessment=evaluation.evaluate(pair))
sys.stdout.buffer.write(text.encode())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    page = Page(done.stdout.decode())
    assert "img" not in page.tags
    assert {"Confusion matrix", "dog", "0.4321"} <= set(page.texts)
    assert any("'report' extra" in text for text in page.texts)


@pytest.mark.parametrize("task", TASKS)
def test_scores_on_disk_are_assessed_in_blocks_as_if_whole(task, monkeypatch):
    whole = draw(task, clips=103)
    expected = evaluate(whole, thresholds=tune(whole), resamples=10)
    monkeypatch.setattr("tfloop.metrics.ranking._BLOCK_VALUES", 210)
    monkeypatch.setattr("tfloop.analysis.bootstrap._MOST_WEIGHTS", 500)
    monkeypatch.setattr(disk_matrix, "_TILE_VALUES", 40)
    monkeypatch.setattr(disk_matrix, "_IN_MEMORY_BYTES", 1)
    stored = []
    for rows in (whole.labels, whole.probabilities):
        stored.append(disk_matrix.DiskMatrix(rows.shape[1], rows.dtype))
        for part in np.split(rows, [3, 50]):
            stored[-1].append(part)
    scored = Scores(task, whole.classes, whole.ids, *stored)
    found = evaluate(scored, thresholds=tune(scored), resamples=10)
    independent = oracle(task, whole.labels, whole.probabilities)
    independent["auc_pr_micro"] = metrics.average_precision_score(
        whole.labels.ravel(), whole.probabilities.ravel()
    )
    assert {name: found.metrics[name] for name in independent} == pytest.approx(independent)
    pages = [render(title="", records=[], settings={}, assessment=a) for a in (found, expected)]
    assert Page(pages[0]).texts == Page(pages[1]).texts and found.intervals == expected.intervals
