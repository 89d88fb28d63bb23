"""A stored model judged on labelled data: figures, thresholds, intervals and the page."""

import dataclasses
from typing import Any

from tfloop import storage
from tfloop.analysis import evaluation, thresholds
from tfloop.analysis.scores import Scores
from tfloop.data import paths
from tfloop.data.clips import opening
from tfloop.data.feeds.feed import Feed
from tfloop.data.spec import DataSpec
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, log
from tfloop.experiment.inference import scoring
from tfloop.experiment.inference.results import EvaluationResult
from tfloop.experiment.settings import EvaluateSettings
from tfloop.experiment.stored import run_report
from tfloop.experiment.stored.model_loading import spec_of
from tfloop.experiment.stored.run_report import Thresholds
from tfloop.experiment.stored.stored_model import StoredModel
from tfloop.loop import out_of_memory
from tfloop.report import tables
from tfloop.storage import files
from tfloop.tasks import Task
from tfloop.tracking.display import Display
from tfloop.util.content_hashes import same_data


def evaluate(stored: StoredModel, data: Any, settings: EvaluateSettings) -> EvaluationResult:
    """On `data`, or without it on the files that the settings name."""
    scored_on = ", ".join(settings.files) if data is None else "data from Python"
    if data is None:
        sources = paths.expand(settings.files, "--files")
        data = ClipSource(
            opening.open_with_spec(sources, settings, _spec(stored, settings), opening.Part(), True)
        )
    elif settings.label_key or settings.mask_key:
        raise InputError("label_key and mask_key are for files. Give their paths.")
    if type(stored.task) is Task:
        raise InputError(f"{stored.folder.place} does not store its task. Give it to Run as task=.")
    feed = stored.feed("evaluate", data, settings.batch_size)
    if kind := stored.task.label_kind:
        result = _assess(stored, feed, kind, settings, scored_on)
    else:
        with out_of_memory.explained_for_inference():
            figures = stored.evaluator.evaluate(feed, Display(False))
        result = EvaluationResult(figures, None, scored_on, stored.best)
    if not stored.knows_loss:
        result.pop("loss", None)
        log.warning("The run had a loss of its own, which is not stored. `loss` is left out.")
    if settings.per_class:
        if not result.assessment:
            raise InputError("--per_class is for tasks with classes.")
        with storage.output(settings.per_class) as path:
            files.write_text(path, tables.per_class_csv(result.assessment))
    return result


def _spec(stored: StoredModel, settings: EvaluateSettings) -> DataSpec:
    """The run's, but for the features that the settings name."""
    spec = spec_of(stored.folder)
    assert spec.classes
    mask_key = None if settings.mask_key == "none" else settings.mask_key or spec.classes.mask_key
    return dataclasses.replace(
        spec,
        schema=dataclasses.replace(
            spec.schema, label_key=settings.label_key or spec.schema.label_key
        ),
        classes=dataclasses.replace(spec.classes, mask_key=mask_key),
    )


def _assess(
    stored: StoredModel, feed: Feed, kind: str, settings: EvaluateSettings, scored_on: str
) -> EvaluationResult:
    scored, loss = scoring.score(stored.evaluator, feed, kind, stored.class_names)
    tuned: Thresholds | None = None
    if scored.regression:
        if settings.tune_thresholds:
            raise InputError("A regression has no thresholds to tune.")
    elif settings.tune_thresholds:
        tuned = _tune(stored, feed, scored)
    else:
        tuned = stored.thresholds or _tune_on_validation(stored, kind, settings.batch_size)
    judged = evaluation.evaluate(
        scored, thresholds=tuned.values if tuned else None, resamples=settings.resamples
    )
    if stored.knows_loss:
        judged.metrics["loss"] = loss
    bounds = {
        f"{name}_{end}": value
        for name, pair in judged.intervals.items()
        for end, value in zip(("low", "high"), pair)
    }
    known = tuned and tuned.tuned_on and same_data(tuned.tuned_on, _fingerprint(feed))
    if known or settings.tune_thresholds:
        scored_on += run_report.TUNED_HERE
    return EvaluationResult({**judged.metrics, **bounds}, judged, scored_on, stored.best)


def _tune_on_validation(stored: StoredModel, kind: str, batch_size: int) -> Thresholds | None:
    """For a run that did not get to store its thresholds."""
    run = stored.settings
    if not run or run.folds or not (run.valid_files or run.valid_fraction):
        return None
    try:
        sources = paths.expand(run.valid_files or run.train_files, "the run's validation files")
        part = opening.Part(run.valid_fraction or 0, held_out=bool(run.valid_fraction))
        clips = opening.open_with_spec(sources, run, spec_of(stored.folder), part, True)
    except InputError as error:
        log.warning(f"No thresholds were tuned: {error}")
        return None
    feed = stored.feed("evaluate", ClipSource(clips), batch_size)
    return _tune(stored, feed, scoring.score(stored.evaluator, feed, kind, stored.class_names)[0])


def _tune(stored: StoredModel, feed: Feed, scored: Scores) -> Thresholds:
    tuned = Thresholds(thresholds.tune(scored), _fingerprint(feed))
    if stored.which == "best":
        tuned.store(stored.folder, stored.best["step"])
    return tuned


def _fingerprint(feed: Feed) -> str:
    return " ".join(filter(None, (feed.fingerprint, feed.checksum)))
