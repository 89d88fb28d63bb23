"""The compare command: two sides' runs, scored on the same clips."""

import glob
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfloop import storage
from tfloop.analysis import comparison
from tfloop.analysis.scores import Scores
from tfloop.cluster.strategy import local_strategy
from tfloop.data import paths
from tfloop.data.clips import opening
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, listing, log
from tfloop.experiment import user_code
from tfloop.experiment.inference import scoring
from tfloop.experiment.settings import CompareSettings
from tfloop.experiment.stored import run_report, stored_flags
from tfloop.experiment.stored.model_loading import spec_of
from tfloop.experiment.stored.stored_model import StoredModel
from tfloop.metrics.ranking import row_blocks
from tfloop.report.comparison_page import Side
from tfloop.report.series import History
from tfloop.run_dir import history
from tfloop.run_dir.folder import RunFolder


def compare(settings: CompareSettings) -> tuple[Side, Side, comparison.Comparison]:
    if len(settings.model_dirs) != 2:
        raise InputError(
            "--model_dirs takes two sides, as A,B. Each is a run, or a quoted glob of runs that "
            "differ in seed."
        )
    folders, sources = (
        [_runs(p) for p in settings.model_dirs],
        paths.expand(settings.files, "--files"),
    )
    a, b = (
        _side(name, runs, sources, settings) for name, runs in zip(settings.model_dirs, folders)
    )
    for folder, scored in zip([*folders[0], *folders[1]], [*a.scored, *b.scored]):
        if fault := _unlike(a.scored[0], scored):
            raise InputError(
                f"{folder.place} cannot be compared with {folders[0][0].place}: {fault}."
            )
    return a, b, comparison.compare(a.scored, b.scored, settings.resamples)


def _runs(pattern: str) -> list[RunFolder]:
    places = [pattern]
    if glob.has_magic(pattern) and not os.path.isdir(pattern):
        inside = f"{pattern.rstrip('/')}/model.json"
        found = storage.glob(inside) if storage.is_url(inside) else glob.glob(inside)
        if not (places := sorted(map(os.path.dirname, found))):
            raise InputError(f"--model_dirs: {pattern} matches no run.")
    for folder in (folders := [RunFolder(place) for place in places]):
        folder.require_run("--model_dirs")
    return folders


def _side(
    name: str, runs: Sequence[RunFolder], sources: list[str], settings: CompareSettings
) -> Side:
    each = [stored_flags.as_text(run_report.settings_of(folder)) for folder in runs]
    shown: dict[str, Any] = {}
    for key in dict.fromkeys(key for own in each for key in own if key != "model_dir"):
        shown[key] = listing(list(dict.fromkeys(own.get(key, "-") for own in each)), 6)
    if mixed := [k for k in shown if k != "seed" and len({str(own.get(k)) for own in each}) > 1]:
        log.warning(f"The runs of {name} differ in more than their seed: {listing(mixed)}.")
    histories = [History(history.read(folder.metrics)) for folder in runs]
    return Side(name, [_scored(folder, sources, settings) for folder in runs], histories, shown)


def _scored(folder: RunFolder, sources: list[str], settings: CompareSettings) -> Scores:
    strategy = local_strategy(settings.cpu_replicas)
    stored = StoredModel(folder, settings.weights, strategy, user_code.Objects())
    if not (kind := stored.task.label_kind):
        raise InputError(f"{folder.place} has a task of its own, whose figures compare lacks.")
    clips = opening.open_with_spec(sources, settings, spec_of(folder), opening.Part(), True)
    feed = stored.feed("evaluate", ClipSource(clips), settings.batch_size)
    scored = scoring.score(stored.evaluator, feed, kind, stored.class_names)[0]
    scored.check()
    return scored


def _unlike(first: Scores, other: Scores) -> str | None:
    if (first.task, first.classes) != (other.task, other.classes):
        theirs, ours = (f"{each.task} over {listing(each.classes, 5)}" for each in (other, first))
        return f"it is {theirs}, not {ours}"
    if first.ids != other.ids:
        return "it keeps other clips of these files"
    blocks = row_blocks(first.labels)
    return (
        None
        if all(np.array_equal(first.labels[b], other.labels[b]) for b in blocks)
        else "it reads other labels"
    )
