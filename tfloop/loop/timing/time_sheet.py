"""Keeps count of where a job's time goes, and finds a worker that holds the others back."""

import contextlib
import math
import socket
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

from tfloop.cluster.exchange import Exchange
from tfloop.run_dir.time_use import ACTIVITIES, TimeUse

# A worker is named if the others wait this share of their time longer than it does, and this long.
_STRAGGLER_SHARE = 0.1
_STRAGGLER_SECONDS = 0.5


class _WorkersTime(NamedTuple):
    """One worker's sheet, as it is sent to the chief."""

    host: str
    seconds: dict[str, float]
    reducing: float  # The part of the steps that was spent in summing gradients over the workers.


class TimeSheet:
    """One worker's seconds by activity. It begins with the start-up.

    Args:
        exchange: Reaches the other workers. Time spent in it after the start-up counts as waiting.
        began: When the job began, by `time.monotonic`.
    """

    def __init__(self, exchange: Exchange, began: float) -> None:
        self._exchange = exchange
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._reducing = 0.0
        self._activity = "startup"
        self._since = began
        self._exchange_seconds = exchange.seconds

    def switch_to(self, activity: str) -> None:
        """Books the time since the last switch, and begins another activity."""
        now = time.monotonic()
        self._seconds[self._activity] += now - self._since
        if self._activity != "startup":
            self._move(self._exchange.seconds - self._exchange_seconds, self._activity, "waiting")
        self._activity = activity
        self._since = now
        self._exchange_seconds = self._exchange.seconds

    @contextlib.contextmanager
    def during(self, activity: str) -> Iterator[None]:
        """Books the time inside to `activity`."""
        outer = self._activity
        self.switch_to(activity)
        try:
            yield
        finally:
            self.switch_to(outer)

    def note_block(self, input_seconds: float, reducing_seconds: float) -> None:
        """Columns what a block of steps waited for. Both are NaN if they could not be measured."""
        if not math.isnan(input_seconds):
            self._move(input_seconds, "steps", "input")
            self._reducing += reducing_seconds

    def note_compilation(self, seconds: float) -> None:
        """Moves the time of a block that was traced or compiled from the steps to the start-up."""
        self._move(seconds, "steps", "startup")

    def close(self) -> TimeUse | None:
        """Gives the chief the time of all workers, each of which must call this."""
        self.switch_to(self._activity)
        own = _WorkersTime(socket.gethostname(), self._seconds, self._reducing)
        workers = [_WorkersTime(*fields) for fields in self._exchange.json_to_chief(own)]
        if not workers:
            return None
        _book_waits_inside_steps(workers)
        means = {name: statistics.fmean(w.seconds[name] for w in workers) for name in ACTIVITIES}
        return TimeUse(means, _straggler(workers))

    def _move(self, seconds: float, source: str, target: str) -> None:
        self._seconds[source] -= seconds
        self._seconds[target] += seconds


def _book_waits_inside_steps(workers: list[_WorkersTime]) -> None:
    """Moves each worker's wait for the others' gradients from its steps to its waiting.

    The worker that comes last to a sum waits for nobody, so its time there is the sum's own cost.
    What another worker spends beyond that is waiting. But a model with synchronized layers waits
    inside those, where no clock runs. So a worker is also taken to have waited for as long as
    another was starved of input beyond its own.
    """
    least_reducing = min(worker.reducing for worker in workers)
    most_input = max(worker.seconds["input"] for worker in workers)
    for worker in workers:
        waited = max(worker.reducing - least_reducing, most_input - worker.seconds["input"])
        waited = min(waited, worker.seconds["steps"])
        worker.seconds["steps"] -= waited
        worker.seconds["waiting"] += waited


def _straggler(workers: list[_WorkersTime]) -> str | None:
    """Names the worker that waited least, if the others waited much longer."""
    if len(workers) == 1:
        return None
    number = min(range(len(workers)), key=lambda i: workers[i].seconds["waiting"])
    slowest = workers[number]
    others = [worker for worker in workers if worker is not slowest]

    def excess(activity: str) -> float:
        return slowest.seconds[activity] - statistics.fmean(w.seconds[activity] for w in others)

    lost = -excess("waiting")
    running = sum(slowest.seconds.values()) - slowest.seconds["startup"]
    if lost < max(_STRAGGLER_SECONDS, _STRAGGLER_SHARE * running):
        return None
    cause = max(ACTIVITIES.keys() - {"startup", "waiting"}, key=excess)
    return (
        f"Worker {number}, on {slowest.host}, holds the others back: they waited {lost:.1f} s for "
        f"it, {lost / running:.0%} of the time after start-up. It spent {excess(cause):.1f} s more "
        f"than they did on {ACTIVITIES[cause]}."
    )
