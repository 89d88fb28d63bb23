"""How good a model is on a set of clips: headline figures, intervals and a row per class."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfloop.analysis import bootstrap, regression_errors
from tfloop.analysis.scores import Scores
from tfloop.errors import InputError
from tfloop.metrics import ranking


@dataclass
class Evaluation:
    """What `evaluate` finds. A figure that is undefined is NaN."""

    scored: Scores
    thresholds: np.ndarray | None
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    per_class: list[dict[str, Any]]

    def weakest(self, count: int) -> list[dict[str, Any]]:
        """The rows with the lowest average precision, among the classes that have one."""
        if self.scored.regression:
            return sorted(self.per_class, key=lambda row: row["r2"])[:count]
        rows = [row for row in self.per_class if not np.isnan(row["auc_pr"])]
        return sorted(rows, key=lambda row: row["auc_pr"])[:count]


def evaluate(
    scored: Scores, *, thresholds: np.ndarray | None = None, resamples: int = 200, seed: int = 0
) -> Evaluation:
    """Exact figures, with 95% intervals from `resamples` bootstrap resamples of the clips.

    Macro AUCs average the classes that have both positives and negatives. Macro F1, at p > 0.5 or
    by arg-max, averages the classes that have positives. The `_tuned` figures
    decide each class on its own by `p >= threshold`, for multiclass too.

    The intervals are percentile intervals, shifted so that the resamples' median falls on the
    figure, since resampling inflates the average precision of rare classes.
    """
    scored.check()
    if scored.regression:
        return _of_regression(scored, resamples, seed)
    if thresholds is not None:
        thresholds = np.asarray(thresholds, np.float64)
        if thresholds.shape != (len(scored.classes),):
            raise InputError(
                f"There are {thresholds.size} thresholds for {len(scored.classes)} classes. "
                "Tune them again for this model."
            )
    areas, counts = [], []
    for number, (truth, scores, said) in enumerate(scored.per_class()):
        areas.append(ranking.Ranks.of(truth, scores).areas())
        tuned = said if thresholds is None else scores >= thresholds[number]
        counts.append(
            [np.count_nonzero(c) for c in (truth, truth & said, said, truth & tuned, tuned)]
        )
    (roc, ap), (support, hits, said, *tuned_counts) = np.array(areas).T, np.array(counts).T
    table = {"support": support, "auc_roc": roc, "auc_pr": ap, **_rates(support, hits, said)}

    figures = {"auc_roc": ranking.macro(roc), "auc_pr": ranking.macro(ap)}
    pooled = ranking.Ranks.pooled(scored.labels, scored.probabilities, scored.known)
    figures["auc_roc_micro"], figures["auc_pr_micro"] = pooled.areas()
    figures["f1"] = ranking.macro(table["f1"])
    figures["f1_micro"] = float(_rates(support.sum(), hits.sum(), said.sum())["f1"])
    if scored.exclusive or scored.binary:
        figures["accuracy"] = ranking.macro(scored.correct)
    figures["examples"] = len(scored.ids)
    if thresholds is not None:
        table["threshold"] = thresholds
        table.update({f"{k}_tuned": v for k, v in _rates(support, *tuned_counts).items()})
        figures["f1_tuned"] = ranking.macro(table["f1_tuned"])

    per_class = [
        {"class": name, **{key: values[index].item() for key, values in table.items()}}
        for index, name in enumerate(scored.classes)
    ]
    intervals = bootstrap.intervals(scored, figures, resamples, seed)
    return Evaluation(scored, thresholds, figures, intervals, per_class)


def _of_regression(scored: Scores, resamples: int, seed: int) -> Evaluation:
    table = regression_errors.by_output(scored, np.ones((len(scored.ids), 1), np.uint8))[..., 0]
    figures = {
        name: ranking.macro(values) for name, values in zip(regression_errors.FIGURES, table.T)
    }
    figures["examples"] = len(scored.ids)
    counts = (np.arange(len(scored.ids))[clips].size for clips in scored.known_clips())
    rows = [
        {"class": name, "support": count, **dict(zip(regression_errors.FIGURES, values))}
        for name, count, values in zip(scored.classes, counts, table.tolist())
    ]
    return Evaluation(
        scored, None, figures, bootstrap.intervals(scored, figures, resamples, seed), rows
    )


def _rates(support: np.ndarray, hits: np.ndarray, said: np.ndarray) -> dict[str, np.ndarray]:
    with np.errstate(invalid="ignore"):
        return {
            "precision": hits / said,
            "recall": hits / support,
            # As with the AUCs, a class without positives is left out of the macro mean.
            "f1": np.where(support > 0, 2 * hits / (support + said), np.nan),
        }
