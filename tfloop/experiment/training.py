"""From settings and files to a Trainer."""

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

from tfloop import callbacks, options
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.cluster.strategy import make_strategy
from tfloop.data import reading
from tfloop.data.clips import Clips
from tfloop.data.data_flags import DataSettings
from tfloop.data.spec import DataSpec
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError
from tfloop.experiment import (
    init_from,
    model_building,
    model_loading,
    recipe,
    stored_flags,
    summary,
    user_code,
)
from tfloop.experiment.finishing import RunFiles
from tfloop.experiment.flags import BUILT_IN_MODELS, TrainSettings
from tfloop.loop import run_description
from tfloop.loop.config import TrainerConfig
from tfloop.loop.trainer import Trainer
from tfloop.run.folder import RunFolder
from tfloop.tasks import Task
from tfloop.tracking.callback import Callback


def run(
    settings: TrainSettings,
    stored: TrainSettings | None,
    train_files: list[str],
    valid_files: list[str],
    data_stamp: str,
    objects: user_code.Objects,
) -> None:
    """`stored` are the settings of the run that is being continued, if any."""
    folder = RunFolder(settings.model_dir)
    part, window = reading.Part(settings.valid_fraction or 0), None
    if settings.init_from and not stored:
        settings, window = init_from.like_earlier_run(settings, train_files)
    if user_code.is_code(settings.task):  # That code may start TensorFlow.
        _strategy(settings)
    train, task = _training_data(
        settings, train_files, folder if stored else None, window, objects.task
    )
    valid = None
    if valid_files or settings.valid_fraction:
        part = dataclasses.replace(part, held_out=not valid_files)
        valid = reading.follow(valid_files or train_files, settings, train.spec, part, True)
        if not stored and (broken := valid.not_finite()):
            raise InputError(
                f"{len(broken):,} validation clip(s) hold NaN or infinity, so no validation could "
                f"pick the best weights. The first is {broken[0]}. --skip_damaged leaves them out."
            )
    settings = recipe.resolved(settings, train)
    steps = recipe.steps_per_epoch(settings, len(train))
    strategy = _strategy(settings)
    extensions = [RunFiles(settings, valid, data_stamp), *_callbacks(settings), *objects.callbacks]
    # From here on the other workers count on this one, so a signal waits for the loop.
    with signals.deferred(), _process_settings(settings):
        # Before any variable is made, for which workers with other models would wait in vain.
        facts = {
            **stored_flags.common(settings),
            "the data": train.spec.to_json(),
            "the file of --model": user_code.digest(settings.model),
        }
        run_description.require_agreement(ReplicaGroup(strategy), facts)
        with strategy.scope():
            model, origin = _model(settings, train, folder if stored else None, objects.model)
            trainer = Trainer(
                model,
                recipe.make_optimizer(settings, steps),
                task or recipe.make_task(settings, train),
                callbacks=extensions,
                model_dir=settings.model_dir,
                **options.pick(settings, TrainerConfig),
            )
        rows = {
            "Devices": f"{summary.devices(ReplicaGroup(strategy))}, {settings.precision}",
            "Train": summary.size(train, len(train_files)),
            "Valid": summary.size(valid, len(valid_files or train_files)) if valid else "none",
            "Audio": summary.audio(train.spec),
            "Lengths": summary.lengths(train),
            "Window": summary.window(train.spec),
            "Labels": summary.labels(train.spec),
            "Model": summary.model(settings.model or "", model) + origin,
            "Plan": summary.plan(settings, steps),
            "Note": summary.schedule_note(settings, stored),
        }
        if trainer.is_chief:
            print(summary.table(rows))
        trainer.fit(
            ClipSource(train, DataSettings(**options.pick(settings, DataSettings))),
            valid and ClipSource(valid),
            epochs=settings.epochs,
            steps_per_epoch=settings.steps_per_epoch,
            batch_size=settings.batch_size,
        )


def _strategy(settings: TrainSettings) -> Any:
    timeout, nccl = settings.worker_timeout, settings.nccl
    return make_strategy(cpu_replicas=settings.cpu_replicas, worker_timeout=timeout, nccl=nccl)


def _training_data(
    settings: TrainSettings,
    files: list[str],
    resumed: RunFolder | None,
    window: int | None,
    task: Task | None,
) -> tuple[Clips, Task | None]:
    """The clips, and the user's own task if there is one, for which they are then read."""
    part, own = reading.Part(settings.valid_fraction or 0), user_code.is_code(settings.task)

    def read(kind: str | None) -> Clips:
        if resumed and (spec := DataSpec.of_run(resumed)):
            return reading.follow(files, settings, spec, part, True)
        return reading.decide(
            files, dataclasses.replace(settings, task=kind), part, True, window=window
        )

    def width(clips: Clips) -> int:
        return len(clips.spec.classes.names) if clips.spec.classes else 0

    if task or not own:
        return read(task.label_kind if task else settings.task), task
    # A task needs the number of classes, which may in turn depend on the labels that it takes.
    clips = read(None)
    if kind := recipe.named_task(settings.task or "", width(clips)).label_kind:
        clips = read(kind)
    task = recipe.named_task(settings.task or "", width(clips))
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
        keras.utils.set_random_seed(settings.seed)
        with model_loading.precision(half if half == "float32" else f"mixed_{half}"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        eager._seed, eager._rng = tensorflow
        for name, value in in_keras.items():
            global_state.set_global_attribute(name, value)


def _model(
    settings: TrainSettings, train: Clips, resumed: RunFolder | None, function: Any
) -> tuple[keras.Model, str]:
    """The model, and a few words on where its weights are from."""
    built_in, classes = settings.model in BUILT_IN_MODELS, train.spec.classes
    assert classes and train.labels
    if resumed and built_in:  # The function may have changed since; the run's config has not.
        return model_loading.rebuild(resumed), ""
    model = model_building.build(settings, train.spec, function)
    model_building.check_rate(model, train.spec)
    if resumed:
        model_building.warn_if_edited(settings, resumed, model)
        return model, ""
    if built_in and not classes.exclusive:
        model_building.start_at_priors(model, train.labels)
    if not settings.init_from:
        return model, ""
    whole = init_from.take_over(model, RunFolder(settings.init_from), classes.names)
    return model, f", from {settings.init_from}" + ", with a new last layer" * (not whole)


def _callbacks(settings: TrainSettings) -> list[Callback]:
    chosen: list[Callback] = [callbacks.TensorBoard()] if settings.tensorboard else []
    if settings.schedule == "plateau":
        chosen.append(
            callbacks.ReduceOnPlateau(factor=settings.decay_factor, patience=settings.decay_epochs)
        )
    if settings.profile_steps:
        chosen.append(callbacks.Profiler(settings.profile_steps[0], settings.profile_steps[-1]))
    if settings.wants_mlflow:
        # The tracker retries by itself, and MLflow's own retries would hide an outage for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        params = stored_flags.as_text(stored_flags.public(settings))
        chosen.append(
            callbacks.MLflow(
                settings.mlflow_uri, experiment=settings.mlflow_experiment, params=params
            )
        )
    return chosen + [user_code.call("callbacks", name) for name in settings.callbacks]
