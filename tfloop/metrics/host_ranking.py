"""Computes exact AUCs with NumPy, for replicas that are their worker's own CPU.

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
        exchange: The connection to the other workers.
        labels: This worker's boolean labels, in the shape (examples, classes).
        scores: Their scores. A NaN marks an unknown label.
        softmax: Whether the scores are logits that rank by their log-probabilities.
        micro: Whether to rank all pairs together too.
    """
    if softmax:
        scores = _log_probabilities(scores)
    unknown = np.isnan(scores)
    known = ~unknown if unknown.any() else None
    positives_by_class = _gather_positive_scores(exchange, labels & ~unknown, scores)
    columns = ranking.columns_without_progress_bar(labels, scores, known)
    local_ranks = []
    for positives, (_, class_scores) in zip(positives_by_class, columns):
        local_ranks.append(Ranks.among(positives, [class_scores]))
    if micro:
        all_positives = np.concatenate(positives_by_class)
        local_ranks.append(Ranks.among(all_positives, ranking.known_parts(scores, known)))
    area_pairs = [ranks.areas() for ranks in _sum_over_workers(exchange, local_ranks)]
    if not micro:
        area_pairs.append((np.nan, np.nan))
    return np.transpose(area_pairs)


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    """Returns the log-softmax of each row, in float64.

    In float32, nearly equal logits would round to equal log-probabilities.
    """
    values = logits.astype(np.float64)
    for block in ranking.row_blocks(values):
        values[block] -= values[block].max(axis=1, keepdims=True)
        values[block] -= np.log(np.exp(values[block]).sum(axis=1, keepdims=True))
    return values


def _gather_positive_scores(
    exchange: Exchange, positive: np.ndarray, scores: np.ndarray
) -> list[np.ndarray]:
    """Returns each class's scores of positive examples from all workers. All must call it."""
    class_count = scores.shape[1]
    rows, classes = np.divmod(np.flatnonzero(positive), class_count)
    by_worker = exchange.arrays_to_all({"classes": classes, "scores": scores[rows, classes]})
    all_classes = np.concatenate([arrays["classes"] for arrays in by_worker])
    all_scores = np.concatenate([arrays["scores"] for arrays in by_worker])
    scores_in_class_order = all_scores[np.argsort(all_classes)]
    class_ends = np.cumsum(np.bincount(all_classes, minlength=class_count))
    return np.split(scores_in_class_order, class_ends[:-1])


def _sum_over_workers(exchange: Exchange, local_ranks: list[Ranks]) -> list[Ranks]:
    """Turns ranks among this worker's scores into ranks among the scores of all workers.

    Every worker must call it, with ranks of the same positives.
    """

    def summed(counts: np.ndarray) -> np.ndarray:
        return exchange.total(counts).astype(np.int64)

    # The counts of all classes travel in one vector, and are then cut apart again.
    below = summed(np.concatenate([ranks.below for ranks in local_ranks]))
    through = summed(np.concatenate([ranks.through for ranks in local_ranks]))
    totals = summed(np.array([ranks.total for ranks in local_ranks])).tolist()
    global_ranks = []
    start = 0
    for ranks, total in zip(local_ranks, totals):
        stop = start + ranks.positives.size
        global_ranks.append(Ranks(ranks.positives, below[start:stop], through[start:stop], total))
        start = stop
    return global_ranks
