"""The train command's run: from settings and files to a Trainer, and its report."""

import dataclasses
import os
from typing import Any

import keras

from tfloop import callbacks, options
from tfloop.cluster import signals
from tfloop.cluster.strategy import make_strategy
from tfloop.data import reading
from tfloop.data.clips import Clips, RecordClips
from tfloop.data.settings import DataSettings
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, RunError, log
from tfloop.jobs import building, loading, recipe, stored_flags, summary, trained
from tfloop.jobs.settings import BUILT_IN_MODELS, TrainSettings
from tfloop.loop.trainer import Trainer
from tfloop.report import assessment, page, thresholds
from tfloop.run import files, history
from tfloop.run.folder import RunFolder
from tfloop.tracking.callback import Callback

_TRAINER_FLAGS = (
    *("model_dir", "log_interval", "clip_norm", "accum_steps", "ema_decay", "jit_compile", "seed"),
    *("valid_interval", "monitor", "patience", "checkpoint_interval", "checkpoint_minutes"),
    *("keep_checkpoints", "keep_every_epochs"),
)


def run(
    settings: TrainSettings,
    stored: TrainSettings | None,
    train_files: list[str],
    valid_files: list[str],
) -> None:
    """`stored` are the settings of the run that is being continued, if any."""
    folder = RunFolder(settings.model_dir)
    if settings.init_from and not stored:
        settings = _like_earlier_run(settings, RunFolder(settings.init_from))
    train, valid = _open(settings, folder if stored else None, train_files, valid_files)
    settings = recipe.resolved(settings, train)
    steps = recipe.steps_per_epoch(settings, len(train))
    extensions = [_RunFiles(settings, valid), *_callbacks(settings)]
    strategy = make_strategy(
        cpu_replicas=settings.cpu_replicas, worker_timeout=settings.worker_timeout
    )
    # From here on the other workers count on this one, so a signal waits for the loop.
    with signals.deferred():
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
                **{name: getattr(settings, name) for name in _TRAINER_FLAGS},
            )
        rows = {
            "Devices": f"{summary.devices(trainer._engine.team)}, {settings.precision}",
            "Train": summary.size(train, len(train_files)),
            "Valid": summary.size(valid, len(valid_files or train_files)) if valid else "none",
            "Audio": summary.audio(train.layout),
            "Lengths": summary.lengths(train),
            "Window": summary.window(train.layout),
            "Labels": summary.labels(train.layout),
            "Model": summary.model(settings.model or "", model) + origin,
            "Plan": _plan(settings, steps),
            "Note": _schedule_note(settings, stored),
        }
        trainer._display.say(summary.table(rows))
        trainer.fit(
            ClipSource(train, DataSettings(**options.pick(settings, DataSettings))),
            valid and ClipSource(valid),
            epochs=settings.epochs,
            steps_per_epoch=settings.steps_per_epoch,
            batch_size=settings.batch_size,
        )


def _like_earlier_run(settings: TrainSettings, earlier: RunFolder) -> TrainSettings:
    earlier.require_run("--init_from")
    theirs = stored_flags.read(earlier)
    names = ("model", "sample_rate", "window_seconds") if theirs else ()
    return dataclasses.replace(
        settings, **{n: getattr(settings, n) or getattr(theirs, n) for n in names}
    )


def _open(
    settings: TrainSettings,
    resumed: RunFolder | None,
    train_files: list[str],
    valid_files: list[str],
) -> tuple[RecordClips, RecordClips | None]:
    part = reading.Part(settings.valid_fraction or 0)
    if resumed:
        train = reading.follow(train_files, settings, trained.layout_of(resumed), part, True)
    else:
        train = reading.decide(train_files, settings, part, True)
    if not valid_files and not settings.valid_fraction:
        return train, None
    held_out = dataclasses.replace(part, held_out=not valid_files)
    return train, reading.follow(valid_files or train_files, settings, train.layout, held_out, True)


def _model(
    settings: TrainSettings, train: Clips, resumed: RunFolder | None
) -> tuple[keras.Model, str]:
    """The model, and a few words on where its weights are from."""
    built_in, classes = settings.model in BUILT_IN_MODELS, train.layout.classes
    assert classes and train.labels
    if resumed:  # A built-in model may have changed since; the run's own config has not.
        return loading.rebuild(resumed) if built_in else building.build(settings, train.layout), ""
    model = building.build(settings, train.layout)
    if built_in and classes.task != "multiclass":
        building.start_at_priors(model, train.labels)
    if not settings.init_from:
        return model, ""
    earlier = RunFolder(settings.init_from)
    fresh = building.take_over(model, earlier, trained.layout_of(earlier).classes == classes)
    return model, f", from {earlier.path}" + f" but for {fresh} new tensors" * bool(fresh)


def _task(settings: TrainSettings, train: Clips) -> Any:
    assert train.labels and settings.task
    return recipe.make_task(
        train.layout,
        from_logits=settings.from_logits,
        label_smoothing=settings.label_smoothing,
        class_weights=recipe.class_weights(settings.class_weights, settings.task, train.labels),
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
    if settings.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI"):
        # The tracker retries by itself, and MLflow's own retries would hide an outage for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        params = stored_flags.shareable(settings)
        chosen.append(
            callbacks.MLflow(
                settings.mlflow_uri, experiment=settings.mlflow_experiment, params=params
            )
        )
    return chosen


def _plan(settings: TrainSettings, steps: int) -> str:
    extras = {"mixup": settings.mixup, "gain": settings.gain_db and f"{settings.gain_db:g} dB"}
    return (
        f"{settings.epochs} epochs of {steps} steps, batch {settings.batch_size}, "
        f"{settings.optimizer} at {settings.learning_rate:g} ({settings.schedule})"
        + "".join(f", {name} {value}" for name, value in extras.items() if value)
    )


def _schedule_note(settings: TrainSettings, stored: TrainSettings | None) -> str:
    if not stored or stored.epochs == settings.epochs:
        return ""
    change = f"--epochs was {stored.epochs} and is now {settings.epochs}."
    if settings.schedule not in ("cosine", "one_cycle"):
        return f"{change} The {settings.schedule} learning-rate schedule does not depend on that."
    return (
        f"{change} The {settings.schedule} schedule is laid over the new total, so the learning "
        "rate jumps to its place on that curve."
    )


class _RunFiles(Callback):
    """Writes flags.cfg once the folder is claimed, and the thresholds and the report at the end."""

    def __init__(self, settings: TrainSettings, valid: Clips | None) -> None:
        self._settings, self._valid, self._folder = settings, valid, RunFolder(settings.model_dir)

    def on_start(self, trainer: Trainer) -> None:
        if trainer.is_chief:
            stored_flags.write(self._folder, self._settings)

    def on_end(self, trainer: Trainer) -> None:
        if trainer.status != "finished":
            return
        progress, folder = trainer._progress, self._folder
        if progress.history and progress.history[-1]["skipped_steps"] >= progress.step:
            trainer.status = "failed"
            raise RunError("Training diverged: no step had a finite loss and gradient.")
        judged, best = self._judge(trainer), progress.best
        if trainer.is_chief:
            html = page.render(
                title=folder.path.name,
                records=history.read(folder.metrics),
                settings=stored_flags.shareable(self._settings),
                assessment=judged,
                scored_on="the validation data, on which the thresholds were tuned",
                best=best,
            )
            files.write_text(folder.report, html)
            found = (
                f"Best {best['monitor']} {best['value']:.4f}, in epoch {best['epoch']}. "
                if best
                else ""
            )
            trainer._display.say(f"Done. {found}Report: {folder.report}")

    def _judge(self, trainer: Trainer) -> assessment.Assessment | None:
        if not self._valid:
            return None
        best, weights = self._folder.weights("best")
        with trainer._engine.state.with_weights(weights):
            scored = trained.score(trainer, self._valid, self._settings.batch_size or 1)
        if not trainer.is_chief:
            return None
        try:
            tuned = thresholds.tune(scored)
            judged = assessment.assess(scored, thresholds=tuned)
        except InputError as error:
            log.warning(f"The report leaves out the validation data: {error}")
            return None
        trained.store_thresholds(self._folder, best["step"], tuned)
        return judged
