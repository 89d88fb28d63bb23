"""report.html: a run and its model on one self-contained page."""

import importlib
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tfloop.analysis.evaluation import Evaluation
from tfloop.errors import InputError, listing
from tfloop.report import augmentation, markup, presenters
from tfloop.report.markup import Html, tag
from tfloop.report.series import History, Record
from tfloop.run_dir.augmented_examples import AugmentedExamples
from tfloop.run_dir.time_use import TimeUse
from tfloop.util.formats import duration, number
from tfloop.util.lazy import require

_MOST_CURVES = 12
_MOST_EPOCHS = 300
# The titles of the metrics, in the order of their tiles.
_METRIC_TITLES = {
    "event_f1": "Event F1",
    "event_f1_macro": "Event F1, macro",
    "event_precision": "Event precision",
    "event_recall": "Event recall",
    "segment_f1": "Segment F1",
    "segment_f1_macro": "Segment F1, macro",
    "segment_precision": "Segment precision",
    "segment_recall": "Segment recall",
    "psds": "PSDS",
    "false_alarms_per_hour": "False alarms an hour",
    "onset_error": "Onset error, s",
    "offset_error": "Offset error, s",
    "onset_abs_error": "Absolute onset error, s",
    "offset_abs_error": "Absolute offset error, s",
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
# The tiles of these metrics have other than three decimals.
_DECIMALS = {
    "false_alarms_per_hour": 1,
    "onset_error": 4,
    "offset_error": 4,
    "onset_abs_error": 4,
    "offset_abs_error": 4,
}
# What is plotted after the metrics, to show whether the training was healthy.
_DIAGNOSTIC_TITLES = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "examples_per_second": "Examples a second",
    "input_wait": "Share of time waiting for input",
}
_SPEED_TITLES = {
    "examples_per_second": "Examples a second",
    "tokens_per_second": "Tokens a second",
    "steps_per_second": "Steps a second",
    "ms_per_step": "Milliseconds a step",
    "input_wait": "Waiting for input",
}


class Plotting(NamedTuple):
    """Whether a page can have plots.

    Attributes:
        plots: The module `report.plots`, or None if matplotlib is not installed.
        remarks: In that case, a paragraph for the page that says how to install it.
    """

    plots: ModuleType | None
    remarks: list[Html]


def render(
    *,
    title: str,
    records: Sequence[Record],
    settings: Mapping[str, object],
    evaluation: Evaluation | None = None,
    scored_on: str = "",
    best: Mapping[str, Any] | None = None,
    time_use: TimeUse | None = None,
    augmented: AugmentedExamples | None = None,
    model_labelled: int = 0,
) -> str:
    """Returns a run's page, to be saved as UTF-8. It has no script and loads nothing.

    Without matplotlib the page has its tables but no plots.

    Args:
        title: The run's name.
        records: The rows of metrics.jsonl.
        settings: The run's settings by name.
        evaluation: The evaluation of the model. Without one, the page shows the logged metrics.
        scored_on: A description of the evaluated data, which follows "Scored on" in the page.
        best: The `monitor`, `value`, `step` and `epoch` of the best weights.
        time_use: What the run spent its time on.
        augmented: Some training windows before and after augmentation.
        model_labelled: The number of training clips whose only labels were a model's scores.
    """
    history = History(records)
    best = best or {}
    plots, remarks = plotting()
    parts = [tag("h1", title), tag("p", _progress_sentences(history, best)), *remarks]
    if model_labelled:
        parts.append(tag("p", f"{model_labelled:,} of the training clips were model-labelled."))
    if evaluation is None:
        parts.append(_logged_headline(history, best.get("step")))
    else:
        parts.append(evaluated_headline(evaluation, scored_on))
    parts.append(_training_section(history, best.get("step"), plots))
    if evaluation is not None:
        parts += presenters.for_kind(evaluation.scores.kind).sections(evaluation, plots)
    parts.append(augmentation.section(augmented, with_plots=plots is not None))
    parts.append(_speed_section(history))
    parts.append(_time_section(time_use))
    parts.append(settings_section(settings))
    return markup.document(title, parts)


def plotting() -> Plotting:
    """Returns the module that draws plots or, without matplotlib, a remark on how to install it."""
    try:
        require("matplotlib.figure", extra="report", purpose="Drawing this page's plots")
    except InputError as error:
        return Plotting(plots=None, remarks=[tag("p", error)])
    return Plotting(plots=importlib.import_module("tfloop.report.plots"), remarks=[])


def fragment(title: str, records: Sequence[Record]) -> str:
    """Returns a run's learning curves as a piece of HTML for a notebook, with no style sheet."""
    history = History(records)
    plots = plotting().plots
    boxes = []
    if plots is not None:
        for card in _learning_curves(history, plots, best_step=None):
            boxes.append(tag("div", card, style="display:inline-block;width:360px"))
    heading = tag("p", tag("b", title), " ", _progress_sentences(history, best={}))
    return tag("div", heading, *boxes, _epoch_table(history, unfolded=not boxes))


def _metric_title(name: str) -> str:
    return _METRIC_TITLES.get(name, name)


def _progress_sentences(history: History, best: Mapping[str, Any]) -> str:
    """Says how far the run has got, and where its best weights are from."""
    sentences = []
    if history.has("step"):
        sentences.append(f"Trained to {_step_and_epoch(history.records[-1])}.")
    if best:
        value = number(best.get("value"), 4)
        sentences.append(f"Best {best.get('monitor')}: {value}, at {_step_and_epoch(best)}.")
    return " ".join(sentences)


def _step_and_epoch(row: Mapping[str, Any]) -> str:
    """Formats a logged row's step and epoch, such as "step 1,200 (epoch 3)"."""
    step = f"step {number(row.get('step'))}"
    if row.get("epoch") is None:
        return step
    return f"{step} (epoch {number(row['epoch'])})"


def evaluated_headline(evaluation: Evaluation, scored_on: str) -> Html:
    """Returns the top of the page: a tile for each metric, under a line that explains them."""
    names = [name for name in _METRIC_TITLES if name in evaluation.metrics]
    for name in evaluation.metrics:
        if name not in _METRIC_TITLES and not name.endswith("_micro"):
            names.append(name)
    tiles = [_metric_tile(evaluation, name) for name in names]

    scores = evaluation.scores
    presenter = presenters.for_kind(scores.kind)
    sentences = []
    if scored_on:
        sentences.append(f"Scored on {scored_on.rstrip('.')}.")
    if len(scores.classes) > 1:
        sentences.append(f"{presenter.means} over {len(scores.classes):,} {scores.kind.columns}.")
    if evaluation.intervals:
        sentences.append(f"Ranges are 95% bootstrap intervals over {presenter.units}.")
    return tag("section", tag("p", " ".join(sentences)), markup.grid("tiles", tiles))


def _metric_tile(evaluation: Evaluation, name: str) -> Html:
    """Returns a metric's tile, with its interval and its micro average where it has them."""
    notes = []
    decimals = _DECIMALS.get(name, 3)
    low, high = evaluation.intervals.get(name, (math.nan, math.nan))
    if not math.isnan(low):
        notes.append(f"{low:.{decimals}f} – {high:.{decimals}f}")
    micro = evaluation.metrics.get(f"{name}_micro")
    if micro is not None and len(evaluation.scores.classes) > 1:
        notes.append(f"micro {number(micro)}")
    return markup.tile(_metric_title(name), number(evaluation.metrics[name], decimals), *notes)


def _logged_headline(history: History, best_step: int | None) -> Html:
    """Returns the top of a page that has no evaluation, with tiles of the logged metrics.

    They are those of the best validation, or else of the last one, or else of the last row.
    """
    row = history.validation(best_step)
    prefix = "val_"
    source = "Validation"
    if row is None:
        row = history.records[-1] if history.records else {}
        prefix = ""
        source = "Training"
    tiles = []
    for name in history.metrics():
        value = row.get(prefix + name)
        if value is not None:
            tiles.append(markup.tile(_metric_title(name), number(value)))
    if not tiles:
        return tag("p", "No metrics have been logged.")
    note = tag("p", f"{source} metrics at {_step_and_epoch(row)}.")
    return tag("section", note, markup.grid("tiles", tiles))


def _training_section(history: History, best_step: int | None, plots: ModuleType | None) -> Html:
    """Returns the section with the learning curves, the diagnostics and the table of epochs."""
    cards = []
    if plots is not None:
        cards = _learning_curves(history, plots, best_step)
        for name, title in _DIAGNOSTIC_TITLES.items():
            if history.has(name):
                cards.append(markup.plot(title, plots.over_steps(history.series(name))))
    table = _epoch_table(history, unfolded=plots is None)
    return markup.section("Training", markup.grid("plots", cards), table)


def _learning_curves(history: History, plots: ModuleType, best_step: int | None) -> list[Html]:
    """Returns a card for each metric, which plots it in training and on validation data."""
    cards = []
    for name in history.metrics()[:_MOST_CURVES]:
        image = plots.over_steps(
            logged=history.series(name, "train"),
            epochs=history.series(name, "epoch"),
            valid=history.series(f"val_{name}"),
            best_step=best_step,
        )
        cards.append(markup.plot(_metric_title(name), image))
    return cards


def _epoch_table(history: History, *, unfolded: bool) -> Html:
    """Returns a table of each epoch's metrics, which the reader can fold away.

    Of very many epochs only every nth is shown, counted back from the last.
    """
    if not history.epochs:
        return Html()
    keys = ["epoch", "step"]
    for name in history.metrics():
        keys += [key for key in (name, f"val_{name}") if history.has(key)]
    stride = math.ceil(len(history.epochs) / _MOST_EPOCHS)
    rows = []
    for epoch in reversed(history.epochs[::-stride]):
        rows.append([number(epoch.get(key), 4) for key in keys])
    summary = "Metrics by epoch"
    if stride > 1:
        summary += f" (one in {stride:,})"
    table = markup.table(keys, rows, text_columns=0)
    state = "open" if unfolded else ""
    return tag("details", tag("summary", summary), table, kind="card", open=state)


def _speed_section(history: History) -> Html:
    """Returns the section with the run's median speeds and the time that its epochs took."""
    tiles = []
    for key, title in _SPEED_TITLES.items():
        if history.has(key):
            # The median passes over the first steps, which include compiling.
            median = float(np.median(history.series(key).values))
            value = f"{median:.0%}" if key == "input_wait" else number(median, 1)
            tiles.append(markup.tile(title, value, "median"))
    epoch_seconds = history.series("seconds", "epoch").values
    if epoch_seconds.size:
        total = duration(float(epoch_seconds.sum()))
        usual = duration(float(np.median(epoch_seconds)))
        tiles.append(markup.tile("Time", total, f"{usual} an epoch"))
    return markup.section("Speed", markup.grid("tiles", tiles))


def _time_section(time_use: TimeUse | None) -> Html:
    """Returns the section with each activity's share of the time, and any note on a slow worker."""
    if time_use is None:
        return Html()
    tiles = []
    for activity, share in time_use.shares().items():
        spent = duration(share * time_use.total)
        tiles.append(markup.tile(activity.capitalize(), f"{share:.0%}", spent))
    parts = [markup.grid("tiles", tiles)]
    if time_use.straggler:
        parts.append(tag("p", time_use.straggler))
    return markup.section("Where the time went", *parts)


def settings_section(settings: Mapping[str, object]) -> Html:
    """Returns the section with the settings, in two tables side by side."""
    rows = [[name, _setting_text(value)] for name, value in settings.items()]
    middle = math.ceil(len(rows) / 2)
    cards = []
    for half in (rows[:middle], rows[middle:]):
        if half:
            table = markup.table(headings=[], rows=half, text_columns=2)
            cards.append(tag("div", table, kind="card"))
    return markup.section("Settings", markup.grid("tables", cards))


def _setting_text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, list | tuple):
        return listing(value, most=20)
    return str(value)
