"""report.html: a run and its model on one self-contained page."""

import importlib
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tfloop.analysis import curves
from tfloop.analysis.evaluation import Evaluation
from tfloop.errors import InputError, listing
from tfloop.report import findings, markup, value_sections
from tfloop.report.markup import Html, tag
from tfloop.report.series import History
from tfloop.run_dir.time_use import TimeUse
from tfloop.util.formats import duration, number
from tfloop.util.lazy import require

_MOST_CURVES = 12
_MOST_EPOCHS = 300
_LABELS = {
    "auc_pr": "Average precision",
    "auc_roc": "AUC-ROC",
    "accuracy": "Accuracy",
    "f1": "F1",
    "f1_tuned": "F1, tuned",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "loss": "Loss",
    "recent_loss": "Loss by log interval",
    "perplexity": "Perplexity",
    "examples": "Examples",
}
_VITALS = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "examples_per_second": "Examples a second",
    "input_wait": "Share of time waiting for input",
}
_SPEEDS = {
    "examples_per_second": "Examples a second",
    "tokens_per_second": "Tokens a second",
    "steps_per_second": "Steps a second",
    "ms_per_step": "Milliseconds a step",
    "input_wait": "Waiting for input",
}


def render(
    *,
    title: str,
    records: Sequence[dict[str, Any]],
    settings: Mapping[str, object],
    assessment: Evaluation | None = None,
    scored_on: str = "",
    best: Mapping[str, Any] | None = None,
    time_use: TimeUse | None = None,
) -> str:
    """The page, to be saved as UTF-8. It has no script and loads nothing.

    `records` are the rows of metrics.jsonl. `scored_on` says in words which data `assessment` is
    of. `best` holds the `monitor`, `value`, `step` and `epoch` of the best weights. Without
    matplotlib the page has its tables but no plots.
    """
    history, best = History(records), best or {}
    plots, remarks = plotting()
    parts = [tag("h1", title), tag("p", _progress(history, best)), *remarks]
    if assessment is None:
        parts += [_logged_headline(history, best), _training(history, best, plots)]
    else:
        parts += [_headline(assessment, scored_on), _training(history, best, plots)]
        if assessment.scored.regression:
            parts += value_sections.sections(assessment.scored, assessment.per_class, plots)
        else:
            parts += [
                _ranking(assessment, plots),
                findings.errors(assessment),
                findings.classes(assessment),
            ]
    return markup.document(title, [*parts, _speed(history), _time(time_use), _settings(settings)])


def plotting() -> tuple[ModuleType | None, list[Html]]:
    """The module `plots`; or without matplotlib, a remark for the page."""
    try:
        require("matplotlib.figure", extra="report", purpose="Drawing this page's plots")
    except InputError as error:
        return None, [tag("p", error)]
    return importlib.import_module("tfloop.report.plots"), []


def fragment(title: str, records: Sequence[dict[str, Any]]) -> str:
    """The learning curves alone, with no style sheet, for a notebook."""
    history, figures = History(records), []
    if plots := plotting()[0]:
        for name in history.metrics()[:_MOST_CURVES]:
            lines = history.series(name, "train"), history.series(name, "epoch")
            card = markup.plot(
                _LABELS.get(name, name), plots.over_steps(*lines, history.series(f"val_{name}"))
            )
            figures.append(tag("div", card, style="display:inline-block;width:360px"))
    heading = tag("p", tag("b", title), " ", _progress(history, {}))
    return tag("div", heading, *figures, _epochs(history, unfolded=not figures))


def _progress(history: History, best: Mapping[str, Any]) -> str:
    sentences = []
    if history.has("step"):
        sentences.append(f"Trained to {_position(history.records[-1])}.")
    if best:
        value = number(best.get("value"), 4)
        sentences.append(f"Best {best.get('monitor')}: {value}, at {_position(best)}.")
    return " ".join(sentences)


def _position(row: Mapping[str, Any]) -> str:
    epoch = "" if row.get("epoch") is None else f" (epoch {number(row['epoch'])})"
    return f"step {number(row.get('step'))}{epoch}"


def _headline(assessment: Evaluation, scored_on: str) -> Html:
    figures, many = assessment.metrics, len(assessment.scored.classes) > 1
    names = [name for name in _LABELS if name in figures]
    names += [name for name in figures if name not in _LABELS and not name.endswith("_micro")]
    tiles = []
    for name in names:
        low, high = assessment.intervals.get(name, (math.nan, math.nan))
        notes = [] if math.isnan(low) else [f"{low:.3f} – {high:.3f}"]
        if many and f"{name}_micro" in figures:
            notes.append(f"micro {number(figures[f'{name}_micro'])}")
        tiles.append(markup.tile(_LABELS.get(name, name), number(figures[name]), *notes))
    means, parts = (
        ("Means over", "outputs")
        if assessment.scored.regression
        else ("Macro means over", "classes")
    )
    sentences = [
        f"Scored on {scored_on.rstrip('.')}." if scored_on else "",
        f"{means} {len(assessment.scored.classes):,} {parts}." if many else "",
        "Ranges are 95% bootstrap intervals over clips." if assessment.intervals else "",
    ]
    return tag("section", tag("p", " ".join(sentences).strip()), markup.grid("tiles", tiles))


def _logged_headline(history: History, best: Mapping[str, Any]) -> Html:
    """Without an assessment: the best validation, or the last, or else the last training row."""
    row, prefix, source = history.validation(best.get("step")), "val_", "Validation"
    if row is None:
        row, prefix, source = history.records[-1] if history.records else {}, "", "Training"
    tiles = [
        markup.tile(_LABELS.get(name, name), number(row[prefix + name]))
        for name in history.metrics()
        if row.get(prefix + name) is not None
    ]
    if not tiles:
        return tag("p", "No figures have been logged.")
    note = tag("p", f"{source} figures at {_position(row)}.")
    return tag("section", note, markup.grid("tiles", tiles))


def _training(history: History, best: Mapping[str, Any], plots: ModuleType | None) -> Html:
    cards = []
    if plots is not None:
        for name in history.metrics()[:_MOST_CURVES]:
            logged, epochs = history.series(name, "train"), history.series(name, "epoch")
            image = plots.over_steps(
                logged, epochs, history.series(f"val_{name}"), best.get("step")
            )
            cards.append(markup.plot(_LABELS.get(name, name), image))
        cards += [
            markup.plot(label, plots.over_steps(history.series(name)))
            for name, label in _VITALS.items()
            if history.has(name)
        ]
    table = _epochs(history, unfolded=plots is None)
    return markup.section("Training", markup.grid("plots", cards), table)


def _epochs(history: History, unfolded: bool) -> Html:
    if not history.epochs:
        return Html()
    stride = math.ceil(len(history.epochs) / _MOST_EPOCHS)
    keys = ["epoch", "step"]
    keys += [key for name in history.metrics() for key in (name, f"val_{name}") if history.has(key)]
    rows = [[number(row.get(key), 4) for key in keys] for row in history.epochs[::-stride][::-1]]
    summary = "Figures by epoch" + (f" (one in {stride:,})" if stride > 1 else "")
    content = markup.table(keys, rows, text_columns=0)
    return tag("details", tag("summary", summary), content, kind="card", open="open" * unfolded)


def _ranking(assessment: Evaluation, plots: ModuleType | None) -> Html:
    if plots is None or (traced := curves.trace(assessment.scored)) is None:
        return Html()
    if len(assessment.per_class) > 1:
        values = np.array([row["auc_pr"] for row in assessment.per_class])
        title, labels = "Classes by average precision", ("average precision", "classes")
    else:
        values = assessment.scored.probabilities[:, :1].ravel()
        title, labels = "Clips by probability", ("probability", "clips")
    cards = [
        markup.plot("ROC curve", plots.roc(traced[0])),
        markup.plot("Precision-recall curve", plots.precision_recall(traced[1])),
        markup.plot(title, plots.histogram(values[~np.isnan(values)], *labels)),
    ]
    return markup.section("Ranking", markup.grid("plots", cards))


def _speed(history: History) -> Html:
    tiles = []
    for key, label in _SPEEDS.items():
        if history.has(key):
            # The median passes over the first steps, which include compiling.
            median = float(np.median(history.series(key).values))
            value = f"{median:.0%}" if key == "input_wait" else number(median, 1)
            tiles.append(markup.tile(label, value, "median"))
    seconds = history.series("seconds", "epoch").values
    if seconds.size:
        each = f"{duration(float(np.median(seconds)))} an epoch"
        tiles.append(markup.tile("Time", duration(float(seconds.sum())), each))
    return markup.section("Speed", markup.grid("tiles", tiles))


def _time(time_use: TimeUse | None) -> Html:
    if time_use is None:
        return Html()
    tiles = [
        markup.tile(activity.capitalize(), f"{share:.0%}", duration(share * time_use.total))
        for activity, share in time_use.shares().items()
    ]
    straggler = [tag("p", time_use.straggler)] if time_use.straggler else []
    return markup.section("Where the time went", markup.grid("tiles", tiles), *straggler)


def _settings(settings: Mapping[str, object]) -> Html:
    rows = [[name, _setting(value)] for name, value in settings.items()]
    half = (len(rows) + 1) // 2
    cards = [
        tag("div", markup.table([], part, text_columns=2), kind="card")
        for part in (rows[:half], rows[half:])
        if part
    ]
    return markup.section("Settings", markup.grid("tables", cards))


def _setting(value: object) -> str:
    if isinstance(value, list | tuple):
        return listing(value, most=20)
    return "-" if value is None else str(value)
