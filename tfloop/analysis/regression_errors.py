"""The figures of a regression, and its part of the page."""

from types import ModuleType

import numpy as np

from tfloop.analysis.scores import Scores
from tfloop.report import markup
from tfloop.report.markup import Html
from tfloop.util.formats import number

FIGURES = ("mae", "rmse", "r2")
_MOST_PLOTS, _ROWS = 12, 10


def by_output(scored: Scores, counts: np.ndarray) -> np.ndarray:
    """[outputs, figure, R], for R resamples. `counts` is [N, R]: how often each clip is drawn."""
    results = []
    for known, truth, said in _outputs(scored):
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


def sections(scored: Scores, rows: list[dict], plots: ModuleType | None) -> list[Html]:
    cards, worst = list[Html](), []
    for name, row, (known, truth, said) in zip(scored.classes, rows, _outputs(scored)):
        if plots and len(truth) and len(cards) < _MOST_PLOTS:
            cards.append(markup.plot(name, plots.scatter(truth, said)))
        clips, sizes = np.flatnonzero(known), np.abs(said - truth) / (row["rmse"] or 1)
        worst += [
            (sizes[i], [scored.ids[clips[i]], name, number(truth[i]), number(said[i])])
            for i in np.argsort(-sizes)[:_ROWS]
        ]
    worst.sort(key=lambda pair: -pair[0])
    errors = markup.table(["Clip", "Output", "True", "Predicted"], [w[1] for w in worst[:_ROWS]], 2)
    body = ([row["class"], *(number(row[key]) for key in ("support", *FIGURES))] for row in rows)
    tables = [
        markup.card("Largest errors", errors, "Ranked in units of each output's RMSE."),
        markup.card(
            "Figures for each output", markup.table(["Output", "Clips", "MAE", "RMSE", "R²"], body)
        ),
    ]
    return [
        markup.section("Predicted against true", markup.grid("plots", cards)),
        markup.section("Errors", markup.grid("tables", tables)),
    ]


def _outputs(scored: Scores) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each: which clips have a label, those labels, and the predictions for them."""
    known = np.ones(scored.labels.shape, bool) if scored.known is None else scored.known[:]
    columns = zip(known.T, scored.labels[:].T, scored.probabilities[:].T)
    return [(mask, truth[mask], said[mask]) for mask, truth, said in columns]
