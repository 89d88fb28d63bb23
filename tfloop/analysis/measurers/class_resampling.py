"""A classifier's metrics in many resamples of the clips at once.

A resample is a weight for each clip: how often it was drawn. Each class is therefore sorted once,
and a resample's metrics are weighted sums along that order.
"""

from collections.abc import Sequence

import numpy as np

from tfloop.analysis.measurers.base import Resampled, macro_means
from tfloop.analysis.scores import Scores

# Resamples are summed in groups that stay in the processor's cache.
_WEIGHTS_IN_GROUP = 1 << 21
_MOST_RESAMPLES_IN_GROUP = 64
# One uint64 holds the weights of four resamples, or of two where there are many clips.
_MOST_IN_UINT64 = 4


def resample(scores: Scores, counts: np.ndarray) -> Resampled:
    """Computes each bootstrap resample's AUC-ROC, average precision and F1, and maybe accuracy.

    `counts` is [clips, resamples], and says how often each clip is drawn. Accuracy is computed
    only for the kinds of labels that have one.
    """
    clip_count, resample_count = counts.shape
    groups = _in_groups(counts)
    all_clips = np.arange(clip_count)
    shape = (len(scores.classes), resample_count)
    auc_roc = np.full(shape, np.nan)
    auc_pr = np.full(shape, np.nan)
    f1 = np.full(shape, np.nan)
    classes = zip(scores.known_clips(), scores.per_class())
    with np.errstate(invalid="ignore", divide="ignore"):
        for column, (known, (truth, probabilities, predicted)) in enumerate(classes):
            if not truth.any():
                continue
            clips = all_clips[known]
            ranking = _Ranking(clips, truth, probabilities)
            areas = [ranking.areas(weights) for weights in groups]
            auc_roc[column], auc_pr[column] = np.concatenate(areas, axis=1)
            support = _total(groups, clips[truth])
            hits = _total(groups, clips[truth & predicted])
            predictions = _total(groups, clips[predicted])
            f1[column] = np.where(support > 0, 2 * hits / (support + predictions), np.nan)
    per_class = {"auc_roc": auc_roc, "auc_pr": auc_pr, "f1": f1}
    metrics = macro_means(per_class)
    if scores.kind.has_accuracy:
        metrics["accuracy"] = _total(groups, all_clips[scores.correct]) / clip_count
    return Resampled(metrics, per_class)


class _Weights:
    """Sums the weights of clips (how often each was drawn) in many bootstrap resamples at once.

    The weights of two or four resamples are packed into each uint64, which makes the sums several
    times faster. No carry crosses between them, because no sum exceeds the number of clips.
    """

    def __init__(self, counts: np.ndarray) -> None:
        self.clip_count, self._resample_count = counts.shape
        self._weight_type = np.uint16 if self.clip_count < 1 << 16 else np.uint32
        padding = -self._resample_count % _MOST_IN_UINT64
        padded = np.pad(counts.astype(self._weight_type), ((0, 0), (0, padding)))
        self._packed = np.ascontiguousarray(padded).view(np.uint64)

    def total(self, clips: np.ndarray) -> np.ndarray:
        """Returns the summed weight of these clips in each resample."""
        return self._unpack(self._packed.take(clips, axis=0).sum(axis=0))

    def running_totals(self, clips: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Returns the summed weight of `clips[:cut]` for each cut, as an array [cuts, resamples].

        The cuts must rise from 0 to `len(clips)`.
        """
        totals = np.zeros((len(cuts), self._packed.shape[1]), np.uint64)
        if len(clips):
            between_cuts = np.add.reduceat(self._packed.take(clips, axis=0), cuts[:-1], axis=0)
            np.cumsum(between_cuts, axis=0, out=totals[1:])
        return self._unpack(totals)

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        """Unpacks uint64s that each hold several resamples' sums, into floats [..., resamples]."""
        return packed.view(self._weight_type)[..., : self._resample_count].astype(np.float64)


def _in_groups(counts: np.ndarray) -> list[_Weights]:
    """Splits `counts` [clips, resamples] into groups of resamples that fit in the CPU's cache."""
    clip_count, resample_count = counts.shape
    size = max(_WEIGHTS_IN_GROUP // clip_count, _MOST_IN_UINT64)
    size = min(size, _MOST_RESAMPLES_IN_GROUP)
    size -= size % _MOST_IN_UINT64
    return [_Weights(counts[:, first : first + size]) for first in range(0, resample_count, size)]


def _total(groups: Sequence[_Weights], clips: np.ndarray) -> np.ndarray:
    """Returns the summed weight of these clips in each resample of all groups."""
    return np.concatenate([weights.total(clips) for weights in groups])


class _Ranking:
    """One class's clips from the highest score down, cut at each level.

    A level is a score that some positive clip has. AUC-ROC and average precision depend only on
    how much weight of positives and of negatives lies above and at each level.

    Args:
        clips: The numbers of the clips that have a label for the class.
        truth: Whether each of those clips has the class. At least one must.
        scores: The class's score for each of those clips.
    """

    def __init__(self, clips: np.ndarray, truth: np.ndarray, scores: np.ndarray) -> None:
        self._clips = clips
        # Clips below the last positive enter only through the total, which is known.
        order = np.flatnonzero(scores >= scores[truth].min())
        order = order[np.argsort(-scores[order])].astype(np.int32)
        positives = order[truth[order]]
        negatives = order[~truth[order]]
        self._positives = clips[positives]
        self._negatives = clips[negatives]

        # The scores are negated, because NumPy sorts and searches in rising order.
        levels, first_at_level = np.unique(-scores[positives], return_index=True)
        self._positive_cuts = np.append(first_at_level, len(positives))
        negative_scores = -scores[negatives]
        above = np.searchsorted(negative_scores, levels, "left")
        at_or_above = np.searchsorted(negative_scores, levels, "right")
        self._negative_cuts = np.unique(np.concatenate([[0], above, at_or_above]))
        # For each level, which of those cuts lie before and after the negatives that tie with it.
        self._cut_before_ties = np.searchsorted(self._negative_cuts, above)
        self._cut_after_ties = np.searchsorted(self._negative_cuts, at_or_above)

    def areas(self, weights: _Weights) -> np.ndarray:
        """Returns AUC-ROC and average precision, as an array [2, resamples].

        Both are NaN in a resample that lacks positives or negatives.
        """
        positive_totals = weights.running_totals(self._positives, self._positive_cuts)
        negative_totals = weights.running_totals(self._negatives, self._negative_cuts)
        # These four are [levels, resamples].
        positives_at = np.diff(positive_totals, axis=0)
        positives_at_or_above = positive_totals[1:]
        negatives_above = negative_totals[self._cut_before_ties]
        negatives_at_or_above = negative_totals[self._cut_after_ties]

        all_positives = positive_totals[-1]
        if len(self._clips) == weights.clip_count:
            all_negatives = weights.clip_count - all_positives
        else:
            all_negatives = weights.total(self._clips) - all_positives

        # A pair of a positive and a negative is in the wrong order by half if their scores tie.
        twice_wrong_pairs = (positives_at * (negatives_above + negatives_at_or_above)).sum(axis=0)
        auc_roc = 1 - twice_wrong_pairs / (2 * all_positives * all_negatives)
        accepted = np.maximum(positives_at_or_above + negatives_at_or_above, 1)
        summed_precision = (positives_at * positives_at_or_above / accepted).sum(axis=0)
        average_precision = summed_precision / all_positives
        return np.where(all_negatives > 0, [auc_roc, average_precision], np.nan)
