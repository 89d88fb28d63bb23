import warnings

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from tfloop.metrics import ranking


def oracle(truth, scores):
    if truth.all() or not truth.any():
        return np.nan, np.nan
    # scikit-learn refuses infinities; dense ranks keep the order and the ties.
    ranks = np.unique(scores, return_inverse=True)[1]
    return roc_auc_score(truth, ranks), average_precision_score(truth, ranks)


def class_areas(labels, scores):
    columns = ranking.columns(labels, scores)
    return np.transpose([ranking.Ranks.of(*column).areas() for column in columns])


def micro_areas(labels, scores):
    return ranking.Ranks.pooled(labels, scores).areas()


def draw_scores(kind, rng, shape, dtype):
    limits = np.finfo(dtype)
    extremes = [-np.inf, limits.min, -1, -0.0, 0.0, limits.tiny, 1, limits.max, np.inf]
    return {
        "smooth": rng.normal(size=shape),
        "tied": rng.integers(0, 4, shape),
        "constant": np.ones(shape),
        "extreme": rng.choice(extremes, shape),
    }[kind].astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["smooth", "tied", "constant", "extreme"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 4), (500, 1), (60, 35)])
def test_areas_equal_scikit_learn(shape, kind, dtype):
    rng = np.random.default_rng(shape)
    labels = rng.random(shape) < rng.random(shape[1])
    scores = draw_scores(kind, rng, shape, dtype)
    before = scores.copy()

    expected = np.transpose([oracle(*pair) for pair in zip(labels.T, scores.T)])
    np.testing.assert_allclose(class_areas(labels, scores), expected, rtol=0, atol=1e-12)
    micro = oracle(labels.ravel(), scores.ravel())
    np.testing.assert_allclose(micro_areas(labels, scores), micro, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(scores, before)


def test_pair_counts_beyond_32_bits():
    rng = np.random.default_rng(0)
    labels = rng.random((100_000, 2)) < 0.5
    scores = (rng.normal(size=labels.shape) + labels).astype(np.float32)
    expected = oracle(labels.ravel(), scores.ravel())
    assert micro_areas(labels, scores) == pytest.approx(expected, abs=1e-12)


def test_a_nan_score_spoils_only_its_class():
    labels = np.array([[True, True], [False, False]])
    scores = np.array([[np.nan, 1.0], [0.0, 0.0]])
    np.testing.assert_array_equal(class_areas(labels, scores), [[np.nan, 1], [np.nan, 1]])
    assert np.isnan(micro_areas(labels, scores)).all()


def test_no_examples_give_nan_without_a_warning():
    labels, scores = np.zeros((0, 3), bool), np.zeros((0, 3), np.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        roc, ap = class_areas(labels, scores)
        assert roc.shape == ap.shape == (3,)
        assert np.isnan([*roc, *ap, *micro_areas(labels, scores), ranking.macro(roc)]).all()


def test_macro_leaves_out_undefined_classes():
    assert ranking.macro(np.array([0.5, np.nan, 1.0])) == 0.75
