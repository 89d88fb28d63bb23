"""A run's flags.cfg: written as resolved, and held against the flags of a later command."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from tfloop import flag_parser, flagfile
from tfloop.errors import public_uri
from tfloop.experiment.flags import TrainSettings
from tfloop.options import options_of
from tfloop.run import files
from tfloop.run.folder import RunFolder

# These belong to one job, not to the run. A host is contacted only if this command names it.
_OF_ONE_JOB = ("cpu_replicas", "nccl", "profile_steps", "mlflow_uri")


def read(folder: RunFolder) -> TrainSettings | None:
    """None for a run that was made from Python."""
    if not folder.flags.exists():
        return None
    return anchored(flag_parser.parse(TrainSettings, [f"--flagfile={folder.flags}"]))


def inherited(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags of the run that the `given` ones would continue."""
    if not given.get("model_dir"):
        return {}
    folder = RunFolder(given["model_dir"])
    stored = read(folder) if folder.checkpoints.paths() else None
    values = dataclasses.asdict(stored) if stored else {}
    return {name: value for name, value in values.items() if name not in _OF_ONE_JOB}


def write(folder: RunFolder, settings: TrainSettings) -> None:
    header = "# Every setting of this run. Give another --model_dir to repeat it.\n"
    files.write_text(folder.flags, header + flagfile.render(_values(settings)))


def anchored(settings: TrainSettings) -> TrainSettings:
    """With absolute paths, which hold in any working directory."""
    changes: dict[str, Any] = {
        name: tuple(map(os.path.abspath, getattr(settings, name)))
        for name in ("train_files", "valid_files")
    }
    changes["model_dir"] = os.path.abspath(settings.model_dir)
    changes["init_from"] = settings.init_from and os.path.abspath(settings.init_from)
    if os.path.isfile(names := ",".join(settings.class_names)):
        changes["class_names"] = (os.path.abspath(names),)
    file, _, function = (settings.model or "").rpartition(":")
    if file.endswith(".py"):
        changes["model"] = f"{os.path.abspath(os.path.expanduser(file))}:{function}"
    return dataclasses.replace(settings, **changes)


def shareable(settings: TrainSettings) -> dict[str, Any]:
    """The settings that are set, for the report and for trackers."""
    values = {k: v for k, v in _values(settings).items() if v not in (None, ())}
    return {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in values.items()}


def common(settings: TrainSettings) -> dict[str, Any]:
    """The flags that all workers must agree on. What paths lead to is compared instead."""
    rules, own = options_of(settings), ("tensorboard", "worker_timeout", "mlflow_experiment")
    values = {
        f"--{name}": value
        for name, value in dataclasses.asdict(settings).items()
        if not rules[name].path and name not in (*own, "cpu_replicas", "mlflow_uri")
    }
    return {**values, "--model": os.path.basename(settings.model or "")}


def _values(settings: TrainSettings) -> dict[str, Any]:
    uri = settings.mlflow_uri and public_uri(settings.mlflow_uri)
    return {**dataclasses.asdict(settings), "mlflow_uri": uri}
