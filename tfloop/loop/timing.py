"""Timing: how long a block may be, and how fast the steps went."""

import math
import time

_BLOCK_SECONDS = 0.5


class StepsPerLoop:
    """Sizes blocks to last well under a second, so that signals are seen."""

    def __init__(self) -> None:
        self.block = 1
        self.seconds_per_step = 0.0
        self._started = self.saw_last_batch = False

    def note(self, steps: int, seconds: float, last_batch: bool = False) -> bool:
        """Returns whether the block says anything about speed.

        The first does not, as it traces and compiles; nor the first with the data's last batch,
        which is compiled again for its size.
        """
        recompiles = last_batch and not self.saw_last_batch
        if steps and not (recompiles and self._started):
            self.seconds_per_step = seconds / steps
            # Grow by stages: the first batches come from a full prefetch buffer.
            fitting = int(_BLOCK_SECONDS / max(self.seconds_per_step, 1e-6))
            self.block = max(1, min(fitting, 8 * self.block))
        warm, self._started = self._started and not recompiles, True
        self.saw_last_batch |= last_batch
        return warm


class Speed:
    """Speed over a stretch of training: a log interval, or an epoch."""

    def __init__(self, figures: dict[str, float] | None = None) -> None:
        self.started = time.monotonic()
        self._base = figures or {}
        self.steps, self._timed_steps, self._seconds, self._waited = 0, 0, 0.0, 0.0
        self._cold = (1, 0.0, 0.0)

    def note(self, steps: int, seconds: float, waited: float, warm: bool) -> None:
        self.steps += steps
        if warm:
            self._timed_steps += steps
            self._seconds += seconds
            self._waited += waited
        elif steps:
            self._cold = (steps, seconds, waited)

    def timings(self, figures: dict[str, float]) -> dict[str, float]:
        """The timings of a record whose running figures are `figures`."""
        timed = (self._timed_steps, self._seconds, self._waited)
        steps, seconds, waited = timed if self._timed_steps else self._cold
        rate = steps / seconds if seconds else 0.0
        timings = {"ms_per_step": 1e3 * seconds / steps, "steps_per_second": rate}
        for count in ("examples", "tokens"):
            if count in figures:
                per_step = (figures[count] - self._base.get(count, 0)) / max(self.steps, 1)
                timings[f"{count}_per_second"] = per_step * rate
        if math.isnan(waited):  # It cannot be measured under op determinism.
            return timings
        return {**timings, "input_wait": min(waited / seconds, 1.0) if seconds else 0.0}
