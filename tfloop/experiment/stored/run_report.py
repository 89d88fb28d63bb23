"""A run's thresholds and its report, as both `train` and `evaluate` make them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfloop.analysis.evaluation import Evaluation
from tfloop.errors import RunError, log
from tfloop.experiment.stored import stored_flags
from tfloop.report import page
from tfloop.run_dir import history, time_use
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import files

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

    def store(self, folder: RunFolder, step: int) -> None:
        """As those of the weights of `step`."""
        content = {"step": step, "thresholds": self.values.tolist(), "tuned_on": self.tuned_on}
        try:
            with folder.publishing(folder.thresholds):
                files.write_json(folder.thresholds, content)
        except RunError:
            log.warning(f"Cannot store the thresholds in {folder.place}.")


def settings_of(folder: RunFolder) -> dict[str, Any]:
    """The flags of a run or, if a Trainer made it, that one's options."""
    if flags := stored_flags.read(folder):
        return stored_flags.public(flags)
    if options := files.read_json(folder.model).get("options"):
        return options
    checkpoint = folder.checkpoints.newest()
    return checkpoint.header["fixed"] if checkpoint else {}


def page_of(
    folder: RunFolder, assessment: Evaluation | None, scored_on: str, best: Mapping[str, Any] | None
) -> str:
    return page.render(
        title=folder.path.resolve().name,
        records=history.read(folder.metrics),
        settings=stored_flags.as_text(settings_of(folder)),
        assessment=assessment,
        scored_on=scored_on,
        time_use=time_use.read(folder.time_use),
        best=best if best and "monitor" in best else None,
    )
