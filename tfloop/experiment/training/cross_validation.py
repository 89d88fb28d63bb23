"""`--folds`: trains a run for each fold, and combines their results."""

import dataclasses
import functools
import json
import math
import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfloop import storage
from tfloop.data import paths
from tfloop.errors import InputError, listing, log
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import ensemble_report, out_of_fold, stored_flags
from tfloop.experiment.stored.out_of_fold import (
    JOINED_METRICS,
    JOINED_SCORES,
    METRICS_FILE,
    SCORES_FILE,
)
from tfloop.experiment.stored.stored_ensemble import StoredEnsemble
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.training.folds import agreement
from tfloop.experiment.training.folds.agreement import FinishedFold, FoldData
from tfloop.report import ensemble_page
from tfloop.run_dir import resuming
from tfloop.run_dir.folder import RunFolder
from tfloop.settings import flagfile
from tfloop.storage import atomic, stored_files
from tfloop.util.console import say
from tfloop.util.tables import aligned

# Trains one fold with these settings. The chief calls the second argument when training begins.
TrainFold = Callable[[TrainSettings, Callable[[], None]], None]


def run(given: TrainSettings, train: TrainFold, is_chief: bool) -> str:
    """Calls `train` for the fold that `--fold` names, or for all. Returns the last one's folder.

    If all folds are then done and belong together, the chief writes and prints their results.
    """
    count = given.folds
    assert count
    if given.fold and given.fold > count:
        raise InputError(f"--fold counts from 1 to --folds={count}, so it cannot be {given.fold}.")
    parent = given.model_dir.rstrip("/")
    if os.path.basename(parent) == f"fold-{given.fold}":  # As in that fold's own flags.cfg.
        parent = os.path.dirname(parent) or "."
        shared = _shared_with_new_length(given, parent)
    elif _holds_plain_run(parent):
        raise InputError(f"{parent} holds a run without folds. Use another --model_dir.")
    else:
        shared = _shared_settings(given, parent)
        model = shared.model or _model_of_begun_folds(parent, count)
        given = dataclasses.replace(shared, fold=given.fold, model=model)

    on_start = functools.partial(_note_start_of_fold, parent, shared)
    folds = [given.fold] if given.fold else range(1, count + 1)
    for fold in folds:
        say(f"Fold {fold} of {count}")
        train(dataclasses.replace(given, fold=fold, model_dir=f"{parent}/fold-{fold}"), on_start)
    if is_chief:
        _combine_results(parent, count, required=not given.fold)
    return f"{parent}/fold-{folds[-1]}"


def require_same_data(settings: TrainSettings, data: FoldData) -> None:
    """Raises InputError if another fold than that of `settings` has trained on other data."""
    assert settings.folds
    parent = os.path.dirname(settings.model_dir)
    for fold in range(1, settings.folds + 1):
        if fold == settings.fold:
            continue
        other = StoredRun(RunFolder(f"{parent}/fold-{fold}"))
        other_data = FoldData.of(other) if other.folder.checkpoints.paths() else None
        difference = other_data.difference(data) if other_data else None
        if difference:
            raise InputError(
                f"Folds {fold} and {settings.fold} of {parent} would differ in {difference}. "
                "Give the same data, or use another --model_dir."
            )


def with_prepared_validation(
    train_files: list[str], valid_files: list[str]
) -> tuple[list[str], list[str]]:
    """Returns `(train_files, valid_files)`, with both merged into the first if they are one set.

    They are one set if `prepare` wrote them to the same folder. It only set the validation clips
    aside from the others, so they belong in the folds.
    """
    folders = {os.path.dirname(storage.absolute(path)) for path in train_files + valid_files}
    if len(folders) > 1 or not paths.prepared_config(folders):
        return train_files, valid_files
    extra_files = [path for path in valid_files if path not in train_files]
    return train_files + extra_files, []


def _holds_plain_run(parent: str) -> bool:
    """Tells whether `train` has saved weights in the folder itself, and not only its flags."""
    folder = RunFolder(parent)
    return folder.flags.exists() and bool(folder.checkpoints.paths() or folder.best.exists())


def _shared_settings(given: TrainSettings, parent: str) -> TrainSettings:
    """Returns the settings of all folds: `given`, merged with the folds.cfg in `parent`.

    So all folds have the same flags, whichever job trains them. Raises InputError on a conflict.
    """
    settings = dataclasses.replace(stored_flags.with_absolute_paths(given), fold=None)
    stored = stored_flags.read_for_folds(parent)
    if stored and stored_flags.folds_have_begun(parent, stored):
        return resuming.continued_flags(settings, stored)
    return settings


def _model_of_begun_folds(parent: str, count: int) -> str | None:
    """Returns the model of the first fold that has a checkpoint, or None if none has.

    The other folds must have it too, even if the default has changed since.
    """
    for fold in range(1, count + 1):
        run = StoredRun(RunFolder(f"{parent}/fold-{fold}"))
        if run.folder.checkpoints.paths() and run.settings:
            return run.settings.model
    return None


def _shared_with_new_length(given: TrainSettings, parent: str) -> TrainSettings | None:
    """Returns the folds' settings with the new `--epochs` that one fold is given, or else None."""
    shared = stored_flags.read_for_folds(parent)
    before = stored_flags.read(RunFolder(given.model_dir))
    if not shared or not before or given.epochs in (None, before.epochs):
        return None
    return dataclasses.replace(shared, epochs=given.epochs)


def _note_start_of_fold(parent: str, shared: TrainSettings | None) -> None:
    """Writes any `shared` settings to folds.cfg, and removes results that are about to be outdated.

    This waits until a fold starts to train, so that a command with a bad flag changes nothing.
    """
    if shared:
        text = flagfile.render(stored_flags.to_store(shared))
        _write(f"{parent}/{stored_flags.FOLDS_FLAGS}", text)
    _remove_joined_results(parent)


def _combine_results(parent: str, count: int, *, required: bool) -> None:
    """Writes the joined results, and prints a table, if all `count` folds are done.

    If separate jobs train the folds, the last one to end therefore writes them. Folds that do not
    belong together give a warning, or InputError if the results are `required`.
    """
    fold_dirs = {fold: f"{parent}/fold-{fold}" for fold in range(1, count + 1)}
    unfinished = [
        fold for fold in fold_dirs if not storage.is_file(f"{fold_dirs[fold]}/{METRICS_FILE}")
    ]
    if unfinished:
        say(f"folds.json waits for fold {listing(unfinished)}.")
        return
    folds = [_read_fold(fold, path) for fold, path in fold_dirs.items()]
    obstacle = agreement.obstacle(folds, stored_flags.read_for_folds(parent))
    if obstacle:
        _remove_joined_results(parent)
        message = (
            f"The folds of {parent} are not joined, since {obstacle}. Train all of them as long, "
            "or delete the folder of a fold that differs otherwise, and run the command again."
        )
        if required:
            raise InputError(message)
        log.warning(message)
        return
    agreement.warn_of_edited_code(folds)

    results = _statistics_over_folds([fold.metrics for fold in folds])
    tables = [fold.scores for fold in folds if fold.scores]
    where = f"These are in {parent}/{JOINED_METRICS}"
    if len(tables) == count:
        _write(f"{parent}/{JOINED_SCORES}", _joined_scores(tables))
        content = "the events found" if "event_f1" in results else "each clip's scores"
        where += f", and {content} in {JOINED_SCORES}"
    _write(f"{parent}/{JOINED_METRICS}", stored_files.strict_json(results, indent=1) + "\n")

    say("On the held-out folds:")
    say("\n".join(aligned(ensemble_page.fold_table(results))))
    say(f"{where}.")
    try:
        _write_wrong_labels_and_report(StoredEnsemble([fold.run for fold in folds], parent))
    except InputError as error:
        log.warning(f"The folds get no report: {error}")


def _write_wrong_labels_and_report(folds: StoredEnsemble) -> None:
    """Writes those two files, unless they are there already, and says where they are."""
    report = f"{folds.folds_dir}/{out_of_fold.REPORT}"
    list_path = f"{folds.folds_dir}/{out_of_fold.WRONG_LABELS}"
    wrong_labels = (
        None if storage.is_file(list_path) else ensemble_report.likely_wrong_labels(folds)
    )
    if wrong_labels is not None:
        _write(list_path, ensemble_page.wrong_labels_csv(wrong_labels))
        say(f"The scores contradict the labels of {len(wrong_labels):,} clip(s): {list_path}")
    if not storage.is_file(report):
        _write(report, ensemble_report.render(folds, details=None, scored_on=""))
    say(f"Report of the folds: {report}")


def _read_fold(fold: int, path: str) -> FinishedFold:
    metrics = json.loads(storage.read(f"{path}/{METRICS_FILE}"))["figures"]
    scores = None
    if storage.is_file(f"{path}/{SCORES_FILE}"):
        scores = storage.read(f"{path}/{SCORES_FILE}").decode()
    return FinishedFold(fold, StoredRun(RunFolder(path)), metrics, scores)


def _statistics_over_folds(by_fold: list[Mapping[str, float]]) -> dict[str, dict[str, Any]]:
    """Returns each metric's `values` in the folds, and their `mean` and `std` where defined."""
    names = dict.fromkeys(name for metrics in by_fold for name in metrics)
    results = {}
    for name in names:
        values = [metrics.get(name) for metrics in by_fold]
        defined = [value for value in values if value is not None and math.isfinite(value)]
        mean = statistics.fmean(defined) if defined else None
        deviation = statistics.stdev(defined) if len(defined) > 1 else None
        results[name] = {"mean": mean, "std": deviation, "values": values}
    return results


def _joined_scores(tables: list[str]) -> str:
    """Returns the text of the folds' CSV files of scores, concatenated under one header."""
    later_rows = [table.partition("\n")[2] for table in tables[1:]]
    return "".join([tables[0], *later_rows])


def _remove_joined_results(parent: str) -> None:
    derived = (out_of_fold.WRONG_LABELS, out_of_fold.REPORT, out_of_fold.THRESHOLDS)
    for name in (JOINED_METRICS, JOINED_SCORES, *derived):
        if storage.is_url(parent):
            if storage.is_file(f"{parent}/{name}"):  # Not every job may delete objects.
                storage.delete(f"{parent}/{name}")
        else:
            Path(parent, name).unlink(missing_ok=True)


def _write(target: str, text: str) -> None:
    with storage.output(target) as path:
        atomic.write_text(path, text)
