"""The train command's run: from settings and files to a Trainer."""

import dataclasses
import os
from typing import Any

import keras

from tfloop import callbacks, options
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.cluster.strategy import make_strategy
from tfloop.data import reading
from tfloop.data.clips import Clips
from tfloop.data.data_flags import DataSettings
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError
from tfloop.experiment import (
    init_from,
    model_building,
    model_loading,
    recipe,
    scoring,
    stored_flags,
    summary,
)
from tfloop.experiment.finishing import RunFiles
from tfloop.experiment.flags import BUILT_IN_MODELS, TrainSettings
from tfloop.loop import run_description
from tfloop.loop.config import TrainerConfig
from tfloop.loop.trainer import Trainer
from tfloop.run.folder import RunFolder
from tfloop.tracking.callback import Callback


def run(
    settings: TrainSettings,
    stored: TrainSettings | None,
    train_files: list[str],
    valid_files: list[str],
    data_stamp: str,
) -> None:
    """`stored` are the settings of the run that is being continued, if any."""
    folder = RunFolder(settings.model_dir)
    part, window = reading.Part(settings.valid_fraction or 0), None
    if settings.init_from and not stored:
        settings, window = init_from.like_earlier_run(settings, train_files)
    if stored:
        train = reading.follow(
            train_files, settings, scoring.spec_of(folder, resuming=True), part, True
        )
    else:
        train = reading.decide(train_files, settings, part, True, window=window)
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
    extensions = [RunFiles(settings, valid, data_stamp), *_callbacks(settings)]
    strategy = make_strategy(
        cpu_replicas=settings.cpu_replicas,
        worker_timeout=settings.worker_timeout,
        nccl=settings.nccl,
    )
    # From here on the other workers count on this one, so a signal waits for the loop.
    with signals.deferred():
        # Before any variable is made, for which workers with other models would wait in vain.
        facts = {
            **stored_flags.common(settings),
            "the data": train.spec.to_json(),
            "the file of --model": model_building.source_digest(settings),
        }
        run_description.require_agreement(ReplicaGroup(strategy), facts)
        keras.utils.set_random_seed(settings.seed)
        half = settings.precision.removeprefix("mixed_")
        keras.mixed_precision.set_global_policy(half if half == "float32" else f"mixed_{half}")
        with strategy.scope():
            model, origin = _model(settings, train, folder if stored else None)
            trainer = Trainer(
                model,
                recipe.make_optimizer(settings, steps),
                _task(settings, train),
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


def _model(
    settings: TrainSettings, train: Clips, resumed: RunFolder | None
) -> tuple[keras.Model, str]:
    """The model, and a few words on where its weights are from."""
    built_in, classes = settings.model in BUILT_IN_MODELS, train.spec.classes
    assert classes and train.labels
    if resumed and built_in:  # The function may have changed since; the run's config has not.
        return model_loading.rebuild(resumed), ""
    model = model_building.build(settings, train.spec)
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


def _task(settings: TrainSettings, train: Clips) -> Any:
    assert train.labels and train.spec.classes
    return recipe.make_task(
        train.spec,
        from_logits=settings.from_logits,
        label_smoothing=settings.label_smoothing,
        class_weights=recipe.class_weights(
            settings.class_weights, train.spec.classes, train.labels
        ),
        auc_capacity=settings.auc_capacity,
    )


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
        params = stored_flags.shareable(settings)
        chosen.append(
            callbacks.MLflow(
                settings.mlflow_uri, experiment=settings.mlflow_experiment, params=params
            )
        )
    return chosen
