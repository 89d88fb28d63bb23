"""`--folds`: trains a run for each fold, and combines their results."""

import dataclasses
import json
import os
import statistics
from collections.abc import Callable
from typing import Any

from tfloop import storage
from tfloop.data import paths
from tfloop.errors import InputError, listing
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import stored_flags
from tfloop.run_dir import resuming
from tfloop.settings import flagfile
from tfloop.storage import atomic
from tfloop.util.console import say
from tfloop.util.formats import number
from tfloop.util.tables import aligned

# A fold's folder has these files, with its metrics on the held-out clips and their scores.
METRICS_FILE = "held_out.json"
SCORES_FILE = "held_out.csv"


def run(given: TrainSettings, train: Callable[[TrainSettings], None], is_chief: bool) -> str:
    """Calls `train` for the fold that `--fold` names, or for all. Returns the last one's folder.

    If all folds are then done, the chief writes and prints their combined results.
    """
    count = given.folds
    assert count
    if given.fold and given.fold > count:
        raise InputError(f"--fold counts from 1 to --folds={count}, so it cannot be {given.fold}.")
    parent = given.model_dir.rstrip("/")
    if os.path.basename(parent) == f"fold-{given.fold}":  # As in that fold's own flags.cfg.
        parent = os.path.dirname(parent) or "."
    elif storage.is_file(f"{parent}/flags.cfg"):
        raise InputError(f"{parent} holds a run without folds. Use another --model_dir.")
    else:
        given = _share_settings(given, parent, is_chief)

    folds = [given.fold] if given.fold else range(1, count + 1)
    for fold in folds:
        say(f"Fold {fold} of {count}")
        train(dataclasses.replace(given, fold=fold, model_dir=f"{parent}/fold-{fold}"))
    if is_chief:
        _combine_results(parent, count)
    return f"{parent}/fold-{folds[-1]}"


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


def _share_settings(given: TrainSettings, parent: str, is_chief: bool) -> TrainSettings:
    """Returns the settings merged with the folds.cfg in `parent`, which the chief then rewrites.

    So all folds have the same flags, whichever job trains them. Raises InputError on a conflict.
    """
    settings = dataclasses.replace(stored_flags.with_absolute_paths(given), fold=None)
    stored = stored_flags.read_for_folds(parent)
    if stored:
        settings = resuming.continued_flags(settings, stored)
    if is_chief:
        text = flagfile.render(stored_flags.to_store(settings))
        _write(f"{parent}/{stored_flags.FOLDS_FLAGS}", text)
    return dataclasses.replace(settings, fold=given.fold)


def _combine_results(parent: str, count: int) -> None:
    """Writes folds.json and out_of_fold.csv, and prints a table, if all `count` folds are done.

    If separate jobs train the folds, the last one to end therefore writes them.
    """
    fold_dirs = {fold: f"{parent}/fold-{fold}" for fold in range(1, count + 1)}
    unfinished = [
        fold for fold in fold_dirs if not storage.is_file(f"{fold_dirs[fold]}/{METRICS_FILE}")
    ]
    if unfinished:
        say(f"folds.json waits for fold {listing(unfinished)}.")
        return
    results = _statistics_over_folds(list(fold_dirs.values()))
    _write(f"{parent}/out_of_fold.csv", _joined_scores(list(fold_dirs.values())))
    _write(f"{parent}/folds.json", json.dumps(results, indent=1) + "\n")

    rows = [["", "mean", "std", *(f"fold {fold}" for fold in fold_dirs)]]
    for name, result in results.items():
        values = [result["mean"], result["std"], *result["values"]]
        rows.append([name, *(number(value, decimals=4) for value in values)])
    say("On the held-out folds:")
    say("\n".join(aligned(rows)))
    say(f"These are in {parent}/folds.json, and each clip's scores in out_of_fold.csv.")


def _statistics_over_folds(fold_dirs: list[str]) -> dict[str, dict[str, Any]]:
    """Returns each metric's `values` in the folds, and their `mean` and `std` where defined."""
    by_fold = [json.loads(storage.read(f"{path}/{METRICS_FILE}"))["figures"] for path in fold_dirs]
    names = dict.fromkeys(name for metrics in by_fold for name in metrics)
    results = {}
    for name in names:
        values = [metrics.get(name) for metrics in by_fold]
        defined = [value for value in values if value is not None]
        deviation = statistics.stdev(defined) if len(defined) > 1 else None
        results[name] = {"mean": statistics.fmean(defined), "std": deviation, "values": values}
    return results


def _joined_scores(fold_dirs: list[str]) -> str:
    """Returns the text of the folds' CSV files of scores, concatenated under one header."""
    tables = [storage.read(f"{path}/{SCORES_FILE}").decode() for path in fold_dirs]
    later_rows = [table.partition("\n")[2] for table in tables[1:]]
    return "".join([tables[0], *later_rows])


def _write(target: str, text: str) -> None:
    with storage.output(target) as path:
        atomic.write_text(path, text)
