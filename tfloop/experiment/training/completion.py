"""A run's command.json: what the train command ran, beyond its flags, and whether it finished."""

import hashlib
from collections.abc import Sequence
from typing import Any

from tfloop import storage
from tfloop.experiment.settings import TrainSettings
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import files


def read(folder: RunFolder) -> dict[str, Any]:
    return files.read_json(folder.command) if folder.command.exists() else {}


def begin(folder: RunFolder, model_source: str | None) -> None:
    """`model_source` is a digest of the file that holds the user's model."""
    files.write_json(folder.command, {"model_source": model_source, "finished": None})


def finish(folder: RunFolder, settings: TrainSettings, data: str, trained_epochs: int) -> None:
    finished = {
        "has_best": folder.best.exists(),
        "has_frozen": folder.frozen.path.exists(),
        "data": data,
        "checkpoint": _newest(folder),
        "epochs": settings.epochs,
        "patience": settings.patience,
        "trained_epochs": trained_epochs,
    }
    files.write_json(folder.command, {**read(folder), "finished": finished})


def already_done(folder: RunFolder, settings: TrainSettings, data: str) -> str | None:
    """What to say, if the last command finished all that this one asks. Else the loop decides."""
    done = read(folder).get("finished")
    if not done or (done["data"], done["checkpoint"]) != (data, _newest(folder)):
        return None
    if (settings.epochs or 0) > done["epochs"] or settings.patience != done["patience"]:
        return None
    has_best = done.get("has_best", bool(settings.valid_files or settings.valid_fraction))
    needed = [folder.best] * has_best + [folder.frozen.path] * done.get("has_frozen", False)
    if not all(map(files.is_whole, folder.checkpoints.fetch_newest() + needed)):
        return None
    epochs = done["trained_epochs"]
    how = f", with {epochs} epoch(s). A greater --epochs"
    if epochs < done["epochs"]:
        how = ": it stopped early. A greater --patience"
    report = (
        "" if folder.report.exists() else " Its report was cut short; tfloop.evaluate writes one."
    )
    return f"{folder.place} is done{how} continues it.{report}"


def stamp(*groups: Sequence[str]) -> str:
    """Changes when one of the files does."""
    stamps = [[tuple(version) for version in storage.file_versions(paths)] for paths in groups]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()


def _newest(folder: RunFolder) -> str | None:
    return next((path.name for path in folder.checkpoints.paths()), None)
