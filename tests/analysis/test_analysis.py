"""Metrics, thresholds, intervals, curves and mistakes, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics
from synthetic_scores import TASKS, draw, oracle, wrap

from tfloop.analysis import curves, mistakes
from tfloop.analysis.bootstrap import Resampler
from tfloop.analysis.evaluation import evaluate
from tfloop.analysis.thresholds import tune
from tfloop.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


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
