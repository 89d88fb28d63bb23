"""Timing: how long a block may be, and how fast the steps went."""

import dataclasses
import math
import time

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.util.graphs import can_read_clock, plain_variable

_BLOCK_SECONDS = 0.5
# Blocks grow by stages, since the first batches come from a full prefetch buffer.
_MOST_GROWTH = 8


class StepsPerLoop:
    """Sizes blocks to last well under a second, so that signals are seen.

    Attributes:
        block: How many steps the next block should have.
        seconds_per_step: The pace of the last block that says anything about it.
        saw_last_batch: Whether the data's last batch, which may be smaller, has been compiled.
    """

    def __init__(self) -> None:
        self.block = 1
        self.seconds_per_step = 0.0
        self.saw_last_batch = False
        self._started = False

    def note(self, steps: int, seconds: float, last_batch: bool = False) -> bool:
        """Takes note of a block, and returns whether it says anything about speed.

        The first does not, as it traces and compiles; nor the first with the data's last batch,
        which is compiled again for its size.
        """
        recompiles = last_batch and not self.saw_last_batch
        if steps and not (recompiles and self._started):
            self.seconds_per_step = seconds / steps
            fitting = int(_BLOCK_SECONDS / max(self.seconds_per_step, 1e-6))
            self.block = max(1, min(fitting, _MOST_GROWTH * self.block))
        warm = self._started and not recompiles
        self._started = True
        self.saw_last_batch |= last_batch
        return warm


@dataclasses.dataclass
class _Stretch:
    steps: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0


class Speed:
    """The speed over a stretch of training: a log interval, or an epoch.

    Args:
        figures: The running figures at its start, unless that is the start of an epoch.
    """

    def __init__(self, figures: dict[str, float] | None = None) -> None:
        self.started = time.monotonic()
        self.steps = 0
        self._figures_at_start = figures or {}
        self._warm = _Stretch()
        self._last_cold = _Stretch(steps=1)

    def note(self, steps: int, seconds: float, input_seconds: float, warm: bool) -> None:
        """Takes note of a block. One that is not `warm` counts only if there is no other."""
        self.steps += steps
        if warm:
            self._warm.steps += steps
            self._warm.seconds += seconds
            self._warm.input_seconds += input_seconds
        elif steps:
            self._last_cold = _Stretch(steps, seconds, input_seconds)

    def timings(self, figures: dict[str, float]) -> dict[str, float]:
        """Returns the timings of a record whose running figures are `figures`."""
        timed = self._warm if self._warm.steps else self._last_cold
        rate = timed.steps / timed.seconds if timed.seconds else 0.0
        timings = {"ms_per_step": 1e3 * timed.seconds / timed.steps, "steps_per_second": rate}
        for unit in ("examples", "tokens"):
            if unit in figures:
                count = figures[unit] - self._figures_at_start.get(unit, 0)
                timings[f"{unit}_per_second"] = count / max(self.steps, 1) * rate
        if not math.isnan(timed.input_seconds):  # It cannot be measured under op determinism.
            share = timed.input_seconds / timed.seconds if timed.seconds else 0.0
            timings["input_wait"] = min(share, 1.0)
        return timings


class ReductionClock:
    """Measures, inside a block, how long this worker spends in summing with the other workers."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        self._runs = group.workers > 1 and can_read_clock()
        self._seconds = plain_variable(np.zeros(()), group.host)

    def timed_sum(self, replica: int, tensor: tf.Tensor) -> tf.Tensor:
        """Returns `group.all_sum(tensor)`, and times it on the first local replica."""
        if not self._runs or replica > 0:
            return self._group.all_sum(tensor)
        # Control edges carry no values, so nothing is copied from a GPU for this.
        with tf.control_dependencies([tensor]), tf.device(self._group.host):
            start = tf.timestamp()
        total = self._group.all_sum(tensor)
        with tf.control_dependencies([total]), tf.device(self._group.host):
            self._seconds.assign_add(tf.timestamp() - start, read_value=False)
        return total

    def take(self) -> tf.Tensor:
        """In a graph, after a block: returns the seconds so far, and starts again from zero."""
        seconds = self._seconds.read_value()
        self._seconds.assign(np.zeros(()))
        return seconds
