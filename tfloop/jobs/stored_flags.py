"""A run's flags.cfg: written as resolved, and held against the flags of a later command."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from tfloop import flagfile
from tfloop.cli import parsing
from tfloop.errors import InputError, public_uri
from tfloop.jobs.settings import TrainSettings
from tfloop.options import options_of
from tfloop.run import files
from tfloop.run.folder import RunFolder

# These belong to one job, not to the run. A host is contacted only if this command names it.
_OF_ONE_JOB = ("cpu_replicas", "nccl", "profile_steps", "mlflow_uri")


def read(folder: RunFolder) -> TrainSettings | None:
    """None for a run that was made from Python."""
    if not folder.flags.exists():
        return None
    return anchored(parsing.parse(TrainSettings, [f"--flagfile={folder.flags}"]))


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


def continued(given: TrainSettings, stored: TrainSettings) -> TrainSettings:
    """The settings for going on with a run: what was left to tfloop stays as it was resolved."""
    adopted, refused = {}, []
    for name, rule in options_of(given).items():
        now, was = getattr(given, name), getattr(stored, name)
        if now in (None, ()) and (not rule.free or name == "epochs"):
            adopted[name] = was
        elif now != was and not rule.free and not (rule.path and _moved(now, was)):
            refused.append(f"--{name} was {_shown(was)} and is now {_shown(now)}")
    if refused:
        raise InputError(
            f"{given.model_dir} holds a run with other settings: {'; '.join(refused)}. Change that "
            "back to continue the run, or use another --model_dir."
        )
    return dataclasses.replace(given, **adopted)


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


def _moved(now: Any, was: Any) -> bool:
    """Whether a file of class names is the same one in another folder."""
    both = isinstance(now, tuple) and len(now) == len(was) == 1 and os.path.isabs(was[0])
    return both and os.path.basename(now[0]) == os.path.basename(was[0])


def _shown(value: Any) -> str:
    return "not set" if value in (None, ()) else flagfile.render({"": value})[3:-1]
