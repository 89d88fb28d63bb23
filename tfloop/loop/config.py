"""The options of the loop. Each field is a keyword of `Trainer` and a flag of `train`."""

import dataclasses
import math
from typing import Any

from tfloop.errors import InputError
from tfloop.settings import limits, options
from tfloop.settings.options import option

_BESIDES = "besides those at the ends of epochs."


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    """The options of a `Trainer`. One that is `free` may change when a run is resumed."""

    log_interval: int = option(50, "Steps between readings of the metrics.", least=1, free=True)
    clip_norm: float | None = option(None, "Clip the averaged gradient to this norm.", above=0)
    accum_steps: int = option(1, "Batches per step.", least=1, most=1_000_000)
    ema_decay: float | None = option(
        None, "Validate and keep a moving average of the weights.", above=0, below=1
    )
    jit_compile: bool | None = option(
        None, "Whether XLA compiles the step. By default a rule decides.", free=True
    )
    valid_interval: int | None = option(
        None, f"Steps between validations, {_BESIDES}", least=1, free=True
    )
    checkpoint_interval: int | None = option(
        None, f"Steps between checkpoints, {_BESIDES}", least=1, free=True
    )
    checkpoint_minutes: float | None = option(
        10.0, "The most minutes between checkpoints.", above=0, free=True
    )
    keep_checkpoints: int = option(
        3, "How many of the newest checkpoints stay.", least=1, free=True
    )
    keep_every_epochs: int | None = option(
        None, "Also keep the checkpoint of every Nth epoch.", least=1, free=True
    )
    monitor: str | None = option(
        None, "What picks the best weights: val_loss, or NAME, NAME:min or NAME:max."
    )
    best_from_epoch: int = option(
        1, "The first epoch whose weights may stay the best. Until then the newest are.", least=1
    )
    patience: int | None = option(
        None, "Stop after this many validations without a new best.", least=0, free=True
    )
    min_delta: float = option(
        0.0, "A smaller gain does not count for patience or a plateau.", least=0.0, free=True
    )
    replica_invariant: bool = option(
        False,
        "Draw dropout by example and synchronize BatchNormalization, for the same results on any "
        "number of devices.",
    )
    seed: int | None = option(
        None, "Seeds order, augmentation and dropout.", least=0, most=math.inf
    )

    def check(self) -> None:
        """Raises InputError if an option's value is outside its allowed range."""
        for name, rule in options.options_of(self).items():
            if isinstance(rule.least, int):  # An integer lower bound means an integer option.
                require_count(name, getattr(self, name), least=rule.least, most=math.inf)
        options.check(self)


def require_count(
    name: str, value: Any, least: int = 1, most: float = limits.LARGEST_INTEGER
) -> None:
    """Raises InputError unless `value`, the argument `name`, is None or an integer in a range."""
    if value is None:
        return
    is_whole = hasattr(value, "__index__")  # NumPy's integers count too.
    if not is_whole or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if value > most:
        raise InputError(f"{name} must be at most {most:,}, not {value}.")
