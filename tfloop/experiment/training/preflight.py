"""All that can be settled about a run before TensorFlow is loaded."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

from tfloop import storage
from tfloop.cluster import signals
from tfloop.cluster.environment import described_cluster
from tfloop.data import paths
from tfloop.errors import InputError, listing, log, nearest
from tfloop.experiment.settings import BUILT_IN_MODELS, FindLrSettings, TrainSettings
from tfloop.experiment.stored import stored_flags
from tfloop.experiment.training import completion, cross_validation
from tfloop.experiment.user_code import Objects, is_code
from tfloop.run_dir import resuming
from tfloop.run_dir.folder import RunFolder
from tfloop.util import startup

_NAME_THE_BACKBONE = ("backbone", "backbone_revision", "backbone_output", "backbone_sample_rate")
_USED_WITH = {
    "momentum": ("optimizer", ("sgd",)),
    "warmup_steps": ("schedule", ("cosine",)),
    "cycle_epochs": ("schedule", ("cyclic",)),
    "decay_epochs": ("schedule", ("step", "plateau")),
    "decay_factor": ("schedule", ("step", "plateau")),
}


def run(given: TrainSettings, objects: Objects) -> str:
    """Returns the run's folder; with several folds, that of the last."""
    with _as_one_worker() as chief:
        if not given.folds:
            _train(given, objects, chief)
            return given.model_dir
        _check(_with_earlier_backbone(given))
        return cross_validation.run(given, lambda fold: _train(fold, objects, chief), chief)


def find_rate(given: FindLrSettings) -> None:
    if len(given.rate_range) != 2 or given.rate_range[0] >= given.rate_range[1]:
        raise InputError("--rate_range takes LOW,HIGH.")
    with _as_one_worker():
        settings: Any = stored_flags.anchored(_with_earlier_backbone(given, new=True))
        _check(settings)
        sources = _sources(settings)
        startup.load_tensorflow()
        from tfloop.experiment.training import rate_finder

        rate_finder.run(settings, *sources)


@contextlib.contextmanager
def _as_one_worker() -> Iterator[bool]:
    """Tells whether this is the chief, who alone warns."""
    with signals.immediate(), contextlib.ExitStack() as restoring:
        cluster = described_cluster()
        chief = cluster is None or cluster.is_chief
        if not chief:
            restoring.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield chief


@startup.job()
def _train(given: TrainSettings, objects: Objects, chief: bool) -> None:
    given = _with_earlier_backbone(given)
    _check(given)
    folder, settings = RunFolder(given.model_dir), stored_flags.anchored(given)
    if chief and folder.exists():
        with folder.claimed():  # Refuse a second job now, not after loading the data.
            pass
    stored = _stored(folder)
    if stored:
        settings = resuming.continued_flags(settings, stored)
    train, valid = _sources(given)
    data = completion.stamp(train, valid)
    # Only the loop can tell whether objects are those that the run had.
    named = stored and objects.model is None and objects.task is None
    if done := named and completion.already_done(folder, settings, data):
        if chief:
            print(done)
        return
    for doubt in _doubts(settings, stored, train, valid):
        log.warning(doubt)
    startup.load_tensorflow()
    from tfloop.experiment.training import job

    job.run(settings, stored, train, valid, data, objects)


def _sources(settings: TrainSettings) -> tuple[list[str], list[str]]:
    train = _files(settings.train_files, "--train_files")
    valid = _files(settings.valid_files, "--valid_files") if settings.valid_files else []
    return cross_validation.pooled(settings, train, valid)


def _with_earlier_backbone(given: TrainSettings, new: bool = False) -> TrainSettings:
    """A new run takes the backbone of the run that it starts from."""
    if not given.init_from or (not new and RunFolder(given.model_dir).checkpoints.paths()):
        return given
    (folder := RunFolder(given.init_from)).require_run("--init_from")
    earlier = stored_flags.read(folder)
    taken, ours = dict[str, Any](), stored_flags.anchored(given)
    for flag in _NAME_THE_BACKBONE:
        taken[flag] = theirs = getattr(earlier, flag, None)
        if getattr(ours, flag) not in (None, theirs):
            has = f"--{flag}={theirs}" if theirs else f"no --{flag}"
            raise InputError(f"--init_from: {folder.place} has {has}. Leave out one of the two.")
    return dataclasses.replace(given, **taken)


def _stored(folder: RunFolder) -> TrainSettings | None:
    if not folder.checkpoints.paths():
        return None
    if not (stored := stored_flags.read(folder)):
        raise InputError(
            f"{folder.place} has no flags.cfg, so it was trained from Python. Continue it there, "
            "or use another --model_dir, with --init_from to start from its weights."
        )
    return stored


def _check(settings: TrainSettings) -> None:
    if settings.valid_files and settings.valid_fraction:
        raise InputError("Give --valid_files or --valid_fraction, not both.")
    wants = {"patience": settings.patience, "valid_interval": settings.valid_interval}
    wants["schedule=plateau"] = settings.schedule == "plateau"
    for flag, wanted in wants.items():
        if wanted and not (settings.valid_files or settings.valid_fraction or settings.folds):
            raise InputError(f"--{flag} needs --valid_files or --valid_fraction.")
    for flag in ("from_logits", "label_smoothing", "class_weights", "auc_capacity"):
        if is_code(settings.task) and getattr(settings, flag) != getattr(TrainSettings, flag):
            raise InputError(f"--{flag} is for the built-in tasks. Give it to your own task.")
    for flag in ("fold", "group_key", "fold_key"):
        if getattr(settings, flag) and not settings.folds:
            raise InputError(f"--{flag} needs --folds.")
    if (settings.min_learning_rate or 0) > (settings.learning_rate or math.inf):
        raise InputError("--min_learning_rate must not be above --learning_rate.")
    if len(settings.profile_steps) > 2:
        raise InputError("--profile_steps takes FIRST,LAST.")
    model = settings.model or BUILT_IN_MODELS[0]
    _check_backbone(settings)
    if ":" not in model and model not in BUILT_IN_MODELS:
        raise InputError(
            f"--model must be one of {', '.join(BUILT_IN_MODELS)}, or package.module:function or "
            f"file.py:function, not {model!r}.{nearest(model, BUILT_IN_MODELS)}"
        )


def _check_backbone(settings: TrainSettings) -> None:
    own = [*_NAME_THE_BACKBONE, "freeze_epochs", "cache_embeddings"]
    given = [f"--{flag}" for flag in own if getattr(settings, flag) is not None]
    given += ["--model=linear"] * (settings.model == "linear")
    if given and not settings.backbone:
        raise InputError(f"{given[0]} needs a --backbone.")
    if settings.backbone and settings.model in {*BUILT_IN_MODELS} - {"linear"}:
        raise InputError(
            f"--model={settings.model} trains from scratch. With --backbone, leave it out, or name "
            "a function that builds the head."
        )
    if settings.cache_embeddings and (settings.gain_db or settings.freeze_epochs is not None):
        raise InputError(
            "With --freeze_epochs or --gain_db embeddings change, but --cache_embeddings is set, "
            "as it is in a frozen run's flags.cfg. Add --nocache_embeddings. To go on from that "
            "run's weights, give it as --init_from, with a new --model_dir."
        )


def _doubts(
    settings: TrainSettings, stored: TrainSettings | None, train: list[str], valid: list[str]
) -> Iterator[str]:
    """What is allowed, but seldom meant."""
    if both := set(map(storage.absolute, train)) & set(map(storage.absolute, valid)):
        yield f"{len(both):,} file(s) are used for both training and validation."
    splits = paths.splits_among(train)
    if (
        not settings.folds
        and "train" in splits
        and (others := [*splits.get("valid", ()), *splits.get("test", ())])
    ):
        yield f"--train_files holds files named as of another split: {listing(others, 3)}."
    for flag, (other, uses) in _USED_WITH.items():
        chosen = getattr(settings, other)
        if chosen not in uses and getattr(settings, flag) != getattr(TrainSettings, flag):
            yield f"--{flag} does nothing with --{other}={chosen}."
    scale, thaw = settings.backbone_learning_rate_scale, settings.freeze_epochs
    if thaw is None and scale != TrainSettings.backbone_learning_rate_scale:
        yield "--backbone_learning_rate_scale does nothing without --freeze_epochs."
    if thaw and settings.epochs and thaw >= settings.epochs:
        yield f"The run ends before the backbone thaws: --epochs is only {settings.epochs}."
    if stored and stored.mlflow_uri and not settings.wants_mlflow:
        yield "This run logged to MLflow. Give --mlflow_uri again to go on with that."


def _files(patterns: tuple[str, ...], flag: str) -> list[str]:
    if config := paths.prepared_config(patterns):
        folder = os.path.dirname(config)
        raise InputError(f"{flag}: {folder} holds all splits at once. Use --flagfile={config}.")
    return paths.expand(patterns, flag)
