"""What differs between the kinds of labels."""

import numpy as np
import pytest
from sklearn import metrics

from tfloop import label_kinds
from tfloop.analysis import comparison, measurers
from tfloop.analysis.evaluation import evaluate
from tfloop.analysis.scores import Scores
from tfloop.report import comparison_page, presenters


def regression(noise):
    random = np.random.default_rng(0)
    truth = random.normal(size=(80, 2))
    predicted = truth + noise * random.normal(size=truth.shape) * [1, 2]
    return Scores("regression", ["near", "far"], [str(i) for i in range(80)], truth, predicted)


@pytest.mark.parametrize("name", label_kinds.BY_NAME)
def test_every_kind_of_labels_is_measured_and_presented(name):
    kind = label_kinds.BY_NAME[name]
    assert measurers.for_kind(kind) and presenters.for_kind(kind)


def test_a_resample_of_measured_values_equals_scikit_learn():
    scores = regression(0.5)
    drawn = np.random.default_rng(1).integers(80, size=80)
    counts = np.bincount(drawn, minlength=80)[:, None]
    resampled = measurers.for_kind(scores.kind).resample(scores, counts)
    pair = scores.labels[drawn], scores.probabilities[drawn]
    assert resampled.metrics["mae"][0] == pytest.approx(metrics.mean_absolute_error(*pair))
    expected = metrics.r2_score(*pair, multioutput="raw_values")
    assert resampled.per_class["r2"][:, 0] == pytest.approx(expected)


def test_for_measured_values_smaller_errors_are_better():
    assert [row["class"] for row in evaluate(regression(0.5)).weakest(2)] == ["far", "near"]
    a = comparison_page.Side("noisy", [regression(1.0)], [], {})
    b = comparison_page.Side("exact", [regression(0.1)], [], {})
    text = comparison_page.text(a, b, comparison.compare(a.scores, b.scores, 100))
    assert text.count("B is better") == 5 and "A is better" not in text
