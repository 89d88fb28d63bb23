"""How far two sides differ on the same clips, and how sure that is.

A side is one run, or several that differ in seed. Every run is scored on the same resamples of the
clips, so the luck of the test set that both sides share drops out of their difference.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfloop.analysis import bootstrap
from tfloop.analysis.scores import Scores

_NORMAL = 1.959964


class Difference(NamedTuple):
    """`difference` is b - a, and lies between `low` and `high` with 95% confidence."""

    a: float
    b: float
    difference: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    metrics: dict[str, Difference]
    class_figure: str
    classes: dict[str, Difference]  # Those that changed most come first.


def compare(a: Sequence[Scores], b: Sequence[Scores], resamples: int) -> Comparison:
    first, resamplers = a[0], [bootstrap.Resampler(scored) for scored in (*a, *b)]
    names = [n for n in resamplers[0].names if n != "accuracy" or first.exclusive or first.binary]
    class_figure = "rmse" if first.regression else "auc_pr"

    def rows(resampler: bootstrap.Resampler, counts: np.ndarray) -> np.ndarray:
        figures, by_class = resampler.with_classes(counts)
        return np.array(
            [*(figures[n] for n in names), *by_class[:, resampler.names.index(class_figure)]]
        )

    draws = [np.ones((len(first.ids), 1), np.uint8)], bootstrap.draw(len(first.ids), resamples, 0)
    values = np.concatenate(
        [[rows(each, counts) for each in resamplers] for part in draws for counts in part], 2
    )
    found = [_difference(each[: len(a)], each[len(a) :]) for each in values.swapaxes(0, 1)]
    classes = [
        (n, d) for n, d in zip(first.classes, found[len(names) :]) if not np.isnan(d.difference)
    ]
    classes.sort(key=lambda pair: -abs(pair[1].difference))
    return Comparison(dict(zip(names, found)), class_figure, dict(classes))


def _difference(a: np.ndarray, b: np.ndarray) -> Difference:
    """Each side is [runs, 1 + resamples]: a figure on the clips themselves, then on resamples."""
    gaps = b.mean(0) - a.mean(0)
    drawn = np.append(False, ~np.isnan(gaps[1:]))
    reach = np.nan
    if drawn.sum() > 1:
        of_clips, of_seeds, freedoms = gaps[drawn].var(ddof=1), [], []
        several = [side for side in (a, b) if len(side) > 1]
        for side in several:
            # A lone run is taken to vary as the other side's do.
            share = 1 / len(side) + (len(several) == 1)
            of_seeds.append(side[:, 0].var(ddof=1) * share)
            freedoms.append(len(side) - 1)
            # That runs get other clips right is in both variances, and must count once.
            moves = side[:, drawn] - side[:, drawn].mean(1, keepdims=True)
            of_clips -= moves.var(0, ddof=1).mean() * share
        total = max(of_clips, 0) + sum(of_seeds)
        doubt = sum(variance**2 / freedom for variance, freedom in zip(of_seeds, freedoms))
        reach = np.sqrt(total) * (student(total**2 / doubt) if doubt else _NORMAL)
    ends = gaps[0], gaps[0] - reach, gaps[0] + reach
    return Difference(*map(float, (a[:, 0].mean(), b[:, 0].mean(), *ends)))


def student(freedom: float) -> float:
    """The 97.5th percentile of Student's t, by integrating its density over an angle."""
    if freedom > 1000:
        return _NORMAL
    angles = np.linspace(0, np.pi / 2, 4001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    mass = np.append(0, density.cumsum()) / density.sum()
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95, mass, angles)))
