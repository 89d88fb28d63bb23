"""A run of the train command, from its settings and files."""

import os

from tfloop import callbacks
from tfloop.data.tfrecords import ClipSource
from tfloop.experiment import user_code
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import stored_flags
from tfloop.experiment.training import assembly, defaults
from tfloop.experiment.training.finishing import RunFiles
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
    with assembly.assembled(settings, stored, train_files, valid_files, objects) as parts:
        settings = parts.settings
        own = RunFiles(settings, parts.valid, parts.held_out, data_stamp)
        extensions = [own, *_callbacks(settings), *objects.callbacks]
        with parts.strategy.scope():
            optimizer = defaults.make_optimizer(settings, parts.steps)
            trainer = parts.trainer(optimizer, callbacks=extensions, model_dir=settings.model_dir)
        trainer.fit(
            parts.data(parts.source),
            parts.valid and parts.data(ClipSource(parts.valid)),
            epochs=settings.epochs,
            steps_per_epoch=settings.steps_per_epoch,
            batch_size=settings.batch_size,
        )


def _callbacks(settings: TrainSettings) -> list[Callback]:
    chosen: list[Callback] = [callbacks.TensorBoard()] if settings.tensorboard else []
    if settings.schedule == "plateau":
        chosen.append(
            callbacks.ReduceOnPlateau(
                factor=settings.decay_factor,
                patience=settings.decay_epochs,
                min_rate=settings.min_learning_rate or 0,
            )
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
