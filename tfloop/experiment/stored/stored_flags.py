"""A run's flags.cfg, which holds its settings as they were resolved. Later commands read it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from tfloop import storage
from tfloop.errors import public_uri
from tfloop.experiment import user_code
from tfloop.experiment.settings import TrainSettings
from tfloop.run_dir.folder import RunFolder
from tfloop.settings import flagfile, parser
from tfloop.storage import atomic
from tfloop.util.model_names import is_on_hub

# The flags that all folds of a cross-validation share are in a file of this name.
FOLDS_FLAGS = "folds.cfg"
# These belong to one job, not to the run. An MLflow server is contacted only if this job names it.
_NOT_INHERITED = ("cpu_replicas", "nccl", "profile_steps", "mlflow_uri", "verbose")
_HEADER = "# Every setting of this run. Give another --model_dir to repeat it.\n"


def read(folder: RunFolder) -> TrainSettings | None:
    """Returns a run's settings, or None for a run that a `Trainer` made from Python."""
    if not folder.flags.exists():
        return None
    return _parse(str(folder.flags))


def read_for_folds(parent: str) -> TrainSettings | None:
    """Returns the flags of the cross-validation in the folder `parent`, if it holds one."""
    path = f"{parent.rstrip('/')}/{FOLDS_FLAGS}"
    if not storage.is_file(path):
        return None
    return _parse(path)


def folds_have_begun(parent: str, stored: TrainSettings) -> bool:
    """Tells whether a fold in `parent` has a checkpoint. Until then, the flags may change."""
    numbers = range(1, (stored.folds or 0) + 1)
    return any(RunFolder(f"{parent}/fold-{number}").checkpoints.paths() for number in numbers)


def inherited(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored flags of the run in `given["model_dir"]`, to be defaults when it resumes.

    Flags that belong to one job, such as `verbose`, are left out. It is empty for a new run.
    """
    if not given.get("model_dir"):
        return {}
    folder = RunFolder(given["model_dir"])
    if folder.checkpoints.paths():
        stored = read(folder)
    else:
        stored = read_for_folds(str(folder.place))
        # A command that names its data starts anew, if the earlier one never got to a checkpoint.
        if stored and given.get("train_files") and not folds_have_begun(str(folder.place), stored):
            stored = None
    if stored is None:
        return {}
    values = dataclasses.asdict(stored)
    return {name: value for name, value in values.items() if name not in _NOT_INHERITED}


def write(folder: RunFolder, settings: TrainSettings) -> None:
    """Writes a run's flags.cfg."""
    atomic.write_text(folder.flags, _HEADER + flagfile.render(to_store(settings)))


def to_store(settings: TrainSettings) -> dict[str, Any]:
    """Returns the flags by name as they are stored and shown, without any credentials."""
    values = dataclasses.asdict(settings)
    del values["verbose"]
    if settings.mlflow_uri:
        values["mlflow_uri"] = public_uri(settings.mlflow_uri)
    return values


def for_display(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that are set, with lists as text, for the report and for trackers."""
    shown = {}
    for name, value in values.items():
        if value in (None, ()):
            continue
        if isinstance(value, tuple):
            value = ",".join(map(str, value))
        shown[name] = value
    return shown


def with_absolute_paths(settings: TrainSettings) -> TrainSettings:
    """Returns the settings with every path made absolute, so they work in any working directory."""
    changes: dict[str, Any] = {
        "train_files": tuple(map(storage.absolute, settings.train_files)),
        "valid_files": tuple(map(storage.absolute, settings.valid_files)),
        "unlabeled_files": tuple(map(storage.absolute, settings.unlabeled_files)),
        "noise_files": tuple(map(storage.absolute, settings.noise_files)),
        "room_files": tuple(map(storage.absolute, settings.room_files)),
        "model_dir": storage.absolute(settings.model_dir),
        "callbacks": tuple(map(user_code.with_absolute_path, settings.callbacks)),
        "transforms": tuple(map(user_code.with_absolute_path, settings.transforms)),
    }
    if settings.init_from:
        changes["init_from"] = storage.absolute(settings.init_from)
    if settings.teacher:
        changes["teacher"] = _with_absolute_runs(settings.teacher)
    if settings.backbone and not is_on_hub(settings.backbone):
        changes["backbone"] = storage.absolute(settings.backbone)
    # --class_names is parsed as a list, so a file's path has been split at any commas in it.
    class_file = ",".join(settings.class_names)
    if os.path.isfile(class_file):
        changes["class_names"] = (os.path.abspath(class_file),)
    if settings.model:
        changes["model"] = user_code.with_absolute_path(settings.model)
    if settings.task:
        changes["task"] = user_code.with_absolute_path(settings.task)
    return dataclasses.replace(settings, **changes)


def _with_absolute_runs(places: str) -> str:
    """Makes each run in a list absolute. A folder whose name has a comma stays whole."""
    if os.path.isdir(places):
        return storage.absolute(places)
    names = [os.path.expanduser(name) for name in flagfile.split_list(places) if name]
    return ",".join(map(storage.absolute, names))


def _parse(path: str) -> TrainSettings:
    return with_absolute_paths(parser.from_stored_file(TrainSettings, path))
