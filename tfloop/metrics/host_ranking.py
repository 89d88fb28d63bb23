"""Exact AUCs by NumPy, for replicas that are their worker's own CPU.

NumPy sorts several times faster than TensorFlow does on a CPU. As in `device_ranking`, each worker
ranks only its own scores, against the positives of all workers, and the counts are summed.
"""

import numpy as np

from tfloop.cluster.exchange import Exchange
from tfloop.metrics import ranking
from tfloop.metrics.ranking import Ranks


def areas(
    exchange: Exchange, labels: np.ndarray, scores: np.ndarray, *, softmax: bool, micro: bool
) -> np.ndarray:
    """Returns AUC-ROC and average precision, in an array of shape (2, classes + 1).

    The last column is over all (example, class) pairs, and is NaN unless `micro` is true. Every
    worker must call this together.

    Args:
        exchange: Reaches the other workers.
        labels: This worker's labels, as (examples, classes).
        scores: Their scores. A NaN marks an unknown label.
        softmax: Whether the scores are logits that rank by their log-probabilities.
        micro: Whether to rank all pairs together too.
    """
    if softmax:
        scores = _log_probabilities(scores)
    unknown = np.isnan(scores)
    known = ~unknown if unknown.any() else None
    positives = _positives_of_all_workers(exchange, labels & ~unknown, scores)
    columns = ranking.columns(labels, scores, known)
    ranks = [Ranks.among(theirs, [own]) for theirs, (_, own) in zip(positives, columns)]
    if micro:
        ranks.append(Ranks.among(np.concatenate(positives), ranking.known_parts(scores, known)))
    found = [summed.areas() for summed in _summed(exchange, ranks)]
    if not micro:
        found.append((np.nan, np.nan))
    return np.transpose(found)


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    # In float32, nearly equal logits would round to equal log-probabilities.
    values = logits.astype(np.float64)
    for block in ranking.row_blocks(values):
        values[block] -= values[block].max(axis=1, keepdims=True)
        values[block] -= np.log(np.exp(values[block]).sum(axis=1, keepdims=True))
    return values


def _positives_of_all_workers(
    exchange: Exchange, positive: np.ndarray, scores: np.ndarray
) -> list[np.ndarray]:
    """Returns the scores of each class's positives."""
    places = np.flatnonzero(positive)
    rows, classes = np.divmod(places, scores.shape[1])
    shared = exchange.arrays_to_all({"classes": classes, "scores": scores[rows, classes]})
    all_classes = np.concatenate([arrays["classes"] for arrays in shared])
    all_scores = np.concatenate([arrays["scores"] for arrays in shared])
    ends = np.cumsum(np.bincount(all_classes, minlength=scores.shape[1]))
    return np.split(all_scores[np.argsort(all_classes)], ends[:-1])


def _summed(exchange: Exchange, ranks: list[Ranks]) -> list[Ranks]:
    """Turns ranks among this worker's scores into ranks among the scores of all workers."""
    ends = np.cumsum([own.positives.size for own in ranks])[:-1]

    def over_workers(counts: np.ndarray) -> np.ndarray:
        return exchange.total(counts).astype(np.int64)

    below = np.split(over_workers(np.concatenate([own.below for own in ranks])), ends)
    through = np.split(over_workers(np.concatenate([own.through for own in ranks])), ends)
    totals = over_workers(np.array([own.total for own in ranks])).tolist()
    return list(map(Ranks, (own.positives for own in ranks), below, through, totals))
