"""Opens the clips that a job trains on, validates on and, for a fold, is scored on."""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence

import numpy as np

from tfloop import storage
from tfloop.data.clips import copies, folds, opening, unlabeled
from tfloop.data.clips.clips import Clips, RecordClips
from tfloop.data.clips.taught import JoinedClips, TaughtClips
from tfloop.data.detection import excerpts
from tfloop.data.spec import ModelInput
from tfloop.errors import InputError, log
from tfloop.experiment import user_code
from tfloop.experiment.training.request import TrainingRequest
from tfloop.tasks import Task
from tfloop.util.console import say
from tfloop.util.formats import printable

# A fold validates on this share of its training clips, unless the user says otherwise.
_VALID_FRACTION_OF_FOLDS = 0.1
LEAST_VALIDATION_CLIPS = 100


@dataclasses.dataclass(frozen=True)
class Fold:
    """One fold of a cross-validation.

    Attributes:
        held_out: The clips that it is scored on, and never sees in training.
        all_clips: The clips of all folds together.
        summary: Text for the user on which fold it is, and how the folds were made.
    """

    held_out: RecordClips
    all_clips: RecordClips
    summary: str


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The clips of a job.

    Attributes:
        train: The training clips that have labels.
        valid: The validation clips, if there are any.
        fold: The job's fold, if it is for one.
        unlabeled: Further sets of training clips, which a teacher labels.
        targets: With a teacher, what is trained on in place of the labels. It has a row for each
            clip of `training_sets`.
    """

    train: RecordClips
    valid: RecordClips | None
    fold: Fold | None = None
    unlabeled: tuple[RecordClips, ...] = ()
    targets: np.ndarray | None = None

    @property
    def training_sets(self) -> list[RecordClips]:
        """The labelled training clips, and then the sets without labels."""
        return [self.train, *self.unlabeled]

    @property
    def reserved(self) -> list[RecordClips]:
        """The clips that the model is judged on: the validation and the held-out clips."""
        held_out = self.fold.held_out if self.fold else None
        return [clips for clips in (self.valid, held_out) if clips]

    @property
    def model_labelled_count(self) -> int:
        """The number of training clips whose only labels are a model's scores."""
        return int(self.train.model_labelled.sum()) + sum(map(len, self.unlabeled))

    def joined(self, sets: Sequence[Clips]) -> Clips:
        """Returns `training_sets`, or their embeddings, as the one set that is trained on."""
        if self.targets is not None:
            return TaughtClips(sets, self.targets)
        if self.unlabeled:
            return JoinedClips(sets)
        return sets[0]

    @functools.cached_property
    def examples(self) -> Clips:
        """All that an epoch goes through. For a detector, those are excerpts."""
        return excerpts.examples_in(self.joined(self.training_sets))


def open_training_clips(
    request: TrainingRequest, window: int | None, model_input: ModelInput | None
) -> tuple[RecordClips, Task | None]:
    """Opens the training files, and returns the clips with the user's own task, if there is one.

    Both are made here because each needs the other: the task decides how labels are read, and it is
    built from the number of classes.

    Args:
        request: The job.
        window: The length of the model's input, if that is settled already.
        model_input: The sample rate and lengths that a backbone requires, or None without one.
    """
    settings = request.settings
    training_side = opening.Part()
    if settings.valid_fraction and not settings.folds:
        training_side = opening.Part(settings.valid_fraction, group_key=settings.group_key)
    resumed_spec = request.resumed.data_spec if request.resumed else None

    def open_clips(label_kind: str | None) -> RecordClips:
        """Opens the clips with labels of this kind, a value of `--task`. None infers it."""
        files = request.train_files
        if resumed_spec:
            return opening.open_with_spec(
                files, settings, resumed_spec, training_side, labelled=True
            )
        with_kind = dataclasses.replace(settings, task=label_kind)
        return opening.open_and_infer(
            files, with_kind, training_side, labelled=True, window=window, model_input=model_input
        )

    task = request.objects.task
    if task:
        return open_clips(task.label_kind), task
    if not user_code.is_code(settings.task):
        return open_clips(settings.task), None
    # The task is made once to ask for its kind of labels, which may change the number of classes.
    clips = open_clips(None)
    label_kind = user_code.make_task(settings.task, _class_count(clips)).label_kind
    if label_kind:
        clips = open_clips(label_kind)
    return clips, user_code.make_task(settings.task, _class_count(clips))


def with_validation(request: TrainingRequest, clips: RecordClips) -> TrainingData:
    """Returns the training `clips` together with the validation clips, if the job has any.

    With `--folds`, the fold's held-out and validation clips are removed from the training clips.
    """
    settings = request.settings
    data = _split_for_fold(request, clips) if settings.folds else TrainingData(clips, valid=None)
    if data.valid or not (request.valid_files or settings.valid_fraction):
        return data
    part = opening.Part(
        settings.valid_fraction or 0, held_out=not request.valid_files, group_key=settings.group_key
    )
    files = request.valid_files or request.train_files
    valid = opening.open_with_spec(files, settings, clips.spec, part, labelled=True)
    return dataclasses.replace(data, valid=valid)


def with_unlabeled(request: TrainingRequest, data: TrainingData) -> TrainingData:
    """Returns the data with the clips of `--unlabeled_files`.

    Those, and the model-labelled training clips, are left out if they are copies of clips that the
    model is judged on.
    """
    sets = []
    if request.unlabeled_files:
        try:
            sets = unlabeled.open_files(request.unlabeled_files, request.settings, data.train.spec)
        except InputError as error:
            raise InputError(f"--unlabeled_files: {error}") from error
    train = data.train
    if train.model_labelled.any():
        is_copy = train.model_labelled & _are_reserved(train, data)
        if is_copy.all():
            raise InputError("Every training clip is a model-labelled copy of a validation clip.")
        train = _without(train, is_copy, "model-labelled")
    sets = [_without(clips, _are_reserved(clips, data), "unlabelled") for clips in sets]
    return dataclasses.replace(data, train=train, unlabeled=tuple(filter(len, sets)))


def require_finite(valid: RecordClips) -> None:
    """Raises InputError if a validation clip holds NaN or infinity."""
    bad_clips = valid.not_finite()
    if bad_clips:
        raise InputError(
            f"{len(bad_clips):,} validation clip(s) hold NaN or infinity, so no validation could "
            f"pick the best weights. The first is {bad_clips[0]}. --skip_damaged leaves them out."
        )


def warn_if_few(valid: RecordClips) -> None:
    """Warns of a validation set that is too small to choose weights by."""
    if len(valid) < LEAST_VALIDATION_CLIPS:
        log.warning(
            f"The validation set has only {len(valid)} clips, too few to pick the best weights by: "
            f"each clip is {1 / len(valid):.1%} of a metric. Hold out at least "
            f"{LEAST_VALIDATION_CLIPS}, or evaluate --weights=last as well."
        )


def _are_reserved(clips: RecordClips, data: TrainingData) -> np.ndarray:
    """Returns a mask of the clips that are copies of any that the model is judged on."""
    is_copy = np.zeros(len(clips), bool)
    for reserved in data.reserved:
        is_copy |= copies.among(clips, reserved)
    return is_copy


def _without(clips: RecordClips, is_copy: np.ndarray, adjective: str) -> RecordClips:
    """Returns the clips outside the mask `is_copy`, and says how many were inside."""
    if not is_copy.any():
        return clips
    say(
        f"Left out {is_copy.sum():,} {adjective} clip(s) that are from validation or held-out "
        f"recordings, such as {printable(clips.ids()[is_copy.argmax()])}."
    )
    return clips.subset(np.flatnonzero(~is_copy))


def _split_for_fold(request: TrainingRequest, clips: RecordClips) -> TrainingData:
    settings = request.settings
    assert settings.folds
    if not request.resumed and not _folds_keep_whole_groups(settings.model_dir, settings.folds):
        clips.spec = dataclasses.replace(clips.spec, whole_groups=False)
    number = settings.fold or 1
    valid_fraction = None
    if not request.valid_files:
        valid_fraction = settings.valid_fraction or _VALID_FRACTION_OF_FOLDS
    if clips.model_labelled.all():
        raise opening.no_true_labels_error()
    truly_labelled = clips.subset(np.flatnonzero(~clips.model_labelled))
    train, valid, held_out, method = folds.split(
        truly_labelled,
        settings.folds,
        number,
        valid_fraction,
        settings.group_key,
        settings.fold_key,
    )
    # Every fold trains on the model-labelled clips.
    is_trained_on = clips.model_labelled | np.isin(clips.records, train.records)
    train = clips.subset(np.flatnonzero(is_trained_on))
    summary = f"{number} of {settings.folds} ({method}); {len(held_out):,} clips held out"
    return TrainingData(train, valid, Fold(held_out, clips, summary))


def _folds_keep_whole_groups(fold_dir: str, count: int) -> bool:
    """Returns the `whole_groups` of the folds that have begun, which a new fold must share."""
    parent = os.path.dirname(fold_dir)
    for number in range(1, count + 1):
        stored_spec = f"{parent}/fold-{number}/data.json"
        if storage.is_file(stored_spec):
            return json.loads(storage.read(stored_spec)).get("whole_groups", False)
    return True


def _class_count(clips: RecordClips) -> int:
    return len(clips.spec.classes.names) if clips.spec.classes else 0
