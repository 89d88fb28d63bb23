"""The host's part of a run's state, and the settings of the loop."""

import dataclasses
from typing import Any

from tfloop.data.feeds import Position
from tfloop.errors import InputError


@dataclasses.dataclass
class Progress:
    """Where a run stands. It goes into checkpoints as JSON."""

    step: int = 0
    epoch: int = 1  # The one under way, or the next.
    epoch_steps: int = 0
    epoch_batches: int = 0
    batches: int = 0
    rows: int = 0  # Of metrics.jsonl.
    logged_step: int = 0
    validated_step: int = 0
    validation: dict[str, float] = dataclasses.field(default_factory=dict)  # The newest figures.
    best: dict[str, Any] | None = None
    stale: int = 0  # Validations since the best.
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.epoch_batches, self.batches)

    def advance(self, steps: int, batches: int) -> None:
        self.step += steps
        self.epoch_steps += steps
        self.batches += batches
        self.epoch_batches += batches

    def next_epoch(self) -> None:
        self.epoch, self.epoch_steps, self.epoch_batches = self.epoch + 1, 0, 0


@dataclasses.dataclass(frozen=True)
class Options:
    """`Trainer`'s keywords, which its docstring describes."""

    log_interval: int
    clip_norm: float | None
    accum_steps: int
    ema_decay: float | None
    jit_compile: bool | None
    valid_interval: int | None
    checkpoint_interval: int | None
    checkpoint_minutes: float | None
    keep_checkpoints: int
    keep_every_epochs: int | None
    patience: int | None
    seed: int | None
    replica_invariant: bool

    def __post_init__(self) -> None:
        for name in (
            *("log_interval", "accum_steps", "valid_interval", "checkpoint_interval"),
            *("keep_checkpoints", "keep_every_epochs"),
        ):
            require_count(name, getattr(self, name))
        for name in ("patience", "seed"):
            require_count(name, getattr(self, name), least=0)
        for name in ("clip_norm", "checkpoint_minutes"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}.")
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise InputError(f"ema_decay must lie between 0 and 1, not {self.ema_decay}.")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if value is not None and (not hasattr(value, "__index__") or value < least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
