"""Makes all that a `Trainer` needs from a `TrainingRequest`: the settings, data, model and task."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tfloop.cluster import gpus, signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.cluster.strategy import make_strategy
from tfloop.data.clips.clips import Clips
from tfloop.data.transforms import choice
from tfloop.data.transforms.base import Transform
from tfloop.errors import InputError
from tfloop.experiment import data_summary, model_building, user_code
from tfloop.experiment.detection import training as detection
from tfloop.experiment.settings import BUILT_IN_MODELS, TrainSettings
from tfloop.experiment.stored import stored_code
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.training import (
    agreement,
    augmentation,
    built_in_task,
    defaults,
    label_mean,
    optimizers,
    summary,
    training_data,
    warm_start,
)
from tfloop.experiment.training.approach import Approach, FitData, FromScratch
from tfloop.experiment.training.backbone.on_backbone import OnBackbone
from tfloop.experiment.training.defaults import ResolvedSettings
from tfloop.experiment.training.folds import shared_weights
from tfloop.experiment.training.request import TrainingRequest
from tfloop.experiment.training.teaching import targets
from tfloop.experiment.training.training_data import TrainingData
from tfloop.keras_internals.random_state import seeded
from tfloop.loop.state.parameter_groups import ParameterGroup
from tfloop.loop.trainer import Trainer
from tfloop.tasks import Task
from tfloop.tracking.callback import Callback
from tfloop.util.console import say


@dataclasses.dataclass(frozen=True)
class Parts:
    """All that a job trains with.

    Attributes:
        settings: The settings, with every decision made.
        strategy: The strategy that the model was made in.
        model: The model, with its initial weights.
        task: The loss and the metrics.
        parameter_groups: The layers that have their own learning rate, or start to train later.
        clips: The clips, as they were read.
        fit_data: The same clips, as `fit` takes them.
        code_hashes: The hashes of the user's code, from `user_code.hashes`.
        transforms: The acoustic transforms of the flags, and the user's own. `fit_data` has them.
        teacher_scores: The scores of `--teacher`, if that is set.
    """

    settings: ResolvedSettings
    strategy: tf.distribute.Strategy
    model: keras.Model
    task: Task
    parameter_groups: list[ParameterGroup]
    clips: TrainingData
    fit_data: FitData
    code_hashes: dict[str, dict[str, str]]
    transforms: list[Transform]
    teacher_scores: targets.TeacherScores | None

    def make_optimizer(
        self, learning_rate: float | LearningRateSchedule
    ) -> keras.optimizers.Optimizer:
        """Makes the run's optimizer on the model's devices."""
        with self.strategy.scope():
            return optimizers.make_optimizer(self.settings.optimizer, learning_rate)

    def make_trainer(
        self,
        optimizer: keras.optimizers.Optimizer,
        callbacks: Sequence[Callback | keras.callbacks.Callback],
        *,
        model_dir: str | None,
        verbose: bool,
    ) -> Trainer:
        """Makes a `Trainer` for this model and task, in the strategy's scope."""
        with self.strategy.scope():
            return Trainer(
                self.model,
                optimizer,
                self.task,
                model_dir=model_dir,
                parameter_groups=self.parameter_groups,
                callbacks=callbacks,
                verbose=verbose,
                **dataclasses.asdict(self.settings.loop),
            )


class _InitialModel(NamedTuple):
    """A model before training. `origin` is text for the summary, such as ", from runs/a"."""

    model: keras.Model
    origin: str = ""


@contextlib.contextmanager
def assembled(request: TrainingRequest, *, is_trial: bool = False) -> Iterator[Parts]:
    """Opens the data, builds the model and the task, prints a summary, and yields them as `Parts`.

    Inside the `with` block the run's seed and precision are set, and stop signals are deferred
    until the loop checks for them. Every worker must call it.

    Args:
        request: The job.
        is_trial: Whether it is for `find_lr`, which does not validate and prints no "Plan" line.
    """
    approach = _choose_approach(request)
    window = None
    if request.earlier:
        request, window = _inherit_from_earlier_run(request, request.earlier, approach)
    for code in user_code.named_in(request.settings):
        user_code.forget(code)
    code_hashes = user_code.hashes(request.settings)
    data, users_task = _open_data(request, approach, window, is_trial)
    given = approach.adapt_to_data(detection.adapt_to_data(request.settings, data), data)
    settings = defaults.resolve(given, data.examples, data.valid)
    if request.resumed and request.resumed.folder.model.exists():
        optimizer = optimizers.as_begun(settings.optimizer, request.resumed.description)
        settings = dataclasses.replace(settings, optimizer=optimizer)
    strategy = _make_strategy(settings.flags)
    group = ReplicaGroup(strategy)
    with seeded(settings.flags.seed):
        users_transforms = augmentation.users_transforms(request)
    settings = dataclasses.replace(settings, users_transforms=users_transforms)
    # This may decode hours of noise, so it comes while a signal still stops the job at once.
    transforms = choice.acoustic_transforms(settings.data, data.train.spec)
    transforms += choice.ready_for(data.train.spec, users_transforms)

    # From here on the workers wait for each other in collectives, so none may stop alone.
    with signals.deferred(), _seed_and_precision(settings.flags):
        facts = {
            "the data": data.train.spec.to_json(),
            "--teacher": bool(settings.flags.teacher),
            "--unlabeled_files": [clips.fingerprint() for clips in data.unlabeled],
            "the user's code": code_hashes,
        }
        agreement.require_same(group, settings.flags, facts)
        with strategy.scope():
            model, origin = _build_initial_model(request, approach, settings, data.train)
        lines = {
            "Devices": summary.devices(group, settings.flags),
            **summary.data_lines(request, data),
            "Model": f"{settings.model}, {model.count_params():,} parameters{origin}",
            **approach.summary(settings),
            "Plan": "" if is_trial else summary.plan(settings),
            "Note": summary.changed_epochs_note(request, settings),
        }
        say(data_summary.with_headings(lines))
        if not request.resumed:
            _warn_of_data(data)
        teacher_scores = None
        if settings.flags.teacher:
            teacher_scores = targets.get_scores(request, data, group)
            data = targets.with_targets(data, teacher_scores, settings.flags.teacher_weight)
        fit_data = approach.fit_data(group, model, settings, data)
        task = users_task or built_in_task.make_task(settings.flags, data.examples)
        groups = approach.parameter_groups(settings)
        yield Parts(
            settings=settings,
            strategy=strategy,
            model=model,
            task=task,
            parameter_groups=groups,
            clips=data,
            fit_data=fit_data,
            code_hashes=code_hashes,
            transforms=transforms,
            teacher_scores=teacher_scores,
        )


def _warn_of_data(data: TrainingData) -> None:
    if data.train.spec.frame:
        detection.warn(data)
    elif data.valid:
        training_data.warn_if_few(data.valid)
        data_summary.warn_if_model_labelled(data.valid, "validation clips")


def _choose_approach(request: TrainingRequest) -> Approach:
    """Returns how the job trains. A backbone is loaded now, since it decides how data is read."""
    settings = request.settings
    if not settings.backbone:
        return FromScratch()
    strategy = _make_strategy(settings)
    name = os.path.basename(settings.backbone)
    agreement.require_same(ReplicaGroup(strategy), settings, {"--backbone": name})
    with strategy.scope(), _seed_and_precision(settings):
        return OnBackbone(request)


def _inherit_from_earlier_run(
    request: TrainingRequest, earlier: StoredRun, approach: Approach
) -> tuple[TrainingRequest, int]:
    """Returns the request with the `--init_from` run's model and sample rate as defaults.

    Also returns that run's window length, in samples or frames of the new data.
    """
    settings = warm_start.with_model_and_rate(request.settings, earlier)
    if approach.model_input:  # Audio is resampled for the backbone, so the length is unchanged.
        window = earlier.data_spec_for_new_files().window
    else:
        window = warm_start.window_at_new_rate(settings, earlier, request.train_files)
    return dataclasses.replace(request, settings=settings), window


def _open_data(
    request: TrainingRequest, approach: Approach, window: int | None, is_trial: bool
) -> tuple[TrainingData, Task | None]:
    """Returns the job's clips, and the user's own task if there is one."""
    if user_code.is_code(request.settings.task):
        # The task's code may run a TensorFlow op, after which no strategy can be made.
        _make_strategy(request.settings)
    clips, users_task = training_data.open_training_clips(request, window, approach.model_input)
    if request.settings.teacher and clips.spec.frame:
        raise InputError("--teacher is for models that score whole clips, and not for detectors.")
    data = training_data.with_validation(request, clips)
    data = training_data.with_unlabeled(request, data)
    if is_trial:
        data = dataclasses.replace(data, valid=None)
    if data.valid and not request.resumed:
        training_data.require_finite(data.valid)
    return data, users_task


def _build_initial_model(
    request: TrainingRequest,
    approach: Approach,
    settings: ResolvedSettings,
    train: Clips,
) -> _InitialModel:
    """Builds the model, with fresh weights or those of the `--init_from` run.

    The loop restores the weights of a resumed run later.
    """
    spec = train.spec
    assert spec.classes and train.labels
    is_built_in = settings.model in BUILT_IN_MODELS
    if request.resumed and is_built_in:
        # tfloop's model of that name may have changed since; the run's config has not.
        return _InitialModel(
            approach.whole_model(approach.stored_classifier(request.resumed), spec)
        )
    resumed = request.resumed
    if resumed and not request.objects.model and stored_code.resumes_without_model_code(resumed):
        with contextlib.suppress(InputError):
            return _InitialModel(approach.whole_model(approach.stored_classifier(resumed), spec))
        stored_code.announce(user_code.NamedCode("model", settings.model), resumed.place)

    classifier = approach.new_classifier(settings, spec, request.objects.model)
    if settings.flags.fold and not is_built_in:
        starts_fresh = not resumed and not request.earlier
        shared_weights.claim(classifier, settings.flags, starts_fresh=starts_fresh)
    if is_built_in and not spec.frame:
        scale = warm_start.output_scale(request.earlier, spec.classes) if request.earlier else None
        classifier = label_mean.start_at_label_mean(
            classifier, spec.classes.kind, train.labels, scale
        )
    model = approach.whole_model(classifier, spec)
    model_building.warn_of_other_rate(model, spec)
    if not request.earlier:
        return _InitialModel(model)
    origin = f", from {settings.flags.init_from}"
    copied_last_layer = warm_start.copy_weights(model, request.earlier, spec.classes)
    if not copied_last_layer:
        origin += ", with a new last layer"
    return _InitialModel(model, origin)


def _make_strategy(settings: TrainSettings) -> tf.distribute.Strategy:
    """Returns the job's strategy. It may be called several times."""
    return make_strategy(
        cpu_replicas=settings.cpu_replicas,
        worker_timeout=settings.worker_timeout,
        nccl=settings.nccl,
    )


@contextlib.contextmanager
def _seed_and_precision(settings: TrainSettings) -> Iterator[None]:
    """Sets the run's seed, precision policy and TF32 inside a `with` block, then restores them."""
    policy = settings.precision
    if policy in ("float16", "bfloat16"):
        policy = f"mixed_{policy}"
    with (
        seeded(settings.seed),
        model_building.precision_policy(policy),
        gpus.tf32_allowed(settings.tf32),
    ):
        yield
