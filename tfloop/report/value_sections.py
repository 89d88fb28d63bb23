"""The page's sections about a model that predicts measured values."""

from types import ModuleType

import numpy as np

from tfloop.analysis.regression_errors import FIGURES, outputs
from tfloop.analysis.scores import Scores
from tfloop.report import markup
from tfloop.report.markup import Html
from tfloop.util.formats import number

_MOST_PLOTS, _ROWS = 12, 10


def sections(scored: Scores, rows: list[dict], plots: ModuleType | None) -> list[Html]:
    cards, worst = list[Html](), []
    for name, row, (known, truth, said) in zip(scored.classes, rows, outputs(scored)):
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
