"""The one way to extend a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from tfloop.run_dir.position import Progress


class TrainerView(Protocol):
    """What tfloop's own callbacks use of the `Trainer` that they are given."""

    model: Any
    optimizer: Any
    config: Any
    progress: Progress
    status: str

    @property
    def is_chief(self) -> bool: ...
    @property
    def model_dir(self) -> Path | None: ...
    def stop(self) -> None: ...


class Callback:
    """Hooks that run on the host, between compiled blocks of steps, on every worker.

    Override those that you need. Check `trainer.is_chief` before printing or writing.
    `trainer.stop()` ends the run on all workers.

    Attributes:
        reads_files: Whether the hooks read the run's folder, and so must wait until what is being
            saved in the background is on the disk. By default that is assumed of a callback with
            `on_record` or `on_validation`. Set it to False in one that only logs.
    """

    reads_files: bool | None = None

    def on_start(self, trainer: TrainerView) -> None:
        """Called when `fit` begins, after a checkpoint was restored."""

    def on_validation(self, trainer: TrainerView) -> Mapping[str, float] | None:
        """Called at each validation, while `trainer.model` holds the weights being validated.

        Returns:
            More figures, or None. They get the prefix `val_`, and can be monitored.
        """
        return None

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        """Called with each row of `metrics.jsonl`, with or without a `model_dir`."""

    def on_end(self, trainer: TrainerView) -> None:
        """Called when `fit` ends, in any way; `trainer.status` says how."""

    def get_state(self) -> Any:
        """What this callback needs in order to continue, as JSON. It goes into checkpoints."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` returned."""

    def state_key(self) -> str:
        """The name under which checkpoints keep that state."""
        return type(self).__name__

    def before_epoch(self, trainer: TrainerView) -> None:
        """Called before an epoch's first step."""

    def before_steps(self, trainer: TrainerView) -> int | None:
        """Called before each block of steps. Returns the most that it may take, or None."""
        return None
