"""The compare command: scores two sides on the same clips, and compares their metrics.

A side is one run, or several runs that differ only in their seed. A folder of folds counts as one
run: their ensemble.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfloop.analysis import comparison
from tfloop.analysis.comparison import Comparison
from tfloop.analysis.detection.evaluation import compare_events
from tfloop.analysis.detection.event_scores import EventScores
from tfloop.analysis.disk_matrix import DiskMatrix
from tfloop.analysis.scores import Scores
from tfloop.cluster.strategy import local_strategy
from tfloop.data import paths
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import opening
from tfloop.data.index import scan
from tfloop.data.labels import label_formats
from tfloop.data.metadata.stated import StatedLabels
from tfloop.data.records import schema_inference
from tfloop.errors import InputError, listing, log
from tfloop.experiment import data_summary, outputs
from tfloop.experiment.detection import finding, truth
from tfloop.experiment.detection.scoring import Scan
from tfloop.experiment.inference import evaluating, seen_clips
from tfloop.experiment.settings import CompareSettings, EventSettings
from tfloop.experiment.stored import stored_ensemble, stored_flags
from tfloop.experiment.stored.load_ensemble import load_predictor
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.metrics.ranking import Matrix, row_blocks
from tfloop.report.comparison_page import Side
from tfloop.report.series import History


def compare(settings: CompareSettings) -> tuple[Side, Side, Comparison]:
    """Scores the runs of both entries of `--model_dirs` on the same files.

    Returns the results of the first entry's runs, those of the second's, and their differences.
    """
    if len(settings.model_dirs) != 2:
        raise InputError(
            "--model_dirs takes two sides, as A,B. Each is a run, a folder of folds, or a quoted "
            "glob of runs that differ in seed."
        )
    name_a, name_b = settings.model_dirs
    runs_a = _find_runs(name_a)
    runs_b = _find_runs(name_b)
    all_flags = [member.settings for run in runs_a + runs_b for member in run.members]
    inputs = outputs.inputs_of(*all_flags, files=settings.files)
    outputs.check_file("report", settings.report, outputs.HTML, inputs)
    file_names = paths.expand(settings.files, "--files")
    scores: list[Any]
    if truth.have_events(file_names, settings):
        scores = _score_events([*runs_a, *runs_b], file_names, settings)
        compare_sides: Callable[..., Comparison] = compare_events
    else:
        if settings.collar_seconds != CompareSettings.collar_seconds:
            raise InputError("--collar_seconds is for records from `prepare --detection`.")
        scores = _score_alike([*runs_a, *runs_b], file_names, settings)
        compare_sides = comparison.compare
    side_a = _side(name_a, runs_a, scores[: len(runs_a)])
    side_b = _side(name_b, runs_b, scores[len(runs_a) :])
    return side_a, side_b, compare_sides(side_a.scores, side_b.scores, settings.resamples)


def _find_runs(pattern: str) -> list[StoredRun]:
    """Opens the run or the folder of folds that a path or URL names, or all that a glob matches."""
    folders = stored_ensemble.matching_folders(pattern, "--model_dirs")
    return [stored_ensemble.open_folder(folder, "--model_dirs") for folder in folders]


def _side(name: str, runs: Sequence[StoredRun], scores: list[Any]) -> Side:
    shown_settings = _settings_of_side(name, runs)
    histories = [History(member.records()) for run in runs for member in run.members]
    return Side(name, scores, histories, shown_settings)


def _settings_of_side(name: str, runs: Sequence[StoredRun]) -> dict[str, str]:
    """Returns each flag's distinct values in `runs`, as text. Warns if any but `seed` varies."""
    settings_by_run = [stored_flags.for_display(run.settings_by_name()) for run in runs]
    flags = dict.fromkeys(flag for settings in settings_by_run for flag in settings)
    flags.pop("model_dir", None)
    shown = {}
    varying = []
    for flag in flags:
        values = [str(settings.get(flag, "-")) for settings in settings_by_run]
        distinct = list(dict.fromkeys(values))
        shown[flag] = listing(distinct, most=6)
        if len(distinct) > 1 and flag != "seed":
            varying.append(flag)
    if varying:
        log.warning(f"The runs of {name} differ in more than their seed: {listing(varying)}.")
    return shown


def _score_events(
    runs: Sequence[StoredRun], file_names: list[str], settings: CompareSettings
) -> list[EventScores]:
    """Judges each run's events in the same recordings, in the first run's order of classes."""
    all_scores: list[EventScores] = []
    for run in runs:
        predictor = load_predictor(run, settings.weights, local_strategy(settings.cpu_replicas))
        pieces = truth.open_pieces(file_names, settings, run.data_spec_for_new_files())
        seen_clips.warn(run, pieces)
        names = truth.scored_classes(pieces)
        order = all_scores[0].classes if all_scores else names
        if sorted(names) != sorted(order):
            raise InputError(
                f"{run.place} cannot be compared with {runs[0].place}: it finds "
                f"{listing(names, most=5)}, not {listing(order, most=5)}."
            )
        tuned = evaluating.stored_or_tuned_thresholds(predictor, settings.batch_size)
        chosen = finding.choose_decoding(tuned, len(predictor.class_names), EventSettings())
        scan = Scan(predictor, pieces, settings.batch_size, order)
        all_scores.append(scan.evaluate(chosen, settings.collar_seconds, resamples=0).scores)
    return all_scores


def _score_alike(
    runs: Sequence[StoredRun], file_names: list[str], settings: CompareSettings
) -> list[Scores]:
    """Scores all runs against the same known labels, with the classes in the first run's order.

    Raises InputError if a run has other classes, or reads the files in another way.
    """
    shared = _shared_reading(runs, file_names, settings)
    all_scores: list[Scores] = []
    for run in runs:
        scores = _score_run(run, file_names, settings, shared)
        first = all_scores[0] if all_scores else scores
        scores = _in_class_order(scores, first.classes)
        reason = _why_not_comparable(first, scores)
        if reason:
            raise InputError(f"{run.place} cannot be compared with {runs[0].place}: {reason}.")
        all_scores.append(scores)
    return all_scores


def _shared_reading(
    runs: Sequence[StoredRun], file_names: list[str], settings: CompareSettings
) -> StatedLabels:
    """Returns what marks a label in the files as unknown, if any of the runs knows of that.

    Raises InputError if the runs name different masks, and the files have several of them.
    """
    all_classes = [run.data_spec.classes for run in runs if run.data_spec]
    labelled = [classes for classes in all_classes if classes]
    ignore_labels = {classes.ignore_label for classes in labelled if classes.ignore_label}
    ignore_label = ignore_labels.pop() if len(ignore_labels) == 1 else None

    features = schema_inference.survey(scan.sample(file_names, settings)).features
    masked = [classes for classes in labelled if classes.mask_key in features]
    mask_keys = sorted({str(classes.mask_key) for classes in masked})
    if len(mask_keys) > 1:
        raise InputError(
            f"The runs cannot be compared: they take the known labels from {listing(mask_keys)}."
        )
    if not masked:
        return StatedLabels(ignore_label=ignore_label)
    # Beside text labels, a mask is in the order of the classes of the run that was trained with it.
    names = masked[0].stored if masked[0].format == label_formats.TEXT else None
    return StatedLabels(names, mask_key=masked[0].mask_key, ignore_label=ignore_label)


def _in_class_order(scores: Scores, classes: Sequence[str]) -> Scores:
    """Returns the scores with their columns in the order of `classes`, if they have just those."""
    if scores.classes == classes or sorted(scores.classes) != sorted(classes):
        return scores
    column_of = {name: column for column, name in enumerate(scores.classes)}
    columns = [column_of[name] for name in classes]
    return dataclasses.replace(
        scores,
        classes=classes,
        labels=_take_columns(scores.labels, columns),
        probabilities=_take_columns(scores.probabilities, columns),
        known=None if scores.known is None else _take_columns(scores.known, columns),
    )


def _take_columns(matrix: Matrix, columns: list[int]) -> DiskMatrix:
    taken = DiskMatrix(len(columns), matrix[:1].dtype)
    for rows in row_blocks(matrix):
        taken.append(matrix[rows][:, columns])
    return taken


def _score_run(
    run: StoredRun, file_names: list[str], settings: CompareSettings, shared: StatedLabels
) -> Scores:
    predictor = load_predictor(run, settings.weights, local_strategy(settings.cpu_replicas))
    if not predictor.kind:
        raise InputError(f"{run.place} has a task of its own, whose metrics compare lacks.")
    if predictor.gives_frames:
        raise InputError(
            f"{run.place} is a detector, and needs records from `prepare --detection`."
        )
    spec = run.data_spec_for_new_files()
    clips = opening.open_with_spec(
        file_names, settings, spec, opening.Part(), labelled=True, given=shared
    )
    seen_clips.warn(run, clips)
    data_summary.warn_if_model_labelled(clips)
    feed = predictor.feed("evaluate", ClipSource(clips), settings.batch_size)
    scores = predictor.score(feed).scores
    scores.check()
    return scores


def _why_not_comparable(first: Scores, other: Scores) -> str | None:
    """Returns how the classes, clips or labels of `other` differ from `first`'s, or else None."""
    if first.task != other.task or first.classes != other.classes:
        return f"it is {_task_and_classes(other)}, not {_task_and_classes(first)}"
    if first.ids != other.ids:
        return "it keeps other clips of these files"
    for rows in row_blocks(first.labels):
        if not np.array_equal(first.labels[rows], other.labels[rows]):
            return "it reads other labels"
        if not np.all(_known_in(first, rows) == _known_in(other, rows)):
            return "it takes other labels for unknown"
    return None


def _known_in(scores: Scores, rows: slice) -> np.ndarray | bool:
    """Returns the mask of the known labels in some rows, or True if all are known."""
    return True if scores.known is None else scores.known[rows]


def _task_and_classes(scores: Scores) -> str:
    return f"{scores.task} over {listing(scores.classes, most=5)}"
