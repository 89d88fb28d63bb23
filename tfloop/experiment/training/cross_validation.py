"""`--folds`: a run for each fold, and what they add up to."""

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
from tfloop.storage import files
from tfloop.util.formats import number
from tfloop.util.tables import aligned

# In a fold's folder: its figures on the held-out clips, and their scores.
FIGURES, SCORES = "held_out.json", "held_out.csv"


def run(given: TrainSettings, train: Callable[[TrainSettings], None], chief: bool) -> str:
    """Trains the fold that is named, or all. Returns the folder of the last."""
    count, parent = given.folds or 0, given.model_dir.rstrip("/")
    if given.fold and given.fold > count:
        raise InputError(f"--fold counts from 1 to --folds={count}, so it cannot be {given.fold}.")
    if os.path.basename(parent) == f"fold-{given.fold}":  # As from that fold's own flags.cfg.
        parent = os.path.dirname(parent) or "."
    elif storage.is_file(f"{parent}/flags.cfg"):
        raise InputError(f"{parent} holds a run without folds. Use another --model_dir.")
    else:
        given = _agreed(given, parent, chief)
    for fold in [given.fold] if given.fold else range(1, count + 1):
        if chief:
            print(f"Fold {fold} of {count}")
        train(dataclasses.replace(given, fold=fold, model_dir=(place := f"{parent}/fold-{fold}")))
    if chief:
        print(_summary(parent, count))
    return place


def pooled(
    settings: TrainSettings, train: list[str], valid: list[str]
) -> tuple[list[str], list[str]]:
    """The validation clips that `prepare` set aside are of the same set, so they join the folds."""
    homes = {os.path.dirname(storage.absolute(path)) for path in train + valid}
    if settings.folds and len(homes) == 1 and paths.prepared_config(homes):
        return train + [path for path in valid if path not in train], []
    return train, valid


def _agreed(given: TrainSettings, parent: str, chief: bool) -> TrainSettings:
    """Holds all folds to one set of flags, whichever job trains them."""
    settings = dataclasses.replace(stored_flags.anchored(given), fold=None)
    if stored := stored_flags.of_folds(parent):
        settings = resuming.continued_flags(settings, stored)
    if chief:
        _write(f"{parent}/{stored_flags.OF_FOLDS}", flagfile.render(stored_flags.public(settings)))
    return dataclasses.replace(settings, fold=given.fold)


def _summary(parent: str, count: int) -> str:
    """Whichever job finishes last finds all folds done, and writes the results."""
    places = [f"{parent}/fold-{fold}" for fold in range(1, count + 1)]
    if lacking := [n for n, p in enumerate(places, 1) if not storage.is_file(f"{p}/{FIGURES}")]:
        return f"folds.json waits for fold {listing(lacking)}."
    each = [json.loads(storage.read(f"{place}/{FIGURES}"))["figures"] for place in places]
    results: dict[str, Any] = {}
    for name in dict.fromkeys(name for figures in each for name in figures):
        values = [figures.get(name) for figures in each]
        defined = [value for value in values if value is not None]
        spread = statistics.stdev(defined) if len(defined) > 1 else None
        results[name] = {"mean": statistics.fmean(defined), "std": spread, "values": values}
    scores = [storage.read(f"{place}/{SCORES}").decode().partition("\n") for place in places]
    _write(f"{parent}/out_of_fold.csv", "".join([*scores[0][:2], *(part[2] for part in scores)]))
    _write(f"{parent}/folds.json", json.dumps(results, indent=1) + "\n")
    rows = [
        [name, *(number(value, 4) for value in (own["mean"], own["std"], *own["values"]))]
        for name, own in results.items()
    ]
    head = ["", "mean", "std", *(f"fold {fold}" for fold in range(1, count + 1))]
    closing = f"These are in {parent}/folds.json, and each clip's scores in out_of_fold.csv."
    return "\n".join(["On the held-out folds:", *aligned([head, *rows]), closing])


def _write(target: str, text: str) -> None:
    with storage.output(target) as path:
        files.write_text(path, text)
