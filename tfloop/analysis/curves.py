"""ROC and precision-recall curves, sampled at fixed recalls so that classes can be averaged."""

from dataclasses import dataclass

import numpy as np

from tfloop.analysis.scores import Scores
from tfloop.metrics.ranking import Ranks

RECALLS = np.linspace(0, 1, 401)


@dataclass(frozen=True)
class Curves:
    """Values at each of `RECALLS`: a row for each class that has a curve, and all pairs pooled."""

    by_class: np.ndarray
    micro: np.ndarray


def trace(scored: Scores) -> tuple[Curves, Curves] | None:
    """False positive rates and precisions; None if no class has positives and negatives.

    The area under the mean of `by_class` is the macro figure, and under `micro` the micro one.
    """
    pairs = scored.columns()
    by_class = np.array(
        [_sample(Ranks.of(*pair)) for pair in pairs if pair[0].any() and not pair[0].all()]
    )
    if not by_class.size:
        return None
    micro = _sample(Ranks.pooled(scored.labels, scored.probabilities, scored.known))
    return Curves(by_class[:, 0], micro[0]), Curves(by_class[:, 1], micro[1])


def _sample(ranks: Ranks) -> tuple[np.ndarray, np.ndarray]:
    positives = ranks.positives
    wanted = RECALLS * positives.size
    places = -np.maximum(np.ceil(wanted).astype(int), 1)
    hits_above = positives.size - np.searchsorted(positives, positives[places], "right")
    hits = positives.size - np.searchsorted(positives, positives[places], "left")
    false_above = ranks.total - ranks.through[places] - hits_above
    false = ranks.total - ranks.below[places] - hits
    # A ROC curve crosses tied scores in a straight line.
    crossed = false_above + (false - false_above) * (wanted - hits_above) / (hits - hits_above)
    return crossed / (ranks.total - positives.size), hits / (hits + false)
