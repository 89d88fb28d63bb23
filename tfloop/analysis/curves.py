"""ROC and precision-recall curves, sampled at fixed recalls so that classes can be averaged."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfloop.analysis.scores import Scores
from tfloop.metrics.ranking import Ranks

RECALLS = np.linspace(0, 1, 401)


@dataclass(frozen=True)
class Curves:
    """ROC curves or precision-recall curves, as false positive rates or precisions at `RECALLS`.

    Attributes:
        by_class: [classes, recalls], for the classes that have both positives and negatives.
        micro: [recalls], for the labels of all classes pooled.
    """

    by_class: np.ndarray
    micro: np.ndarray

    @property
    def macro(self) -> np.ndarray:
        """The mean of the classes' curves."""
        return self.by_class.mean(axis=0)


class RankingCurves(NamedTuple):
    """A classifier's ROC curves and precision-recall curves."""

    roc: Curves  # False positive rates.
    precision_recall: Curves  # Precisions.


class _Points(NamedTuple):
    """One ROC curve and one precision-recall curve, as their values at each of `RECALLS`."""

    false_positive_rates: np.ndarray
    precisions: np.ndarray


def trace(scores: Scores) -> RankingCurves | None:
    """Returns ROC and precision-recall curves, or None if no class has positives and negatives.

    The area under a macro curve is the macro AUC, and that under a micro curve the micro AUC.
    """
    by_class = []
    for truth, probabilities in scores.columns():
        if truth.any() and not truth.all():
            by_class.append(_points(Ranks.of(truth, probabilities)))
    if not by_class:
        return None
    micro = _points(Ranks.pooled(scores.labels, scores.probabilities, scores.known))
    false_positive_rates = np.array([points.false_positive_rates for points in by_class])
    precisions = np.array([points.precisions for points in by_class])
    return RankingCurves(
        roc=Curves(false_positive_rates, micro.false_positive_rates),
        precision_recall=Curves(precisions, micro.precisions),
    )


def _points(ranks: Ranks) -> _Points:
    """Returns the false positive rate and the precision at each of `RECALLS`.

    Both are taken at the highest threshold that reaches that recall.
    """
    positives = ranks.positives
    wanted_hits = RECALLS * positives.size
    # The positives' scores rise, so the threshold that gives n hits is the nth from the end.
    from_end = -np.maximum(np.ceil(wanted_hits).astype(int), 1)
    thresholds = positives[from_end]
    # The counts "above" leave out the scores that equal the threshold, and the others hold them.
    hits_above = positives.size - np.searchsorted(positives, thresholds, "right")
    hits = positives.size - np.searchsorted(positives, thresholds, "left")
    false_alarms_above = ranks.total - ranks.through[from_end] - hits_above
    false_alarms = ranks.total - ranks.below[from_end] - hits
    # A ROC curve crosses tied scores in a straight line.
    tied_hits = hits - hits_above
    tied_false_alarms = false_alarms - false_alarms_above
    interpolated = false_alarms_above + tied_false_alarms * (wanted_hits - hits_above) / tied_hits
    negative_count = ranks.total - positives.size
    return _Points(interpolated / negative_count, hits / (hits + false_alarms))
