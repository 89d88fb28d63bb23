"""A run's flags.cfg: written as resolved, and read by later commands."""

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
from tfloop.settings.options import options_of
from tfloop.storage import files
from tfloop.util.model_names import is_on_hub

# These belong to one job, not to the run. A host is contacted only if this command names it.
_OF_ONE_JOB = ("cpu_replicas", "nccl", "profile_steps", "mlflow_uri")
OF_FOLDS = "folds.cfg"


def read(folder: RunFolder) -> TrainSettings | None:
    """None for a run that was made from Python."""
    if not folder.flags.exists():
        return None
    return anchored(parser.parse(TrainSettings, [f"--flagfile={folder.flags}"]))


def of_folds(parent: str) -> TrainSettings | None:
    """The flags that were given for all folds of a cross-validation, if that is in this folder."""
    if not storage.is_file(path := f"{parent.rstrip('/')}/{OF_FOLDS}"):
        return None
    return anchored(parser.parse(TrainSettings, [f"--flagfile={path}"]))


def inherited(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags of the run that the `given` ones would continue."""
    if not given.get("model_dir"):
        return {}
    folder = RunFolder(given["model_dir"])
    stored = read(folder) if folder.checkpoints.paths() else of_folds(str(folder.place))
    values = dataclasses.asdict(stored) if stored else {}
    return {name: value for name, value in values.items() if name not in _OF_ONE_JOB}


def write(folder: RunFolder, settings: TrainSettings) -> None:
    header = "# Every setting of this run. Give another --model_dir to repeat it.\n"
    files.write_text(folder.flags, header + flagfile.render(public(settings)))


def anchored(settings: TrainSettings) -> TrainSettings:
    """With absolute paths, which hold in any working directory."""
    changes: dict[str, Any] = {
        name: tuple(map(storage.absolute, getattr(settings, name)))
        for name in ("train_files", "valid_files")
    }
    changes["model_dir"] = storage.absolute(settings.model_dir)
    changes["init_from"] = settings.init_from and storage.absolute(settings.init_from)
    if settings.backbone and not is_on_hub(settings.backbone):
        changes["backbone"] = storage.absolute(settings.backbone)
    if os.path.isfile(names := ",".join(settings.class_names)):
        changes["class_names"] = (os.path.abspath(names),)
    changes["model"] = settings.model and user_code.anchored(settings.model)
    changes["task"] = settings.task and user_code.anchored(settings.task)
    changes["callbacks"] = tuple(map(user_code.anchored, settings.callbacks))
    return dataclasses.replace(settings, **changes)


def as_text(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are set, for the report and for trackers."""
    present = {k: v for k, v in values.items() if v not in (None, ())}
    return {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in present.items()}


def common(settings: TrainSettings) -> dict[str, Any]:
    """The flags that all workers must agree on. What paths lead to is compared instead."""
    rules, own = options_of(settings), ("tensorboard", "worker_timeout", "mlflow_experiment")
    values = {
        f"--{name}": value
        for name, value in dataclasses.asdict(settings).items()
        if not rules[name].path and name not in (*own, "cpu_replicas", "mlflow_uri")
    }
    code = {
        "--model": [settings.model],
        "--task": [settings.task],
        "--callbacks": settings.callbacks,
    }
    return {
        **values,
        **{k: ",".join(os.path.basename(n or "") for n in v) for k, v in code.items()},
    }


def public(settings: TrainSettings) -> dict[str, Any]:
    """The flags by name, without credentials."""
    uri = settings.mlflow_uri and public_uri(settings.mlflow_uri)
    return {**dataclasses.asdict(settings), "mlflow_uri": uri}
