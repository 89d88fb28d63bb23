"""A run's command.json: which code the train command ran, and whether it finished.

With it, a command that has nothing left to do can say so before TensorFlow is loaded.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from tfloop import storage
from tfloop.experiment.settings import TrainSettings
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import stored_files


@dataclasses.dataclass(frozen=True)
class _Finished:
    """A run's state when `train` last finished. The field names are stored in command.json.

    Attributes:
        data: The hash of the data files' versions, from `data_version`.
        checkpoint: The name of the newest checkpoint.
        epochs: How many epochs were asked for.
        patience: The patience that was asked for.
        trained_epochs: How many epochs were trained, which is fewer after an early stop.
        has_best: Whether the run had best weights. Old runs do not say.
        has_frozen: Whether it had a file of frozen weights.
    """

    data: str
    checkpoint: str | None
    epochs: int
    patience: int | None
    trained_epochs: int
    has_best: bool | None = None
    has_frozen: bool = False


def data_version(*file_lists: Sequence[str]) -> str:
    """Returns a hash of the files' metadata, which changes whenever one of the files does."""
    versions = []
    for paths in file_lists:
        versions.append([tuple(version) for version in storage.file_versions(paths)])
    return hashlib.sha256(ascii(versions).encode()).hexdigest()


def note_start(
    folder: RunFolder,
    *,
    code: Mapping[str, Mapping[str, str]],
    model_needs_code: bool,
    fold: Mapping[str, Any] | None,
    model_labelled: int,
) -> None:
    """Writes command.json, with the run marked unfinished.

    Args:
        folder: The run's folder.
        code: The hashes of the user's code, from `user_code.hashes`.
        model_needs_code: Whether the model holds code of the user's, which its config lacks.
        fold: What identifies the data of a fold, or None if the run is no fold.
        model_labelled: The number of training clips whose only labels are a model's scores.
    """
    model_files = next((files for key, files in code.items() if key.startswith("model=")), {})
    content = {
        "model_source": next(iter(model_files.values()), None),
        "code": code,
        "model_needs_code": model_needs_code,
        "fold": fold,
        "model_labelled": model_labelled,
        "finished": None,
    }
    stored_files.write_json(folder.command, content)


def note_finish(
    folder: RunFolder, *, data: str, epochs: int, patience: int | None, trained_epochs: int
) -> None:
    """Marks the run as finished in command.json. `data` is the hash from `data_version`."""
    finished = _Finished(
        data=data,
        checkpoint=_newest_checkpoint(folder),
        epochs=epochs,
        patience=patience,
        trained_epochs=trained_epochs,
        has_best=folder.best.exists(),
        has_frozen=folder.frozen.path.exists(),
    )
    content = _read(folder)
    content["finished"] = dataclasses.asdict(finished)
    stored_files.write_json(folder.command, content)


def model_source_hash(folder: RunFolder) -> str | None:
    """Returns the hash of the user's model file at the last training, or None if it has none."""
    return _read(folder).get("model_source")


def code_hashes(folder: RunFolder) -> dict[str, dict[str, str]]:
    """Returns the hashes of the user's code at the last training. An older run has none."""
    return _read(folder).get("code", {})


def model_needs_code(folder: RunFolder) -> bool | None:
    """Tells whether the run's model holds code of the user's. An older run does not say."""
    return _read(folder).get("model_needs_code")


def fold_data(folder: RunFolder) -> dict[str, Any] | None:
    """Returns what identifies a fold's data, or None for any other run and for an older fold."""
    return _read(folder).get("fold")


def model_labelled_count(folder: RunFolder) -> int:
    """Returns how many of the run's training clips had a model's scores as their only labels."""
    return _read(folder).get("model_labelled", 0)


def message_if_done(folder: RunFolder, settings: TrainSettings, data: str) -> str | None:
    """Returns a message that the run is done, if command.json shows that `settings` need no work.

    None means that work may remain, which the loop then finds out. `data` is the present hash of
    the data files, from `data_version`.
    """
    stored = _read(folder).get("finished")
    if not stored:
        return None
    finished = _Finished(**stored)
    if finished.data != data or finished.checkpoint != _newest_checkpoint(folder):
        return None
    if (settings.epochs or 0) > finished.epochs or settings.patience != finished.patience:
        return None
    if not _has_whole_weights(folder, settings, finished):
        return None
    if finished.trained_epochs < finished.epochs:
        message = f"{folder.place} is done: it stopped early. A greater --patience continues it."
    else:
        message = (
            f"{folder.place} is done, with {finished.trained_epochs} epoch(s). A greater --epochs "
            "continues it."
        )
    if not folder.report.exists():
        message += " Its report was cut short; tfloop.evaluate writes one."
    return message


def _has_whole_weights(folder: RunFolder, settings: TrainSettings, finished: _Finished) -> bool:
    """Tells whether the newest checkpoint, and any best and frozen weights, exist undamaged."""
    has_best = finished.has_best
    if has_best is None:
        has_best = bool(settings.valid_files or settings.valid_fraction)
    archives = folder.checkpoints.fetch_newest()
    if not archives:
        return False
    if has_best:
        archives.append(folder.best)
    if finished.has_frozen:
        archives.append(folder.frozen.path)
    return all(stored_files.is_whole(archive) for archive in archives)


def _read(folder: RunFolder) -> dict[str, Any]:
    if not folder.command.exists():
        return {}
    return stored_files.read_json(folder.command)


def _newest_checkpoint(folder: RunFolder) -> str | None:
    checkpoints = folder.checkpoints.paths()
    return checkpoints[0].name if checkpoints else None
