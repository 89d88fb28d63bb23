"""Finds flags of `train` that do not go together, without TensorFlow."""

import math
from collections.abc import Iterator

from tfloop import storage
from tfloop.data import paths
from tfloop.data.settings import snr_range
from tfloop.errors import InputError, did_you_mean, listing
from tfloop.experiment import user_code
from tfloop.experiment.settings import BUILT_IN_MODELS, TrainSettings
from tfloop.experiment.training.backbone import flag_checks
from tfloop.experiment.training.request import TrainingRequest

_FOR_BUILT_IN_TASKS = ("from_logits", "loss", "label_smoothing", "class_weights", "auc_capacity")
# Each of these flags has an effect only if another flag has one of some values.
_EFFECTIVE_WITH = {
    "momentum": ("optimizer", ("sgd",)),
    "warmup_steps": ("schedule", ("cosine",)),
    "cycle_epochs": ("schedule", ("cyclic",)),
    "decay_epochs": ("schedule", ("step", "plateau")),
    "decay_factor": ("schedule", ("step", "plateau")),
}


def check(settings: TrainSettings) -> None:
    """Raises InputError for flags that contradict each other, or that need another flag."""
    _check_validation(settings)
    if user_code.is_code(settings.task):
        for flag in _FOR_BUILT_IN_TASKS:
            if _is_given(settings, flag):
                raise InputError(f"--{flag} is for the built-in tasks. Give it to your own task.")
    for flag in ("fold", "fold_key"):
        if getattr(settings, flag) and not settings.folds:
            raise InputError(f"--{flag} needs --folds.")
    if settings.group_key and not (settings.folds or settings.valid_fraction):
        raise InputError("--group_key needs --folds or --valid_fraction.")
    for flag in ("unlabeled_files", "teacher_weight"):
        if _is_given(settings, flag) and not settings.teacher:
            raise InputError(f"--{flag} needs a --teacher, whose scores are trained on.")
    if (settings.min_learning_rate or 0) > (settings.learning_rate or math.inf):
        raise InputError("--min_learning_rate must not be above --learning_rate.")
    if len(settings.profile_steps) > 2:
        raise InputError("--profile_steps takes FIRST,LAST.")
    snr_range(settings.noise_snr_db, "--noise_snr_db")
    flag_checks.check(settings)
    model = settings.model
    if model and model not in BUILT_IN_MODELS and not user_code.is_code(model):
        raise InputError(
            f"--model must be one of {', '.join(BUILT_IN_MODELS)}, or package.module:function or "
            f"file.py:function, not {model!r}.{did_you_mean(model, BUILT_IN_MODELS)}"
        )


def warnings(request: TrainingRequest) -> Iterator[str]:
    """Yields a message for each choice of flags or files that is allowed but probably wrong."""
    settings = request.settings
    yield from _warnings_about_files(request)
    for flag, (other_flag, values) in _EFFECTIVE_WITH.items():
        value = getattr(settings, other_flag)
        if value not in values and _is_given(settings, flag):
            yield f"--{flag} does nothing with --{other_flag}={value}."
    for flag in ("noise_snr_db", "noise_share"):
        if _is_given(settings, flag) and not settings.noise_files:
            yield f"--{flag} does nothing without --noise_files."
    yield from flag_checks.warnings(settings)
    earlier = request.resumed.settings if request.resumed else None
    if earlier and earlier.mlflow_uri and not settings.wants_mlflow:
        yield "This run logged to MLflow. Give --mlflow_uri again to go on with that."


def _check_validation(settings: TrainSettings) -> None:
    if settings.valid_files and settings.valid_fraction:
        raise InputError("Give --valid_files or --valid_fraction, not both.")
    if settings.valid_files or settings.valid_fraction or settings.folds:
        return
    needs_validation = {
        "--patience": bool(settings.patience),
        "--valid_interval": bool(settings.valid_interval),
        "--schedule=plateau": settings.schedule == "plateau",
    }
    for flag, is_set in needs_validation.items():
        if is_set:
            raise InputError(f"{flag} needs --valid_files or --valid_fraction.")


def _warnings_about_files(request: TrainingRequest) -> Iterator[str]:
    train = {storage.absolute(path) for path in request.train_files}
    valid = {storage.absolute(path) for path in request.valid_files}
    if train & valid:
        yield f"{len(train & valid):,} file(s) are used for both training and validation."
    if request.unlabeled_files:
        test_files = paths.splits_among(request.unlabeled_files).get("test")
        if test_files:
            yield f"--unlabeled_files holds files named as test data: {listing(test_files, 3)}."
    splits = paths.splits_among(request.train_files)
    of_other_splits = [*splits.get("valid", ()), *splits.get("test", ())]
    if "train" in splits and of_other_splits and not request.settings.folds:
        yield f"--train_files holds files named as of another split: {listing(of_other_splits, 3)}."


def _is_given(settings: TrainSettings, flag: str) -> bool:
    """Tells whether a flag has another value than its default."""
    return getattr(settings, flag) != getattr(TrainSettings, flag)
