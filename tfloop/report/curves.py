"""ROC and precision-recall curves, sampled at fixed recalls so that classes can be averaged."""

from dataclasses import dataclass

import numpy as np

from tfloop.metrics.ranking import columns
from tfloop.report.scored import Scored

RECALLS = np.linspace(0, 1, 401)


@dataclass(frozen=True)
class Curves:
    """Values at each of `RECALLS`: a row for each class that has a curve, and all pairs pooled."""

    by_class: np.ndarray
    micro: np.ndarray


def trace(scored: Scored) -> tuple[Curves, Curves] | None:
    """False positive rates and precisions; None if no class has positives and negatives.

    The area under the mean of `by_class` is the macro figure, and under `micro` the micro one.
    """
    pairs = columns(scored.labels, scored.probabilities)
    by_class = np.array([_sample(*pair) for pair in pairs if pair[0].any() and not pair[0].all()])
    if not by_class.size:
        return None
    micro = _sample(scored.labels.ravel(), scored.probabilities.ravel())
    return Curves(by_class[:, 0], micro[0]), Curves(by_class[:, 1], micro[1])


def _sample(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    positives, ranked = np.sort(scores[truth]), np.sort(scores)
    wanted = RECALLS * positives.size
    levels = positives[-np.maximum(np.ceil(wanted).astype(int), 1)]
    hits_above = positives.size - np.searchsorted(positives, levels, "right")
    hits = positives.size - np.searchsorted(positives, levels, "left")
    false_above = ranked.size - np.searchsorted(ranked, levels, "right") - hits_above
    false = ranked.size - np.searchsorted(ranked, levels, "left") - hits
    # A ROC curve crosses tied scores in a straight line.
    crossed = false_above + (false - false_above) * (wanted - hits_above) / (hits - hits_above)
    return crossed / (ranked.size - positives.size), hits / (hits + false)
