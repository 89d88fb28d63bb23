"""A run's thresholds and its report, as both `train` and `evaluate` make them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfloop.data.clips import Clips
from tfloop.errors import RunError, log
from tfloop.experiment import stored_flags
from tfloop.experiment.flags import TrainSettings
from tfloop.report import page, thresholds
from tfloop.report.assessment import Assessment
from tfloop.report.scored import Scored
from tfloop.run import files, history
from tfloop.run.folder import RunFolder

TUNED_HERE = ", on which the thresholds were tuned"


@dataclasses.dataclass(frozen=True)
class Thresholds:
    values: np.ndarray
    tuned_on: str  # The fingerprint of the clips.

    @classmethod
    def stored(cls, folder: RunFolder, step: int) -> "Thresholds | None":
        """The run's, if they were tuned for the weights of `step`."""
        stored = files.read_json(folder.thresholds) if folder.thresholds.exists() else {}
        if stored.get("step") != step:
            return None
        return cls(np.array(stored["thresholds"]), stored["tuned_on"])

    @classmethod
    def tune(cls, clips: Clips, scored: Scored) -> "Thresholds":
        return cls(thresholds.tune(scored), clips.fingerprint())

    def store(self, folder: RunFolder, step: int) -> None:
        """As those of the weights of `step`."""
        content = {"step": step, "thresholds": self.values.tolist(), "tuned_on": self.tuned_on}
        try:
            files.write_json(folder.thresholds, content)
        except RunError:
            log.warning(f"Cannot store the thresholds in {folder.path}.")


def report(
    folder: RunFolder,
    settings: TrainSettings | None,
    assessment: Assessment | None,
    scored_on: str,
    best: Mapping[str, Any] | None,
) -> str:
    return page.render(
        title=folder.path.resolve().name,
        records=history.read(folder.metrics),
        settings=stored_flags.shareable(settings) if settings else {},
        assessment=assessment,
        scored_on=scored_on,
        best=best,
    )
