"""How far two sides differ on the same clips, and how sure that is.

A side is one run, or several that differ in seed. Every run is scored on the same resamples of the
clips, so the luck of the test set that both sides share drops out of their difference.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfloop.analysis import bootstrap, measurers
from tfloop.analysis.scores import Scores

_NORMAL_QUANTILE = 1.959964  # The 97.5th percentile of the normal distribution.
_NEARLY_NORMAL = 1000  # With more degrees of freedom, Student's t is taken to be normal.
_INTEGRATION_STEPS = 4000


class Difference(NamedTuple):
    """One metric on sides A and B.

    Attributes:
        a: The mean over side A's runs.
        b: The mean over side B's runs.
        difference: b - a.
        low: The low end of the difference's 95% interval.
        high: The high end of that interval.
    """

    a: float
    b: float
    difference: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The differences between two sides.

    Attributes:
        metrics: The difference in each overall metric, by the metric's name.
        class_metric: The name of the metric that `classes` compares.
        classes: The difference for each class that has one. Those that changed most come first.
        lower_is_better: The names of the metrics in which the lower side wins.
    """

    metrics: dict[str, Difference]
    class_metric: str
    classes: dict[str, Difference]
    lower_is_better: tuple[str, ...]


def compare(a: Sequence[Scores], b: Sequence[Scores], resamples: int) -> Comparison:
    """Compares the runs of side A with those of side B. All must have scored the same clips."""
    measurer = measurers.for_kind(a[0].kind)
    metric_names, values = _measure_runs([*a, *b], resamples)
    differences = []
    for by_run in values.swapaxes(0, 1):
        differences.append(_difference(by_run[: len(a)], by_run[len(a) :]))
    overall = dict(zip(metric_names, differences))
    by_class = zip(a[0].classes, differences[len(metric_names) :])
    defined = [(name, change) for name, change in by_class if not np.isnan(change.difference)]
    defined.sort(key=lambda pair: -abs(pair[1].difference))
    return Comparison(overall, measurer.compared_by, dict(defined), measurer.lower_is_better)


def _measure_runs(runs: Sequence[Scores], resamples: int) -> tuple[list[str], np.ndarray]:
    """Measures every run on the clips themselves, and then on the same resamples of them.

    Returns:
        The names of the overall metrics, and an array [runs, metrics + classes, 1 + resamples].
        Its second axis holds the overall metrics, and then the compared metric of each class.
    """
    measurer = measurers.for_kind(runs[0].kind)
    clip_count = len(runs[0].ids)
    every_clip_once = np.ones((clip_count, 1), np.uint8)
    drawn = bootstrap.draw(clip_count, resamples, seed=0)
    metric_names: list[str] = []
    batches = []
    for counts in itertools.chain([every_clip_once], drawn):
        by_run = []
        for scores in runs:
            resampled = measurer.resample(scores, counts)
            metric_names = list(resampled.metrics)
            by_run.append([*resampled.metrics.values(), *resampled.per_class[measurer.compared_by]])
        batches.append(np.array(by_run))
    return metric_names, np.concatenate(batches, axis=2)


def _difference(a: np.ndarray, b: np.ndarray) -> Difference:
    """Returns the difference between two sides in one metric, with its interval.

    Each side is [runs, 1 + resamples]: the metric on the clips themselves, then on each resample.
    """
    gaps = b.mean(axis=0) - a.mean(axis=0)
    margin = _margin_of_error(a, b, gaps)
    return Difference(
        a=float(a[:, 0].mean()),
        b=float(b[:, 0].mean()),
        difference=float(gaps[0]),
        low=float(gaps[0] - margin),
        high=float(gaps[0] + margin),
    )


def _margin_of_error(a: np.ndarray, b: np.ndarray, gaps: np.ndarray) -> float:
    """Returns half the width of a difference's 95% interval, or NaN if too few resamples serve.

    The difference varies with the choice of clips, which the resamples show, and with the seeds,
    which a side of several runs shows. `a` and `b` are as for `_difference`, and `gaps` is the
    difference of their means in each column.
    """
    usable = ~np.isnan(gaps)
    usable[0] = False  # The first column is no resample.
    if usable.sum() < 2:
        return np.nan
    clip_variance = gaps[usable].var(ddof=1)
    seed_variance = 0.0
    seed_uncertainty = 0.0  # The denominator of Welch and Satterthwaite's degrees of freedom.
    sides_with_seeds = [side for side in (a, b) if len(side) > 1]
    for side in sides_with_seeds:
        share = 1 / len(side)
        if len(sides_with_seeds) == 1:
            share += 1  # The other side's lone run is taken to vary as this side's runs do.
        variance = side[:, 0].var(ddof=1) * share
        seed_variance += variance
        seed_uncertainty += variance**2 / (len(side) - 1)
        # That runs get different clips right is in both variances, and must count once.
        deviations = side[:, usable] - side[:, usable].mean(axis=1, keepdims=True)
        clip_variance -= deviations.var(axis=0, ddof=1).mean() * share
    total_variance = max(clip_variance, 0) + seed_variance
    quantile = _NORMAL_QUANTILE
    if seed_uncertainty:
        quantile = student(total_variance**2 / seed_uncertainty)
    return np.sqrt(total_variance) * quantile


def student(freedom: float) -> float:
    """Returns the 97.5th percentile of Student's t with so many degrees of freedom.

    With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine. That is
    integrated over the positive half, 95% of which lies below the percentile.
    """
    if freedom > _NEARLY_NORMAL:
        return _NORMAL_QUANTILE
    angles = np.linspace(0, np.pi / 2, _INTEGRATION_STEPS + 1)
    midpoints = (angles[1:] + angles[:-1]) / 2
    density = np.cos(midpoints) ** (freedom - 1)
    mass_below = np.append(0, density.cumsum()) / density.sum()
    angle = np.interp(0.95, mass_below, angles)
    return float(np.sqrt(freedom) * np.tan(angle))
