"""Per-class decision thresholds."""

import numpy as np

from tfloop.analysis.scores import Scores


def tune(scored: Scores) -> np.ndarray:
    """For each class, the threshold t at which `p >= t` has the best F1; the highest, if several.

    It lies midway between the lowest score accepted and the next below (or 0), so that rounding
    in an exported model flips no decision needlessly. A class without positives gets 0.5.
    """
    scored.check()
    return np.array([_best(*pair) for pair in scored.columns()])


def _best(truth: np.ndarray, scores: np.ndarray) -> float:
    # F1 can peak only at a positive's score: lowering a threshold past negatives gains nothing.
    positives = np.sort(scores[truth])
    if not positives.size:
        return 0.5
    ranked = np.sort(scores)
    rejected = np.searchsorted(ranked, positives)
    hits = positives.size - np.searchsorted(positives, positives)
    f1 = 2 * hits / (positives.size + ranked.size - rejected)
    cut = rejected[f1 == f1.max()][-1]
    lower, upper = float(ranked[cut - 1]) if cut else 0.0, float(ranked[cut])
    middle = (lower + upper) / 2
    # Between adjacent floats the middle may round down onto the rejected score.
    return middle if lower < middle < upper else upper
