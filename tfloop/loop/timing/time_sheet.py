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

# A worker is reported as a straggler if the others wait longer than it does by at least this share
# of the time after start-up, and by at least this many seconds.
_STRAGGLER_SHARE = 0.1
_STRAGGLER_SECONDS = 0.5


class _WorkerTimes(NamedTuple):
    """One worker's measured times, as they are sent to the chief.

    Attributes:
        host: The name of its machine.
        seconds: Its seconds by activity.
        reducing: The seconds of its steps that were spent in the all-reduce of the gradients.
    """

    host: str
    seconds: dict[str, float]
    reducing: float


class TimeSheet:
    """Attributes each second of a worker's job to an activity, such as steps, input or saving.

    The activities are the keys of `ACTIVITIES`. A job begins in "startup".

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
        """Adds the time since the last switch to the current activity, and begins `activity`."""
        now = time.monotonic()
        self._seconds[self._activity] += now - self._since
        if self._activity != "startup":
            waited = self._exchange.seconds - self._exchange_seconds
            self._move(waited, source=self._activity, target="waiting")
        self._activity = activity
        self._since = now
        self._exchange_seconds = self._exchange.seconds

    @contextlib.contextmanager
    def during(self, activity: str) -> Iterator[None]:
        """Attributes the time spent inside the `with` block to `activity`."""
        outer = self._activity
        self.switch_to(activity)
        try:
            yield
        finally:
            self.switch_to(outer)

    def note_block(self, input_seconds: float, reducing_seconds: float) -> None:
        """Records how long a block of steps waited for input, and spent in the all-reduce.

        Nothing is recorded if `input_seconds` is NaN, as it is under op determinism.
        """
        if not math.isnan(input_seconds):
            self._move(input_seconds, source="steps", target="input")
            self._reducing += reducing_seconds

    def note_compilation(self, seconds: float) -> None:
        """Moves the time of a block that was traced or compiled from the steps to the start-up."""
        self._move(seconds, source="steps", target="startup")

    def close(self) -> TimeUse | None:
        """Gathers all workers' times on the chief. Every worker must call it.

        On the chief, it returns the seconds of each activity, averaged over the workers, with a
        message if one worker holds the others back. On the other workers it returns None.
        """
        self.switch_to(self._activity)  # Adds the time since the last switch.
        own_times = _WorkerTimes(socket.gethostname(), self._seconds, self._reducing)
        workers = [_WorkerTimes(*values) for values in self._exchange.json_to_chief(own_times)]
        if not workers:  # Only the chief receives them.
            return None
        _move_waits_out_of_steps(workers)
        means = {activity: _mean_seconds(workers, activity) for activity in ACTIVITIES}
        return TimeUse(means, _describe_straggler(workers))

    def _move(self, seconds: float, *, source: str, target: str) -> None:
        self._seconds[source] -= seconds
        self._seconds[target] += seconds


def _move_waits_out_of_steps(workers: list[_WorkerTimes]) -> None:
    """Moves each worker's wait for the others' gradients from "steps" to "waiting", in place.

    The worker that reaches an all-reduce last waits for nobody, so its time there is the cost of
    the all-reduce itself. What another worker spends beyond that is waiting. But a model with
    synchronized layers waits inside those, where nothing is timed. So a worker is also taken to
    have waited at least as long as another's wait for input exceeded its own.
    """
    least_reducing = min(worker.reducing for worker in workers)
    most_input = max(worker.seconds["input"] for worker in workers)
    for worker in workers:
        waited_in_sums = worker.reducing - least_reducing
        waited_for_others_input = most_input - worker.seconds["input"]
        waited = min(max(waited_in_sums, waited_for_others_input), worker.seconds["steps"])
        worker.seconds["steps"] -= waited
        worker.seconds["waiting"] += waited


def _describe_straggler(workers: list[_WorkerTimes]) -> str | None:
    """Returns a message on the worker that waited least, if the others waited much longer."""
    if len(workers) == 1:
        return None
    number = min(range(len(workers)), key=lambda index: workers[index].seconds["waiting"])
    slowest = workers[number]
    others = [worker for worker in workers if worker is not slowest]

    def excess(activity: str) -> float:
        return slowest.seconds[activity] - _mean_seconds(others, activity)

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


def _mean_seconds(workers: list[_WorkerTimes], activity: str) -> float:
    return statistics.fmean(worker.seconds[activity] for worker in workers)
