"""Timing: how long a block may be, and how fast the steps went.

A block is *warm* if nothing was traced or compiled in it, so that its time tells the speed.
"""

import dataclasses
import math
import time
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.util.graphs import can_read_clock, plain_variable

_BLOCK_SECONDS = 0.5
# Blocks grow by at most this factor, since the first batches come from a full prefetch buffer.
_MOST_GROWTH = 8
# No step is taken to be quicker than this, so that nothing is divided by zero.
_LEAST_STEP_SECONDS = 1e-6


class StepsPerLoop:
    """Chooses the steps in a block so that it lasts at most about half a second.

    Stop signals are handled only between blocks, so a block must be short.

    Attributes:
        block_steps: How many steps the next block should have.
        seconds_per_step: The time per step in the last block that was used as a measurement.
        saw_last_batch: Whether the data's last batch, which may be smaller, has been compiled.
    """

    def __init__(self) -> None:
        self.block_steps = 1
        self.seconds_per_step = 0.0
        self.saw_last_batch = False
        self._started = False

    def note(self, steps: int, seconds: float, *, had_last_batch: bool = False) -> bool:
        """Sizes the next block from the `steps` and `seconds` of one that has just run.

        It returns whether that block was warm, that is, free of tracing and compilation. The first
        block is not. Nor is the first with the data's last batch, whose size may cause a new
        compilation.
        """
        is_first = not self._started
        recompiled = had_last_batch and not self.saw_last_batch
        # The first block's pace is poor evidence, but there is no other yet.
        if steps and (is_first or not recompiled):
            self.seconds_per_step = seconds / steps
            fitting = int(_BLOCK_SECONDS / max(self.seconds_per_step, _LEAST_STEP_SECONDS))
            self.block_steps = max(1, min(fitting, _MOST_GROWTH * self.block_steps))
        self._started = True
        self.saw_last_batch |= had_last_batch
        return not is_first and not recompiled


@dataclasses.dataclass
class _BlockTime:
    """The steps of one block or of several, their seconds, and those spent waiting for input."""

    steps: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0


class Speed:
    """The speed over a stretch of training: a log interval, or an epoch.

    Args:
        metrics: The running metrics at its start, unless that is the start of an epoch.

    Attributes:
        started: When the stretch began, by `time.monotonic`.
        steps: How many steps it has had.
    """

    def __init__(self, metrics: Mapping[str, float] | None = None) -> None:
        self.started = time.monotonic()
        self.steps = 0
        self._metrics_at_start = metrics or {}
        self._warm = _BlockTime()
        self._last_cold = _BlockTime(steps=1)

    def note(self, steps: int, seconds: float, input_seconds: float, *, warm: bool) -> None:
        """Adds a block's steps and time. `input_seconds` is the part spent waiting for data.

        A block that was traced or compiled is not `warm`. Its time is used only if no block was
        warm.
        """
        self.steps += steps
        if warm:
            self._warm.steps += steps
            self._warm.seconds += seconds
            self._warm.input_seconds += input_seconds
        elif steps:
            self._last_cold = _BlockTime(steps, seconds, input_seconds)

    def timings(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns the timings for a row of the history, given the running metrics at this step."""
        timed = self._warm if self._warm.steps else self._last_cold
        steps_per_second = 0.0
        input_share = 0.0
        if timed.seconds:
            steps_per_second = timed.steps / timed.seconds
            input_share = timed.input_seconds / timed.seconds

        timings = {
            "ms_per_step": 1e3 * timed.seconds / timed.steps,
            "steps_per_second": steps_per_second,
        }
        for unit in ("examples", "tokens"):
            if unit in metrics:
                count = metrics[unit] - self._metrics_at_start.get(unit, 0)
                timings[f"{unit}_per_second"] = count / max(self.steps, 1) * steps_per_second
        if not math.isnan(timed.input_seconds):  # It cannot be measured under op determinism.
            timings["input_wait"] = min(input_share, 1.0)
        return timings


class ReductionClock:
    """Measures, in the graph, how long this worker spends in the all-reduce of the gradients.

    It measures nothing, and reports zero, with only one worker or under op determinism.
    """

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        self._runs = group.workers > 1 and can_read_clock()
        self._seconds = plain_variable(np.zeros(()), group.host)

    def timed_sum(self, replica: int, tensor: tf.Tensor) -> tf.Tensor:
        """In a graph: returns `group.all_sum(tensor)`, and times it on the first local replica."""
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
