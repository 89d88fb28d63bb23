"""The train command: all that can be settled before TensorFlow is loaded, and then the run."""

import logging
import os

from tfloop import startup
from tfloop.cluster import signals
from tfloop.cluster.description import described_cluster
from tfloop.data import paths
from tfloop.errors import InputError, log, nearest
from tfloop.jobs import stored_flags
from tfloop.jobs.settings import BUILT_IN_MODELS, TrainSettings
from tfloop.run.folder import RunFolder


def run(given: TrainSettings) -> None:
    with signals.immediate():
        cluster = described_cluster()
        chief = cluster is None or cluster.is_chief
        if not chief:
            log.setLevel(logging.ERROR)
        _check(given)
        folder, settings = RunFolder(given.model_dir), stored_flags.anchored(given)
        if chief and folder.path.exists():
            with folder.claimed():  # Refuse a second job now, not after loading the data.
                pass
        stored = stored_flags.read(folder) if folder.checkpoints.paths() else None
        if stored:
            settings = stored_flags.continued(settings, stored)
            if done := _already_done(folder, settings, stored):
                if chief:
                    print(done)
                return
        train = _files(given.train_files, "--train_files")
        wanted = given.valid_files or settings.valid_files
        valid = _files(wanted, "--valid_files") if wanted else []
        if both := set(map(os.path.abspath, train)) & set(map(os.path.abspath, valid)):
            log.warning(f"{len(both):,} file(s) are used for both training and validation.")
        startup.load_tensorflow()
        from tfloop.jobs import training

        training.run(settings, stored, train, valid)


def _check(settings: TrainSettings) -> None:
    if settings.valid_files and settings.valid_fraction:
        raise InputError("Give --valid_files or --valid_fraction, not both.")
    wants = {"patience": settings.patience, "valid_interval": settings.valid_interval}
    wants["schedule=plateau"] = settings.schedule == "plateau"
    for flag, wanted in wants.items():
        if wanted and not (settings.valid_files or settings.valid_fraction):
            raise InputError(f"--{flag} needs --valid_files or --valid_fraction.")
    if len(settings.profile_steps) > 2:
        raise InputError("--profile_steps takes FIRST,LAST.")
    model = settings.model or BUILT_IN_MODELS[0]
    if ":" not in model and model not in BUILT_IN_MODELS:
        raise InputError(
            f"--model must be one of {', '.join(BUILT_IN_MODELS)}, or package.module:function or "
            f"file.py:function, not {model!r}.{nearest(model, BUILT_IN_MODELS)}"
        )


def _files(patterns: tuple[str, ...], flag: str) -> list[str]:
    for pattern in patterns:
        if os.path.isfile(config := os.path.join(pattern, "data.cfg")):
            raise InputError(
                f"{flag}: {pattern} holds all splits at once. Use --flagfile={config}."
            )
    return paths.expand(patterns, flag)


def _already_done(folder: RunFolder, settings: TrainSettings, stored: TrainSettings) -> str | None:
    checkpoint = folder.checkpoints.newest(warn=False)
    same_data = (settings.train_files, settings.valid_files) == (
        stored.train_files,
        stored.valid_files,
    )
    if not checkpoint or not same_data or not folder.report.exists():
        return None
    if folder.report.stat().st_mtime < checkpoint.path.stat().st_mtime:
        return None
    progress = checkpoint.header["progress"]
    if settings.patience and progress["stale"] >= settings.patience:
        return f"{folder.path} is done: it stopped early. A greater --patience continues it."
    if progress["epoch"] > (settings.epochs or 0):
        epochs = progress["epoch"] - 1
        return f"{folder.path} is done, with {epochs} epochs. A greater --epochs continues it."
    return None
