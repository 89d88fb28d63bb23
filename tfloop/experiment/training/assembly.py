"""From settings and files to all that a Trainer needs."""

import contextlib
import dataclasses
import os
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from tensorflow.python.eager import context

from tfloop.audio import models
from tfloop.audio.backbones.backbone import Backbone
from tfloop.cluster import gpus, signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.cluster.strategy import make_strategy
from tfloop.data.clips import folds, opening
from tfloop.data.clips.clips import Clips, RecordClips
from tfloop.data.settings import DataSettings
from tfloop.data.spec import DataSpec, ModelInput
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, log
from tfloop.experiment import user_code
from tfloop.experiment.settings import BUILT_IN_MODELS, TrainSettings
from tfloop.experiment.stored import model_building, model_loading, stored_flags
from tfloop.experiment.training import defaults, fine_tuning, summary, warm_start
from tfloop.loop.config import TrainerConfig
from tfloop.loop.feed_factory import Precomputed
from tfloop.loop.saving import run_description
from tfloop.loop.trainer import Trainer
from tfloop.run_dir.folder import RunFolder
from tfloop.settings import options
from tfloop.tasks import Task

_LEAST_VALIDATION, _VALID_FRACTION = 100, 0.1


@dataclasses.dataclass(frozen=True)
class Parts:
    """`settings` are resolved, and an epoch has `steps` steps. `held_out` is a fold's."""

    settings: TrainSettings
    strategy: Any
    model: keras.Model
    task: Task
    backbone: Backbone | None
    steps: int
    source: ClipSource
    valid: Clips | None
    held_out: Clips | None

    def data(self, source: ClipSource) -> Any:
        if self.settings.cache_embeddings:
            return Precomputed(source, self.model.get_layer("head"))
        return source

    def trainer(self, optimizer: keras.optimizers.Optimizer, **keywords: Any) -> Trainer:
        groups = fine_tuning.parameter_groups(self.settings, self.backbone, self.steps)
        keywords |= options.pick(self.settings, TrainerConfig)
        return Trainer(self.model, optimizer, self.task, parameter_groups=groups, **keywords)


@contextlib.contextmanager
def assembled(
    settings: TrainSettings,
    stored: TrainSettings | None,
    train_files: list[str],
    valid_files: list[str],
    objects: user_code.Objects,
    for_a_run: bool = True,
) -> Iterator[Parts]:
    """Prints a summary. Inside, the run's seed and precision hold, and signals wait for the loop.

    `stored` are the settings of the run that is being continued, if any.
    """
    window = None
    if settings.init_from and not stored:
        settings, window = warm_start.like_earlier_run(settings, train_files)
    resumed, backbone = RunFolder(settings.model_dir) if stored else None, None
    if settings.backbone:  # It decides how the data is read.
        backbone = _backbone(settings, resumed)
    elif user_code.is_code(settings.task):  # That code may start TensorFlow.
        _strategy(settings)
    takes = backbone and fine_tuning.input_of(backbone)
    train, task = _training_data(settings, train_files, resumed, window, takes, objects.task)
    among, valid, held_out, fold = None, None, None, ""
    if settings.folds:
        share = None if valid_files else settings.valid_fraction or _VALID_FRACTION
        keys = settings.group_key, settings.fold_key
        train, valid, held_out, how = folds.split(
            among := train, settings.folds, settings.fold or 1, share, *keys
        )
        fold = f"{settings.fold or 1} of {settings.folds} ({how}); {len(held_out):,} clips held out"
    if not valid and (valid_files or settings.valid_fraction):
        part = opening.Part(settings.valid_fraction or 0, held_out=not valid_files)
        valid = opening.open_with_spec(valid_files or train_files, settings, train.spec, part, True)
    valid = valid if for_a_run else None
    if valid and not stored and (broken := valid.not_finite()):
        raise InputError(
            f"{len(broken):,} validation clip(s) hold NaN or infinity, so no validation could "
            f"pick the best weights. The first is {broken[0]}. --skip_damaged leaves them out."
        )
    if backbone:
        settings = fine_tuning.resolved(settings, backbone, train, valid)
    settings = defaults.resolved(
        settings, train, backbone and backbone.rows_at_once(train.spec.window)
    )
    steps = defaults.steps_per_epoch(settings, len(train))
    strategy = _strategy(settings)
    group = ReplicaGroup(strategy)
    # From here on the other workers count on this one, so a signal waits for the loop.
    with signals.deferred(), _process_settings(settings):
        # Before any variable is made, for which workers with other models would wait in vain.
        facts = {
            **stored_flags.common(settings),
            "the data": train.spec.to_json(),
            "the file of --model": user_code.digest(settings.model),
        }
        run_description.require_agreement(group, facts)
        with strategy.scope():
            model, origin = _model(settings, train, resumed, objects.model, backbone)
        rows = {
            "Devices": f"{summary.devices(group)}, {summary.precision(settings, group)}",
            "Train": summary.size(train, len(train_files)),
            "Valid": summary.size(valid, len(valid_files or train_files)) if valid else "none",
            "Fold": fold,
            "Audio": summary.audio(train.spec),
            "Lengths": summary.lengths(train),
            "Window": summary.window(train.spec),
            "Labels": summary.labels(train.spec),
            "Unknown": summary.unknown(train),
            "Model": summary.model(settings.model or "", model) + origin,
            "Backbone": summary.backbone(settings, backbone),
            "Plan": summary.plan(settings, steps) * for_a_run,
            "Note": summary.schedule_note(settings, stored),
        }
        if group.is_chief:
            print(summary.table(rows), flush=True)
        if valid and not stored:
            _warn_of_small_validation(valid)
        taught: Clips = train
        held: Clips | None = valid
        if backbone:
            fresh = not (resumed or settings.init_from)
            taught, held = fine_tuning.embedded(group, model, settings, train, valid, among, fresh)
        source = ClipSource(taught, DataSettings(**options.pick(settings, DataSettings)))
        task = task or defaults.make_task(settings, train)
        yield Parts(settings, strategy, model, task, backbone, steps, source, held, held_out)


def _strategy(settings: TrainSettings) -> Any:
    timeout, nccl = settings.worker_timeout, settings.nccl
    return make_strategy(cpu_replicas=settings.cpu_replicas, worker_timeout=timeout, nccl=nccl)


def _backbone(settings: TrainSettings, resumed: RunFolder | None) -> Backbone:
    strategy = _strategy(settings)
    facts = {
        **stored_flags.common(settings),
        "--backbone": os.path.basename(settings.backbone or ""),
    }
    run_description.require_agreement(ReplicaGroup(strategy), facts)
    with strategy.scope(), _process_settings(settings):
        return fine_tuning.backbone_for(settings, resumed)


def _warn_of_small_validation(valid: Clips) -> None:
    if len(valid) < _LEAST_VALIDATION:
        log.warning(
            f"The validation set has only {len(valid)} clips, too few to pick the best weights by: "
            f"each clip is {1 / len(valid):.1%} of a figure. Hold out at least "
            f"{_LEAST_VALIDATION}, or evaluate --weights=last as well."
        )


def _training_data(
    settings: TrainSettings,
    files: list[str],
    resumed: RunFolder | None,
    window: int | None,
    takes: ModelInput | None,
    task: Task | None,
) -> tuple[RecordClips, Task | None]:
    """The clips, and the user's own task if there is one, for which they are then read."""
    part = opening.Part(0 if settings.folds else settings.valid_fraction or 0)
    own = user_code.is_code(settings.task)

    def read(kind: str | None) -> RecordClips:
        if resumed and (spec := DataSpec.of_run(resumed)):
            return opening.open_with_spec(files, settings, spec, part, True)
        return opening.open_and_infer(
            files, dataclasses.replace(settings, task=kind), part, True, window=window, takes=takes
        )

    def width(clips: Clips) -> int:
        return len(clips.spec.classes.names) if clips.spec.classes else 0

    if task or not own:
        return read(task.label_kind if task else settings.task), task
    # A task needs the number of classes, which may in turn depend on the labels that it takes.
    clips = read(None)
    if kind := defaults.named_task(settings.task or "", width(clips)).label_kind:
        clips = read(kind)
    task = defaults.named_task(settings.task or "", width(clips))
    return clips, task


@contextlib.contextmanager
def _process_settings(settings: TrainSettings) -> Iterator[None]:
    """The run's seed and precision, and afterwards the process's own again."""
    half, eager = settings.precision.removeprefix("mixed_"), context.context()
    python, numpy, tensorflow = (
        random.getstate(),
        np.random.get_state(),
        (eager._seed, getattr(eager, "_rng", None)),
    )
    names = ("global_seed_generator", "global_random_seed")
    in_keras = {name: global_state.get_global_attribute(name) for name in names}
    try:
        global_state.set_global_attribute(names[0], None)  # Keras 3.9 would draw on from it.
        keras.utils.set_random_seed(settings.seed)
        policy = half if half == "float32" else f"mixed_{half}"
        with model_loading.precision(policy), gpus.tf32_allowed(settings.tf32):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        eager._seed, eager._rng = tensorflow
        for name, value in in_keras.items():
            global_state.set_global_attribute(name, value)


def _model(
    settings: TrainSettings,
    train: Clips,
    resumed: RunFolder | None,
    function: Any,
    backbone: Backbone | None,
) -> tuple[keras.Model, str]:
    """The model, and a few words on where its weights are from."""
    built_in, classes = settings.model in BUILT_IN_MODELS, train.spec.classes
    assert classes and train.labels
    if resumed and built_in:  # The function may have changed since; the run's config has not.
        if not backbone:
            return model_loading.rebuild(resumed), ""
        head = model_loading.rebuild_part(resumed, "head")
        return models.joined(train.spec.window, backbone, head), ""
    model = model_building.build(settings, train.spec, function, backbone)
    model_building.check_rate(model, train.spec)
    if resumed:
        model_building.warn_if_edited(settings, resumed, model)
        return model, ""
    if built_in and classes.regression and backbone:
        head = model_building.at_scale_of(model.get_layer("head"), train.labels)
        model = models.joined(train.spec.window, backbone, head)
    elif built_in and classes.regression:
        model = model_building.at_scale_of(model, train.labels)
    elif built_in and not classes.exclusive:
        model_building.start_at_priors(model, train.labels)
    if not settings.init_from:
        return model, ""
    whole = warm_start.take_over(model, RunFolder(settings.init_from), classes.names)
    return model, f", from {settings.init_from}" + ", with a new last layer" * (not whole)
