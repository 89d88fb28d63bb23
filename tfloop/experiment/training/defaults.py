"""The settings that follow from the data, and the task and optimizer that settings describe."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from tfloop import schedules, tasks
from tfloop.data.clips.clips import Clips
from tfloop.data.labels.classes import Classes
from tfloop.data.labels.labels import Labels
from tfloop.errors import InputError
from tfloop.experiment import user_code
from tfloop.experiment.settings import BUILT_IN_MODELS, TrainSettings
from tfloop.tasks import Task

# A small set needs this many steps, whatever that is in epochs.
_LEAST_STEPS, _LEAST_EPOCHS = 1200, 20
_WORD_SECONDS = 2
# For optimizers whose steps are of another size than Adam's.
_RATES = {"sgd": 0.05, "adagrad": 0.05, "ftrl": 0.05, "adadelta": 1.0, "lion": 3e-4}
_THAWED_STEPS, _THAWED_EPOCHS = 300, 5


def resolved(settings: TrainSettings, clips: Clips, most_rows: int | None = None) -> TrainSettings:
    """With a value for all that was left open. None depends on the number of devices.

    `most_rows` is how many windows a backbone takes at once.
    """
    spec, size = clips.spec, len(clips)
    schema, classes = spec.schema, spec.classes
    assert classes
    long = bool(schema.rate and spec.window > _WORD_SECONDS * schema.rate)
    # A Trainer's run does not name its model, and cannot have had scene.
    cnn = "scene" if long and not settings.init_from else "small"
    usual = "attention" if schema.kind == "embeddings" else cnn
    model = settings.model or ("linear" if settings.backbone else usual)
    built_in, waveform = model in BUILT_IN_MODELS, schema.kind == "waveform"
    batch = 32 if size < 5_000 else 64 if size < 15_000 else 128
    if most_rows and not settings.cache_embeddings:
        batch = min(batch, max(most_rows, 8))
    settings = dataclasses.replace(settings, batch_size=settings.batch_size or batch)
    steps = steps_per_epoch(settings, size)
    least = _LEAST_STEPS * (3 if long and model in ("small", "scene") else 1)
    epochs = max(_LEAST_EPOCHS, math.ceil(least / steps))
    if settings.freeze_epochs is not None:
        epochs = settings.freeze_epochs + max(_THAWED_EPOCHS, math.ceil(_THAWED_STEPS / steps))
    epochs = settings.epochs or epochs
    rate = {"small": 3e-3, "scene": 3e-3, "attention": 2e-3}.get(model, 1e-3)
    mixup, gain_db = 0.4 if model == "attention" or size < 2_000 else 0.2, 6.0 * waveform
    if classes.regression:  # Either may change what is measured.
        mixup = gain_db = 0.0
    if settings.backbone:
        mixup, gain_db = 0.0, gain_db * (settings.freeze_epochs is not None)
    defaults = {
        "model": model,
        "epochs": epochs,
        "learning_rate": _RATES.get(settings.optimizer, rate),
        "weight_decay": 0.05 if settings.optimizer == "adamw" else 0.0,
        "warmup_steps": epochs * steps // 20 if settings.schedule == "cosine" else None,
        "mixup": mixup * built_in,
        "gain_db": gain_db * built_in,
        "monitor": "val_loss"
        if classes.exclusive or classes.regression or user_code.is_code(settings.task)
        else "val_auc_pr",
        "window_seconds": spec.window / schema.rate if schema.rate else None,
        **spec.as_flags(),
    }
    return dataclasses.replace(
        settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None}
    )


def steps_per_epoch(settings: TrainSettings, size: int) -> int:
    batches = math.ceil(size / (settings.batch_size or 1))
    return settings.steps_per_epoch or math.ceil(batches / settings.accum_steps)


def make_task(settings: TrainSettings, train: Clips) -> Task:
    """The built-in task for the data."""
    classes = train.spec.classes
    assert classes and train.labels
    unknown = math.nan if classes.ignore_label or classes.mask_key else None
    if classes.regression:
        if settings.class_weights or settings.label_smoothing or not settings.from_logits:
            raise InputError(
                "--class_weights, --label_smoothing and --from_logits are not for a regression."
            )
        return tasks.Regression(len(classes.names), ignore_label=unknown)
    return tasks.for_labels(
        classes.task,
        len(classes.names),
        from_logits=settings.from_logits,
        label_smoothing=settings.label_smoothing,
        class_weights=class_weights(settings.class_weights, classes, train.labels),
        auc_capacity=settings.auc_capacity,
        ignore_label=unknown,
    )


def named_task(name: str, classes: int) -> Task:
    """The task that `--task` names."""
    if not isinstance(task := user_code.call("task", name, classes), Task):
        raise InputError(f"--task: {name} must return a tfloop.Task, not {task!r}.")
    return task


def class_weights(given: tuple[str, ...], kind: Classes, labels: Labels) -> list[float] | None:
    """The weights that the flag describes, in the form that the task takes."""
    if not given:
        return None
    (clips, classes), positives = labels.shape, np.maximum(labels.per_class(), 1)
    if given == ("balanced",):
        negatives = np.maximum(labels.known_per_class() - positives, 0)
        weights = clips / classes / positives if kind.exclusive else negatives / positives
    else:
        try:
            weights = np.array([float(text) for text in given])
        except ValueError:
            raise InputError(f"--class_weights takes numbers or 'balanced', not {given}.") from None
    if len(weights) == 1:
        return [1.0, float(weights[0])] if kind.binary else [float(weights[0])] * classes
    return weights.tolist()


def make_optimizer(settings: Any, steps: int) -> keras.optimizers.Optimizer:
    """`settings` are resolved, and an epoch has `steps` steps."""
    rate, total = settings.learning_rate, settings.epochs * steps
    if settings.schedule == "cosine":
        rate = schedules.cosine(rate, total, settings.warmup_steps)
    elif settings.schedule == "one_cycle":
        rate = schedules.one_cycle(rate, total)
    elif settings.schedule == "step":
        rate = schedules.step_decay(rate, settings.decay_epochs * steps, settings.decay_factor)
    if settings.schedule == "cyclic":
        low = rate / 10 if settings.min_learning_rate is None else settings.min_learning_rate
        rate = schedules.cyclic(low, rate, max(settings.cycle_epochs * steps, 2))
    elif settings.min_learning_rate and callable(rate):
        rate = schedules.AtLeast(rate, settings.min_learning_rate)
    return optimizer_at(settings, rate)


def optimizer_at(settings: Any, rate: Any) -> keras.optimizers.Optimizer:
    """The optimizer that resolved settings describe, with a rate or a schedule."""
    name, decay = settings.optimizer.replace("_", ""), settings.weight_decay or None
    if name == "sgd":
        return keras.optimizers.SGD(rate, momentum=settings.momentum, weight_decay=decay)
    kinds = {k.lower(): v for k, v in vars(keras.optimizers).items() if isinstance(v, type)}
    if name not in kinds:
        raise InputError(f"Keras {keras.__version__} has no optimizer {name}. Upgrade Keras.")
    optimizer = kinds["adam" if name == "adamw" and not decay else name](rate, weight_decay=decay)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return optimizer
