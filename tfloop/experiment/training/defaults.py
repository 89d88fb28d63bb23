"""Decides the settings that the user left open, from the training data.

No decision depends on the number of devices, so a run is the same on any hardware.
"""

import dataclasses
import math

from tfloop.data.clips.clips import Clips
from tfloop.data.settings import DataSettings
from tfloop.data.spec import DataSpec
from tfloop.data.transforms.base import Transform
from tfloop.experiment import user_code
from tfloop.experiment.settings import BUILT_IN_MODELS, TrainSettings
from tfloop.experiment.training.optimizers import OptimizerSettings, ScheduleSettings
from tfloop.experiment.training.training_data import LEAST_VALIDATION_CLIPS
from tfloop.loop.config import TrainerConfig
from tfloop.settings import options

# By default a run has at least this many steps and this many epochs.
_LEAST_STEPS = 1200
_LEAST_EPOCHS = 20
_LEAST_STEPS_IN_NOISE = 3000  # From scratch, there is then more to learn.
# A longer window holds more than one spoken word. `small` and `scene` then need more steps.
_WORD_SECONDS = 2
_STEPS_FACTOR_FOR_LONG_WINDOWS = 3
_USUAL_RATE = 1e-3
_RATE_BY_MODEL = {
    "small": 3e-3,
    "ambient": 3e-3,
    "scene": 3e-3,
    "attention": 2e-3,
    "detector": 3e-3,
}
# These optimizers take steps of another size than Adam's.
_RATE_BY_OPTIMIZER = {"sgd": 0.05, "adagrad": 0.05, "ftrl": 0.05, "adadelta": 1.0, "lion": 3e-4}
_ADAMW_WEIGHT_DECAY = 0.05
_GAIN_DB = 6.0


@dataclasses.dataclass(frozen=True)
class ResolvedSettings:
    """The settings of a run, with nothing left to decide.

    Attributes:
        model: A built-in model's name, or that of the user's code.
        epochs: The run's total.
        epoch_steps: The number of steps in an epoch.
        batch_size: The examples in a batch, over all replicas.
        optimizer: Which optimizer trains.
        schedule: How its learning rate changes.
        data: How the training clips are drawn and augmented.
        loop: The options of the `Trainer`.
        flags: All of this as flags, for flags.cfg. It also has the flags that need no decision.
        users_transforms: The user's own transforms, which follow those that `data` asks for.
    """

    model: str
    epochs: int
    epoch_steps: int
    batch_size: int
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    data: DataSettings
    loop: TrainerConfig
    flags: TrainSettings
    users_transforms: tuple[Transform, ...] = ()


def resolve(given: TrainSettings, clips: Clips, valid: Clips | None) -> ResolvedSettings:
    """Returns the settings with a default, chosen to suit the clips, for each flag left unset."""
    spec = clips.spec
    model = given.model or _default_model(given, spec)
    batch_size = given.batch_size or usual_batch_size(len(clips))
    steps = epoch_steps(given, len(clips), batch_size)
    epochs = given.epochs or _default_epochs(given, model, spec, steps)
    optimizer = _optimizer_settings(given)
    schedule = _schedule_settings(given, model, epochs, steps)
    decided = {
        "model": model,
        "batch_size": batch_size,
        "epochs": epochs,
        "learning_rate": schedule.peak,
        "weight_decay": optimizer.weight_decay,
        "mixup": _default_mixup(model, clips),
        "gain_db": _default_gain_db(model, spec),
        "monitor": _default_monitor(given, spec),
        "best_from_epoch": _default_best_from_epoch(given, model, epochs, valid),
        **spec.as_flags(),
    }
    if schedule.name == "cosine":
        decided["warmup_steps"] = schedule.warmup_steps
    if spec.schema.rate:
        decided["window_seconds"] = spec.window / spec.schema.rate
    flags = options.with_defaults(given, decided)
    return ResolvedSettings(
        model=model,
        epochs=epochs,
        epoch_steps=steps,
        batch_size=batch_size,
        optimizer=optimizer,
        schedule=schedule,
        data=DataSettings(**options.pick(flags, DataSettings)),
        loop=TrainerConfig(**options.pick(flags, TrainerConfig)),
        flags=flags,
    )


def usual_batch_size(clip_count: int) -> int:
    """Returns the default batch size for a training set of `clip_count` clips."""
    if clip_count < 5_000:
        return 32
    if clip_count < 15_000:
        return 64
    return 128


def epoch_steps(given: TrainSettings, clip_count: int, batch_size: int) -> int:
    """Returns `--steps_per_epoch` if it is given, or else the steps in one pass over the clips."""
    batches = math.ceil(clip_count / batch_size)
    return given.steps_per_epoch or math.ceil(batches / given.accum_steps)


def _default_gain_db(model: str, spec: DataSpec) -> float:
    """Returns the default range, in dB, of the random gain that augments training clips."""
    if _is_augmented(model, spec) and spec.schema.kind == "waveform":
        return _GAIN_DB
    return 0.0


def _default_mixup(model: str, clips: Clips) -> float:
    """Returns mixup's alpha, which is greater where overfitting is likelier."""
    if not _is_augmented(model, clips.spec):
        return 0.0
    if model == "attention" or len(clips) < 2_000:
        return 0.4
    return 0.2


def _is_augmented(model: str, spec: DataSpec) -> bool:
    """Tells whether augmentation is on by default, as it is for built-in models of classes.

    It is off for a regression, since it might change the quantity that the labels measure.
    """
    assert spec.classes
    return model in BUILT_IN_MODELS and spec.classes.kind.has_classes


def _default_model(given: TrainSettings, spec: DataSpec) -> str:
    if spec.schema.kind == "embeddings":
        return "attention"
    # With --init_from, `model` is unset only if a Trainer made that run, which rules out `ambient`.
    if _has_long_windows(spec) and not given.init_from:
        return "ambient"
    return "small"


def _has_long_windows(spec: DataSpec) -> bool:
    rate = spec.schema.rate
    return bool(rate and spec.window > _WORD_SECONDS * rate)


def _default_epochs(given: TrainSettings, model: str, spec: DataSpec, steps: int) -> int:
    least_steps = _LEAST_STEPS
    if model in ("small", "scene") and _has_long_windows(spec):
        least_steps *= _STEPS_FACTOR_FOR_LONG_WINDOWS
    if given.noise_files and not given.backbone:
        least_steps = max(least_steps, _LEAST_STEPS_IN_NOISE)
    return max(_LEAST_EPOCHS, math.ceil(least_steps / steps))


def _default_monitor(given: TrainSettings, spec: DataSpec) -> str:
    assert spec.classes
    if user_code.is_code(given.task):  # Its loss is the only metric that it surely has.
        return "val_loss"
    return spec.classes.kind.monitor


def _default_best_from_epoch(
    given: TrainSettings, model: str, epochs: int, valid: Clips | None
) -> int:
    """Returns the first epoch whose weights may stay the best.

    On a few validation clips an early epoch often wins by luck, though `ambient` goes on to improve
    while its learning rate falls.
    """
    has_few_clips = valid is not None and len(valid) < LEAST_VALIDATION_CLIPS
    if model == "ambient" and has_few_clips and given.schedule == "cosine" and not given.patience:
        return epochs * 3 // 4 + 1
    return 1


def _optimizer_settings(given: TrainSettings) -> OptimizerSettings:
    weight_decay = given.weight_decay
    if weight_decay is None:
        weight_decay = _ADAMW_WEIGHT_DECAY if given.optimizer == "adamw" else 0.0
    return OptimizerSettings(given.optimizer, given.momentum, weight_decay)


def _schedule_settings(
    given: TrainSettings, model: str, epochs: int, steps: int
) -> ScheduleSettings:
    """Returns the learning-rate schedule for a run of `epochs` epochs, each of `steps` steps."""
    rate_for_model = _RATE_BY_MODEL.get(model, _USUAL_RATE)
    peak = given.learning_rate or _RATE_BY_OPTIMIZER.get(given.optimizer, rate_for_model)
    floor = given.min_learning_rate
    if floor is None:
        floor = peak / 10 if given.schedule == "cyclic" else 0
    total_steps = epochs * steps
    warmup_steps = given.warmup_steps
    if warmup_steps is None:
        warmup_steps = total_steps // 20
    return ScheduleSettings(
        name=given.schedule,
        peak=peak,
        floor=floor,
        total_steps=total_steps,
        warmup_steps=warmup_steps,
        decay_steps=given.decay_epochs * steps,
        decay_factor=given.decay_factor,
        cycle_steps=max(given.cycle_epochs * steps, 2),
    )
