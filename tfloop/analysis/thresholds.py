"""Tunes a decision threshold for each class."""

import numpy as np

from tfloop.analysis.scores import DEFAULT_THRESHOLD, Scores


def tune(scores: Scores) -> np.ndarray:
    """Returns, for each class, the threshold t at which `p >= t` has the best F1.

    Of several that are as good, it is the highest. It lies midway between the lowest score accepted
    and the next below (or 0), so that rounding in an exported model flips no decision needlessly.
    A class without positives gets 0.5.
    """
    scores.check()
    return np.array([_best(truth, probabilities) for truth, probabilities in scores.columns()])


def _best(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Returns the threshold with the best F1 for one class."""
    # F1 can peak only at a positive's score: lowering a threshold past negatives gains nothing.
    candidates = np.sort(probabilities[truth])
    positive_count = candidates.size
    if not positive_count:
        return DEFAULT_THRESHOLD
    ranked = np.sort(probabilities)
    rejected = np.searchsorted(ranked, candidates)
    accepted = ranked.size - rejected
    hits = positive_count - np.searchsorted(candidates, candidates)
    f1 = 2 * hits / (positive_count + accepted)

    cut = rejected[f1 == f1.max()][-1]
    lowest_accepted = float(ranked[cut])
    highest_rejected = float(ranked[cut - 1]) if cut else 0.0
    middle = (highest_rejected + lowest_accepted) / 2
    if highest_rejected < middle < lowest_accepted:
        return middle
    # Between adjacent floats the middle may round down onto the rejected score.
    return lowest_accepted
