"""The evaluate command: a model's metrics on labelled data, with thresholds and intervals."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfloop.analysis import evaluation, thresholds
from tfloop.analysis.evaluation import Evaluation
from tfloop.analysis.scores import Scores
from tfloop.data import paths
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import opening
from tfloop.data.clips.clips import RecordClips
from tfloop.data.feeds.feed import Feed
from tfloop.data.metadata.stated import StatedLabels
from tfloop.data.tfrecords import TFRecords, files_and_part_of
from tfloop.errors import InputError, log
from tfloop.experiment import data_summary, outputs
from tfloop.experiment.detection import finding, scanning, scoring, truth
from tfloop.experiment.detection.scoring import Scan
from tfloop.experiment.inference import seen_clips
from tfloop.experiment.predictor import clips_of
from tfloop.experiment.settings import EvaluateSettings
from tfloop.experiment.stored import run_report
from tfloop.experiment.stored.load_predictor import StoredPredictor
from tfloop.experiment.stored.stored_run import StoredRun, Thresholds
from tfloop.report import tables
from tfloop.storage import atomic
from tfloop.tasks import Task
from tfloop.util.content_hashes import same_data

_FLAGS_FOR_EVENTS = (
    "threshold",
    "min_event_seconds",
    "max_gap_seconds",
    "max_false_alarms_per_hour",
    "collar_seconds",
)


class EvaluationResult(dict[str, float]):
    """The metrics by name, with the ends of their intervals as `NAME_low` and `NAME_high`.

    Attributes:
        assessment: The full evaluation, with each class's results. It is None for a task whose
            labels are of no built-in kind.
        scored_on: A description of the evaluated data, such as its file names.
        best: The header of the evaluated weights. It has their `step`, and for the best weights
            also the monitored metric's name (`monitor`) and `value`.
    """

    def __init__(
        self,
        metrics: Mapping[str, float],
        evaluation: Evaluation | None,
        scored_on: str,
        weights_header: Mapping[str, Any],
    ) -> None:
        super().__init__(metrics)
        self.assessment = evaluation
        self.scored_on = scored_on
        self.best = weights_header

    def __reduce__(self) -> tuple[type, tuple[dict[str, float]]]:
        # It is pickled as a plain dict, since the scores behind it may lie in a temporary file.
        return dict, (dict(self),)

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """A row for each class: its `class`, `support`, metrics and any tuned `threshold`."""
        return self.assessment.per_class if self.assessment else []


def check_outputs(run: StoredRun, settings: EvaluateSettings) -> None:
    """Raises InputError unless the files that `--per_class` and `--report` name may be written.

    It is called before the model is loaded, so that the error comes early.
    """
    if settings.per_class:
        inputs = outputs.inputs_of(*(each.settings for each in run.members), files=settings.files)
        outputs.check_file("per_class", settings.per_class, outputs.CSV, inputs)
    if settings.report:
        run_report.check_output("report", settings.report, run, settings.files)
    if settings.report and settings.report == settings.per_class:
        raise InputError("--per_class and --report name the same file.")


def evaluate(
    predictor: StoredPredictor, settings: EvaluateSettings, data: Any = None
) -> EvaluationResult:
    """Returns the model's metrics on `data`, or on `settings.files` if `data` is None.

    It also writes the per-class CSV file and the HTML report, if the settings name files for them.
    """
    clips: RecordClips | None
    if data is None:
        scored_on = ", ".join(settings.files)
        clips = _open_files(predictor.run, settings)
        data = ClipSource(clips)
    elif settings.label_key or settings.mask_key:
        raise InputError("label_key and mask_key are for files. Give their paths.")
    else:
        scored_on = "data from Python"
        clips = _recordings_in(predictor, data, settings)
    if type(predictor.task) is Task:
        raise InputError(f"{predictor.run.place} does not store its task. Give it to Run as task=.")

    if clips and clips.spec.classes and clips.spec.classes.kind.has_frames:
        seen_clips.warn(predictor.run, clips)
        result = _evaluate_events(predictor, clips, settings, scored_on)
    else:
        _refuse_flags_for_events(settings)
        feed = predictor.feed("evaluate", data, settings.batch_size)
        scored_clips = clips_of(feed)
        seen_clips.warn(predictor.run, scored_clips)
        if isinstance(scored_clips, RecordClips) and scored_clips.model_labelled.any():
            data_summary.warn_if_model_labelled(scored_clips)
            scored_on += " (model-labelled)"
        if predictor.kind and not predictor.gives_frames:
            result = _evaluate_scores(predictor, feed, settings, scored_on)
        else:
            metrics = predictor.metrics(feed)
            result = EvaluationResult(metrics, None, scored_on, predictor.weights_header)
    if not predictor.has_loss:
        result.pop("loss", None)
        log.warning("The run had a loss of its own, which is not stored. `loss` is left out.")

    if settings.per_class:
        _write_per_class(result, settings.per_class)
    if settings.report:
        write_report(predictor.run.refreshed(), result, settings.report)
    return result


def write_report(
    run: StoredRun, result: EvaluationResult, output: str | os.PathLike[str] | None
) -> Path | str:
    """Writes the HTML report to `output`, or else to the run's folder. Returns its path or URL."""
    html = run_report.render(run, result.best, result.assessment, result.scored_on)
    return run_report.write(run, html, output)


def _open_files(run: StoredRun, settings: EvaluateSettings) -> RecordClips:
    """Opens `--files` with the run's data spec, which `--label_key` and `--mask_key` override."""
    file_names = paths.expand(settings.files, "--files")
    spec = scanning.with_hop(run.data_spec_for_new_files(), settings.hop_seconds)
    if truth.have_events(file_names, settings):
        return truth.open_pieces(file_names, settings, spec)
    if spec.frame:
        raise InputError(
            f"{run.place} is a detector, and needs records from `prepare --detection`."
        )
    if settings.label_key:
        schema = dataclasses.replace(spec.schema, label_key=settings.label_key)
        spec = dataclasses.replace(spec, schema=schema)
    given = StatedLabels(mask_key=settings.mask_key)
    return opening.open_with_spec(
        file_names, settings, spec, opening.Part(), labelled=True, given=given
    )


def _recordings_in(
    predictor: StoredPredictor, data: Any, settings: EvaluateSettings
) -> RecordClips | None:
    """Opens `TFRecords` that hold events as the run needs them. Other data gives None."""
    if not isinstance(data, TFRecords) or not predictor.spec:
        return None
    file_names, part = files_and_part_of(data)
    if not truth.have_events(file_names, settings):
        return None
    spec = scanning.with_hop(predictor.run.data_spec_for_new_files(), settings.hop_seconds)
    return truth.open_pieces(file_names, settings, spec, part)


def _refuse_flags_for_events(settings: EvaluateSettings) -> None:
    for flag in _FLAGS_FOR_EVENTS:
        if getattr(settings, flag) != getattr(EvaluateSettings, flag):
            raise InputError(f"--{flag} is for records with events, from `prepare --detection`.")


def _evaluate_events(
    predictor: StoredPredictor, pieces: RecordClips, settings: EvaluateSettings, scored_on: str
) -> EvaluationResult:
    """Finds the events in annotated recordings, and compares them with the true ones."""
    if settings.tune_thresholds and not predictor.gives_frames:
        raise InputError(
            "A clip classifier's thresholds are tuned on clips. Try others with --threshold, or "
            "train a detector on these records."
        )
    if settings.max_false_alarms_per_hour is not None and not settings.tune_thresholds:
        raise InputError("--max_false_alarms_per_hour needs --tune_thresholds.")
    scan = Scan(predictor, pieces, settings.batch_size, truth.scored_classes(pieces))
    tuned: Thresholds | None
    if settings.tune_thresholds:
        if not scan.has_events:
            raise InputError(
                "--tune_thresholds needs events with times, and these files have none."
            )
        collar = min(settings.collar_seconds, scan.fitting_collar())
        tuned = scan.tune(settings.max_false_alarms_per_hour, collar)
        predictor.store_thresholds(tuned)
    else:
        tuned = stored_or_tuned_thresholds(predictor, settings.batch_size)
    chosen = finding.choose_decoding(tuned, len(predictor.class_names), settings)
    details = scan.evaluate(chosen, settings.collar_seconds, settings.resamples)
    if predictor.gives_frames:
        details.metrics.update(scoring.frame_metrics(predictor, pieces, settings.batch_size))
    if not predictor.has_loss:
        details.metrics.pop("loss", None)
    if tuned and tuned.tuned_on == scan.recordings.fingerprint():
        scored_on += run_report.TUNED_HERE
    return EvaluationResult(_with_intervals(details), details, scored_on, predictor.weights_header)


def _evaluate_scores(
    predictor: StoredPredictor, feed: Feed, settings: EvaluateSettings, scored_on: str
) -> EvaluationResult:
    """Scores every clip, and works out the exact metrics and their intervals from those scores."""
    scores, loss = predictor.score(feed)
    tuned = _choose_thresholds(predictor, feed, scores, settings)
    details = evaluation.evaluate(
        scores, thresholds=tuned.values if tuned else None, resamples=settings.resamples
    )
    if predictor.has_loss:
        details.metrics["loss"] = loss
    if settings.tune_thresholds or _were_tuned_on(tuned, feed):
        scored_on += run_report.TUNED_HERE
    return EvaluationResult(_with_intervals(details), details, scored_on, predictor.weights_header)


def _with_intervals(details: Evaluation) -> dict[str, float]:
    """Returns the metrics by name, and their intervals' ends as `NAME_low` and `NAME_high`."""
    metrics = dict(details.metrics)
    for name, (low, high) in details.intervals.items():
        metrics[f"{name}_low"] = low
        metrics[f"{name}_high"] = high
    return metrics


def _choose_thresholds(
    predictor: StoredPredictor, feed: Feed, scores: Scores, settings: EvaluateSettings
) -> Thresholds | None:
    """Returns the decision thresholds to evaluate with, or None if there are none.

    `--tune_thresholds` tunes them on `scores`. Otherwise they are the run's stored ones, or else
    they are tuned on its validation data. A regression has none.
    """
    if predictor.gives_values:
        if settings.tune_thresholds:
            raise InputError("A regression has no thresholds to tune.")
        return None
    if settings.tune_thresholds:
        return _tune_and_store(predictor, feed, scores)
    return stored_or_tuned_thresholds(predictor, settings.batch_size)


def stored_or_tuned_thresholds(predictor: StoredPredictor, batch_size: int) -> Thresholds | None:
    """Returns the run's stored thresholds, or else tunes them on its validation data, if any."""
    return predictor.thresholds() or _tune_on_validation_data(predictor, batch_size)


def _tune_on_validation_data(predictor: StoredPredictor, batch_size: int) -> Thresholds | None:
    """Tunes and stores thresholds on the run's validation data. Returns None without that data."""
    flags = predictor.run.settings
    if len(predictor.run.members) > 1:  # Other members may have trained on that data.
        return None
    if not flags or flags.folds or not (flags.valid_files or flags.valid_fraction):
        return None
    part = opening.Part(
        flags.valid_fraction or 0, held_out=bool(flags.valid_fraction), group_key=flags.group_key
    )
    try:
        patterns = flags.valid_files or flags.train_files
        file_names = paths.expand(patterns, "the run's validation files")
        spec = predictor.run.data_spec_for_new_files()
        clips = opening.open_with_spec(file_names, flags, spec, part, labelled=True)
    except InputError as error:
        log.warning(f"No thresholds were tuned: {error}")
        return None
    if predictor.gives_frames:
        tuned = Scan(predictor, clips, batch_size).tune(flags.max_false_alarms_per_hour)
        predictor.store_thresholds(tuned)
        return tuned
    feed = predictor.feed("evaluate", ClipSource(clips), batch_size)
    return _tune_and_store(predictor, feed, predictor.score(feed).scores)


def _tune_and_store(predictor: StoredPredictor, feed: Feed, scores: Scores) -> Thresholds:
    tuned = Thresholds(thresholds.tune(scores), tuned_on=_fingerprint(feed))
    predictor.store_thresholds(tuned)
    return tuned


def _were_tuned_on(tuned: Thresholds | None, feed: Feed) -> bool:
    if not tuned or not tuned.tuned_on:
        return False
    return same_data(tuned.tuned_on, _fingerprint(feed))


def _fingerprint(feed: Feed) -> str:
    """Returns a string that identifies a feed's data. It is empty for a user's Dataset."""
    parts = [part for part in (feed.fingerprint, feed.checksum) if part]
    return " ".join(parts)


def _write_per_class(result: EvaluationResult, output: str) -> None:
    if not result.assessment:
        raise InputError("--per_class is for tasks with classes.")
    atomic.write_output(output, tables.per_class_csv(result.assessment))
