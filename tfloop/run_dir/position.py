"""Where a run stands, in steps, epochs and batches."""

import dataclasses
from typing import Any, NamedTuple


class Position(NamedTuple):
    """A position in the training data, counted in batches, from which reading can resume.

    Attributes:
        epoch: The epoch's number, from 1.
        in_epoch: The batches taken since the epoch began.
        in_run: The batches taken since the run began.
    """

    epoch: int
    in_epoch: int
    in_run: int


@dataclasses.dataclass
class Progress:
    """The part of a run's state that the host keeps. Checkpoints store these fields by name.

    A step is one update of the weights. It takes several batches if gradients are accumulated.

    Attributes:
        step: The steps taken since the run began.
        epoch: The number of the current epoch, from 1. Between two epochs, it is the next one's.
        epoch_steps: The steps taken in that epoch.
        epoch_batches: The batches taken in that epoch.
        batches: The batches taken since the run began.
        rows: The number of rows in metrics.jsonl.
        logged_step: The step of the last log, or 0 before the first.
        validated_step: The step of the last validation, or 0 before the first.
        validation: The metrics of the last validation.
        best: The `step`, `epoch`, `monitor` and `value` of the best weights, if there are any yet.
        stale: The number of validations in a row that have not beaten `mark` by `min_delta`.
            Early stopping compares it with `patience`.
        mark: The monitored metric at its last improvement by `min_delta`, or None before any.
        logged_sums: The epoch's running totals for the mean loss, as they were at the last log.
            They are subtracted to give the loss since then.
        history: The metrics of each epoch that has ended.
    """

    step: int = 0
    epoch: int = 1
    epoch_steps: int = 0
    epoch_batches: int = 0
    batches: int = 0
    rows: int = 0
    logged_step: int = 0
    validated_step: int = 0
    validation: dict[str, float] = dataclasses.field(default_factory=dict)
    best: dict[str, Any] | None = None
    stale: int = 0
    mark: float | None = None
    logged_sums: list[float] = dataclasses.field(default_factory=list)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)

    @property
    def position(self) -> Position:
        """The position of the next batch in the training data."""
        return Position(self.epoch, in_epoch=self.epoch_batches, in_run=self.batches)

    @property
    def logged_in_epoch(self) -> bool:
        """Whether the last log was in the epoch under way."""
        steps_before_epoch = self.step - self.epoch_steps
        return self.logged_step > steps_before_epoch

    def advance(self, steps: int, batches: int) -> None:
        """Counts more steps and batches as taken, both in the run and in the epoch."""
        self.step += steps
        self.epoch_steps += steps
        self.batches += batches
        self.epoch_batches += batches

    def restart_epoch(self) -> None:
        """Goes back to the first batch of the epoch under way. The steps taken stay counted."""
        self.epoch_steps = 0
        self.epoch_batches = 0

    def next_epoch(self) -> None:
        """Goes on to the first batch of the next epoch."""
        self.epoch += 1
        self.restart_epoch()
