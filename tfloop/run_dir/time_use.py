"""time.json: where the time of a run went."""

import dataclasses
from pathlib import Path

from tfloop.errors import InputError
from tfloop.storage import stored_files

# Each activity's key in the file, and its name for display.
ACTIVITIES = {
    "startup": "start-up",
    "steps": "steps",
    "input": "input",
    "validation": "validation",
    "saving": "saving",
    "waiting": "waiting for other workers",
    "other": "logs and callbacks",
}


@dataclasses.dataclass(frozen=True)
class TimeUse:
    """How one job, or all jobs of a run together, spent their time.

    Attributes:
        seconds: The seconds of each of `ACTIVITIES`, as a mean over the workers.
        straggler: A sentence about the worker that slows the others down, or None if none does.
    """

    seconds: dict[str, float]
    straggler: str | None = None

    @property
    def total(self) -> float:
        """The seconds of all activities together."""
        return sum(self.seconds.values())

    def shares(self) -> dict[str, float]:
        """Returns each activity's fraction of the total time, by its display name."""
        total = self.total or 1  # If no time has passed, all shares are 0.
        return {title: self.seconds.get(name, 0) / total for name, title in ACTIVITIES.items()}


def read(path: Path) -> TimeUse | None:
    """Returns the timings in time.json, or None if it is missing or damaged."""
    try:
        stored = stored_files.read_json(path)
        return TimeUse(stored["seconds"], stored["straggler"])
    except (InputError, KeyError):
        return None


def add(path: Path, job: TimeUse) -> None:
    """Adds a job's seconds to those in time.json, and replaces its note on the slowest worker."""
    earlier = read(path) or TimeUse(seconds={})
    seconds = {name: job.seconds[name] + earlier.seconds.get(name, 0) for name in ACTIVITIES}
    stored_files.write_json(path, {"seconds": seconds, "straggler": job.straggler})
