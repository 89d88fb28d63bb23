"""Where a run stands, in steps, epochs and batches."""

import dataclasses
from typing import Any, NamedTuple


class Position(NamedTuple):
    epoch: int  # From 1.
    in_epoch: int  # Batches taken since the epoch began.
    in_run: int  # Batches taken since the run began.


@dataclasses.dataclass
class Progress:
    """The host's part of a run's state. Checkpoints store these fields by name."""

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
    stale: int = 0  # Validations since the mark.
    mark: float | None = None  # The last monitored value that was better by `min_delta`.
    # The loss's sums at the last log.
    logged_sums: list[float] = dataclasses.field(default_factory=list)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.epoch_batches, self.batches)

    def advance(self, steps: int, batches: int) -> None:
        self.step += steps
        self.epoch_steps += steps
        self.batches += batches
        self.epoch_batches += batches

    @property
    def logged_in_epoch(self) -> bool:
        """Whether the last log was in the epoch under way."""
        return self.logged_step > self.step - self.epoch_steps

    def restart_epoch(self) -> None:
        """Goes back to the first batch of the epoch under way. The steps taken stay counted."""
        self.epoch_steps = 0
        self.epoch_batches = 0

    def next_epoch(self) -> None:
        self.epoch += 1
        self.restart_epoch()
