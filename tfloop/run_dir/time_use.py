"""time.json: where the time of a run went."""

import dataclasses
from pathlib import Path

from tfloop.errors import InputError
from tfloop.storage import stored_files

# The name of each activity in the file, and in words.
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
    """The time of one job, or of all jobs of a run.

    Attributes:
        seconds: The seconds of each of `ACTIVITIES`, as a mean over the workers.
        straggler: A sentence about the worker that holds the others back, if one does.
    """

    seconds: dict[str, float]
    straggler: str | None = None

    @property
    def total(self) -> float:
        """The seconds of all activities together."""
        return sum(self.seconds.values())

    def shares(self) -> dict[str, float]:
        """Returns each activity's share of the total, by its name in words."""
        total = self.total or 1  # If no time has passed, all shares are 0.
        return {words: self.seconds.get(name, 0) / total for name, words in ACTIVITIES.items()}


def read(path: Path) -> TimeUse | None:
    """Returns what the file holds, or None if it is absent or damaged, which harms no run."""
    try:
        stored = stored_files.read_json(path)
        return TimeUse(stored["seconds"], stored["straggler"])
    except (InputError, KeyError):
        return None


def add(path: Path, job: TimeUse) -> None:
    """Adds a job's seconds to those in the file, and replaces the straggler with this job's."""
    earlier = read(path) or TimeUse(seconds={})
    seconds = {name: job.seconds[name] + earlier.seconds.get(name, 0) for name in ACTIVITIES}
    stored_files.write_json(path, {"seconds": seconds, "straggler": job.straggler})
