"""Decides whether the folds of a cross-validation belong together, so that they may be joined."""

import csv
import dataclasses
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tfloop.errors import log
from tfloop.experiment import user_code
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import completion
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.run_dir import resuming
from tfloop.settings import flagfile
from tfloop.settings.options import options_of

# A run may change these flags when it resumes, but they shape its result.
_LENGTH_FLAGS = ("epochs", "patience")
# Unless the user gives these flags, each fold decides them from its own training clips.
_DECIDED_BY_FOLD = (
    "augmented_versions",
    "batch_size",
    "best_from_epoch",
    "cache_embeddings",
    "epochs",
    "mixup",
    "steps_per_epoch",
    "warmup_steps",
)


@dataclasses.dataclass(frozen=True)
class FoldData:
    """What identifies a fold's data. The field names are stored in command.json.

    Attributes:
        clips: The fingerprint of the clips of all folds.
        valid: The fingerprint of the clips in `--valid_files`, or None without that flag.
        clips_sum: The sum of the checksums of all folds' clips, but for model-labelled ones.
        held_out_sum: The sum of those of the fold's held-out clips.
        transforms: The description of the transforms, which identifies their noise and rooms.
    """

    clips: str
    valid: str | None
    clips_sum: int
    held_out_sum: int
    transforms: str | None = None

    @classmethod
    def of(cls, run: StoredRun) -> "FoldData | None":
        """Returns what a fold has stored, or None if it has not."""
        stored = completion.fold_data(run.folder)
        return cls(**stored) if stored else None

    def difference(self, other: "FoldData") -> str | None:
        """Returns a phrase on how another fold's data differs, or None if it does not."""
        if self.clips != other.clips:
            return f"their data ({self.clips} against {other.clips})"
        if self.valid != other.valid:
            return "their --valid_files"
        if self.transforms != other.transforms:
            return f"their transforms ({self.transforms} against {other.transforms})"
        return None


class FinishedFold(NamedTuple):
    """A fold that has its results.

    Attributes:
        number: Its number, from 1.
        run: Its run.
        metrics: Its metrics on the held-out clips.
        scores: The text of its CSV file of scores, or None if its outputs fit no table.
    """

    number: int
    run: StoredRun
    metrics: Mapping[str, float]
    scores: str | None


def obstacle(folds: Sequence[FinishedFold], shared: TrainSettings | None) -> str | None:
    """Returns why the results of all folds may not be joined, or None if they may.

    `shared` has the flags as the user gave them for all folds, if those are stored.
    """
    first = folds[0]
    for fold in folds:
        if fold.run.settings and fold.run.settings.fold != fold.number:
            return f"{fold.run.place} holds the run of another fold"
        difference = next(_differences(first.run, fold.run, shared), None)
        if difference:
            return f"folds {first.number} and {fold.number} differ in {difference}"
    if not _hold_out_each_clip_once(folds):
        return "the clips were not divided into folds in the same way for all"
    return None


def warn_of_edited_code(folds: Sequence[FinishedFold]) -> None:
    """Warns if the user's code was edited between the folds. An edit may be just a comment."""
    first_hashes = completion.code_hashes(folds[0].run.folder)
    for fold in folds[1:]:
        hashes = completion.code_hashes(fold.run.folder)
        for key in first_hashes.keys() & hashes.keys():
            if hashes[key] != first_hashes[key]:
                log.warning(f"The code of --{key} was edited between folds 1 and {fold.number}.")


def _differences(one: StoredRun, other: StoredRun, shared: TrainSettings | None) -> Iterator[str]:
    """Yields a phrase for each way in which two folds differ in data, flags, model or task."""
    data = FoldData.of(one)
    other_data = FoldData.of(other)
    difference = data.difference(other_data) if data and other_data else None
    if difference:
        yield difference
    if one.class_names() != other.class_names():
        yield "their classes"
    if not one.settings or not other.settings:
        return
    other_flags = _flags_to_compare(other.settings, shared)
    for name, value in _flags_to_compare(one.settings, shared).items():
        if value != other_flags[name]:
            yield f"--{name} ({_shown(value)} against {_shown(other_flags[name])})"

    # The same name may stand for other code, or for another object from Python.
    is_same_keras = one.description.keras_version == other.description.keras_version
    if user_code.is_code(one.settings.model) and is_same_keras:
        for change in resuming.differences(_users_part(one), _users_part(other)):
            yield f"their model, whose {change}"
    if user_code.is_code(one.settings.task):
        for change in resuming.differences(one.description.task, other.description.task):
            yield f"their task, whose {change}"


def _flags_to_compare(settings: TrainSettings, shared: TrainSettings | None) -> dict[str, Any]:
    """Returns the flags that all folds must share, without folders, since files may move."""
    flags = {}
    for name, rule in options_of(settings).items():
        may_differ = rule.path or (rule.free and name not in _LENGTH_FLAGS) or name == "fold"
        is_left_open = name in _DECIDED_BY_FOLD and getattr(shared, name, None) is None
        if not may_differ and not is_left_open:
            flags[name] = getattr(settings, name)
    for name in ("model", "task", "backbone"):
        flags[name] = os.path.basename(getattr(settings, name) or "")
    flags["transforms"] = tuple(map(os.path.basename, settings.transforms))
    return flags


def _shown(value: object) -> str:
    return "not set" if value in (None, (), "") else flagfile.render_value(value)


def _users_part(run: StoredRun) -> Any:
    """Returns the Keras config of what `--model` built: the model, or the head on a backbone."""
    config = run.description.keras
    if config and run.settings and run.settings.backbone:
        return config["config"]["layers"][-1]
    return config


def _hold_out_each_clip_once(folds: Sequence[FinishedFold]) -> bool:
    """Tells whether the folds' held-out clips are together the whole data, without overlap."""
    stored = [FoldData.of(fold.run) for fold in folds]
    known = [data for data in stored if data]
    if len(known) == len(folds):
        return sum(data.held_out_sum for data in known) == known[0].clips_sum
    # A fold that an older tfloop trained has only its clips' ids to go by.
    ids_by_fold = [_ids_in(fold.scores or "") for fold in folds]
    return sum(map(len, ids_by_fold)) == len(set().union(*ids_by_fold))


def _ids_in(table: str) -> set[str]:
    return {row["id"] for row in csv.DictReader(io.StringIO(table, newline=""))}
