"""The metrics of a regression."""

import numpy as np

from tfloop.analysis.scores import Scores

FIGURES = ("mae", "rmse", "r2")


def by_output(scored: Scores, counts: np.ndarray) -> np.ndarray:
    """[outputs, figure, R], for R resamples. `counts` is [N, R]: how often each clip is drawn."""
    results = []
    for known, truth, said in outputs(scored):
        weights, errors = counts[known].T.astype(float), said - truth
        with np.errstate(invalid="ignore", divide="ignore"):
            weights /= weights.sum(1, keepdims=True)
            centred, squared = truth - truth[:1], weights @ errors**2
            spread = weights @ centred**2 - (weights @ centred) ** 2
            # For labels that are all the same, scikit-learn gives 1 if they are met, and else 0.
            r2 = np.where(spread > 0, 1 - squared / spread, squared == 0)
        figures = np.array([weights @ np.abs(errors), np.sqrt(squared), r2])
        results.append(np.where(counts[known].any(0), figures, np.nan))
    return np.array(results)


def outputs(scored: Scores) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each: which clips have a label, those labels, and the predictions for them."""
    known = np.ones(scored.labels.shape, bool) if scored.known is None else scored.known[:]
    columns = zip(known.T, scored.labels[:].T, scored.probabilities[:].T)
    return [(mask, truth[mask], said[mask]) for mask, truth, said in columns]
