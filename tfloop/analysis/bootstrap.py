"""Confidence intervals, by resampling clips.

A resample is a weight for each clip: how often it was drawn. Each class is therefore sorted once,
and a resample's figures are weighted sums along that order.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from tfloop.analysis import regression_errors
from tfloop.analysis.scores import Scores
from tfloop.metrics.ranking import macro

_MOST_WEIGHTS = 40 << 20  # Held at once.
# Resamples are summed in groups that stay in the processor's cache.
_WEIGHTS_IN_GROUP, _MOST_IN_GROUP = 1 << 21, 64

_BOUNDS = {"mae": (0, np.inf), "rmse": (0, np.inf), "r2": (-np.inf, 1)}


def intervals(
    scored: Scores, figures: Mapping[str, float], resamples: int, seed: int
) -> dict[str, tuple[float, float]]:
    """95% intervals around `figures`: a percentile bootstrap, centred on the measured figure.

    A resample repeats some positives and loses others, which inflates the average precision of
    rare classes. The mean over hundreds of classes keeps that bias but has little spread, so the
    plain 2.5th to 97.5th percentiles can lie wholly above the figure. They are therefore shifted
    by the distance from the resamples' median to the figure, and clipped to [0, 1]. Without bias
    the shift vanishes. A figure that is undefined has the interval (NaN, NaN).

    The interval is for the figure expected on a test set of this size. With few positives a
    class, that is above the average precision which a far larger set would give.
    """
    if resamples <= 0 or not len(scored.ids):
        return {}
    resampler = Resampler(scored)
    groups = [resampler.metrics(group) for group in draw(len(scored.ids), resamples, seed)]
    return {
        name: _centred(np.concatenate([group[name] for group in groups]), figures[name], name)
        for name in groups[0]
        if name in figures
    }


class Resampler:
    """Computes the figures of resamples without building them."""

    def __init__(self, scored: Scores) -> None:
        self._scored = scored
        self.names = (
            regression_errors.FIGURES
            if scored.regression
            else ("auc_roc", "auc_pr", "f1", "accuracy")
        )

    def metrics(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        """Each figure for R resamples. `counts` is [N, R], and each column sums to N."""
        return self.with_classes(counts)[0]

    def with_classes(self, counts: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The same; and [class, figure, R], of the first three `names`."""
        if self._scored.regression:
            by_class, others = regression_errors.by_output(self._scored, counts), list[np.ndarray]()
        else:
            by_class, *others = self._of_classes(counts)
        return dict(zip(self.names, [*np.apply_along_axis(macro, 0, by_class), *others])), by_class

    def _of_classes(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = min(max(_WEIGHTS_IN_GROUP // len(counts), 4), _MOST_IN_GROUP) // 4 * 4
        groups = [_Weights(counts[:, at : at + size]) for at in range(0, counts.shape[1], size)]
        scored, every = self._scored, np.arange(len(counts))

        def totals(clips: np.ndarray) -> np.ndarray:
            return np.concatenate([weights.total(clips) for weights in groups])

        by_class = np.full((len(scored.classes), 3, counts.shape[1]), np.nan)
        with np.errstate(invalid="ignore", divide="ignore"):
            for row, known, (truth, scores, said) in zip(
                by_class, scored.known_clips(), scored.per_class()
            ):
                if truth.any():
                    ranking, support = (
                        _Ranking(clips := every[known], truth, scores),
                        totals(clips[truth]),
                    )
                    row[:2] = np.concatenate([ranking.areas(weights) for weights in groups], axis=1)
                    f1 = 2 * totals(clips[truth & said]) / (support + totals(clips[said]))
                    row[2] = np.where(support > 0, f1, np.nan)
        return by_class, totals(every[scored.correct]) / len(counts)


class _Weights:
    """Sums of clips' weights, for a group of resamples at once.

    Several resamples share each 64-bit word, which makes the sums several times faster. No carry
    crosses between them, because no sum exceeds the number of clips.
    """

    def __init__(self, counts: np.ndarray) -> None:
        self.clips, self._resamples = counts.shape
        self._lane = np.uint16 if self.clips < 1 << 16 else np.uint32
        padded = np.pad(counts.astype(self._lane), ((0, 0), (0, -self._resamples % 4)))
        self._words = np.ascontiguousarray(padded).view(np.uint64)

    def total(self, clips: np.ndarray) -> np.ndarray:
        """[R]: the weight of these clips."""
        return self._unpack(self._words.take(clips, axis=0).sum(axis=0))

    def running(self, clips: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """[len(cuts), R]: the weight of `clips[:cut]`. `cuts` rise from 0 to `len(clips)`."""
        sums = np.zeros((len(cuts), self._words.shape[1]), np.uint64)
        if len(clips):
            parts = np.add.reduceat(self._words.take(clips, axis=0), cuts[:-1], axis=0)
            np.cumsum(parts, axis=0, out=sums[1:])
        return self._unpack(sums)

    def _unpack(self, words: np.ndarray) -> np.ndarray:
        return words.view(self._lane)[..., : self._resamples].astype(np.float64)


class _Ranking:
    """One class's clips from the highest score down, cut at each score that a positive has."""

    def __init__(self, clips: np.ndarray, truth: np.ndarray, scores: np.ndarray) -> None:
        """`clips` are those that have a label, which `truth` and `scores` are of."""
        # Clips below the last positive enter only through the total, which is known.
        order = np.flatnonzero(scores >= scores[truth].min())
        order = order[np.argsort(-scores[order])].astype(np.int32)
        self._positives, self._negatives = order[truth[order]], order[~truth[order]]
        levels, starts = np.unique(-scores[self._positives], return_index=True)
        self._positive_cuts = np.append(starts, len(self._positives))
        rivals = -scores[self._negatives]
        above = np.searchsorted(rivals, levels, "left")
        through = np.searchsorted(rivals, levels, "right")
        self._negative_cuts = np.unique(np.concatenate([[0], above, through]))
        self._above = np.searchsorted(self._negative_cuts, above)
        self._through = np.searchsorted(self._negative_cuts, through)
        self._clips, self._positives, self._negatives = (
            clips,
            clips[self._positives],
            clips[self._negatives],
        )

    def areas(self, weights: _Weights) -> np.ndarray:
        """[2, R]: AUC-ROC and average precision; NaN without positives or negatives."""
        found = weights.running(self._positives, self._positive_cuts)
        rivals = weights.running(self._negatives, self._negative_cuts)
        gained, found = np.diff(found, axis=0), found[1:]
        above, through = rivals[self._above], rivals[self._through]
        total = weights.clips if len(self._clips) == weights.clips else weights.total(self._clips)
        positives, negatives = found[-1], total - found[-1]
        roc = 1 - (gained * (above + through)).sum(axis=0) / (2 * positives * negatives)
        ap = (gained * found / np.maximum(found + through, 1)).sum(axis=0) / positives
        return np.where(negatives > 0, [roc, ap], np.nan)


def draw(clips: int, resamples: int, seed: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    at_once = max(_MOST_WEIGHTS // clips, 4)
    for start in range(0, resamples, at_once):
        counts = np.empty((min(at_once, resamples - start), clips), np.uint8)
        for row in counts:
            row[:] = np.bincount(rng.integers(clips, size=clips), minlength=clips)
        yield counts.T


def _centred(values: np.ndarray, figure: float, name: str) -> tuple[float, float]:
    values = values[~np.isnan(values)]
    if not values.size:
        return np.nan, np.nan
    spread = np.percentile(values, [2.5, 97.5]) - np.median(values)
    low, high = np.clip(figure + spread, *_BOUNDS.get(name, (0, 1)))
    return float(low), float(high)
