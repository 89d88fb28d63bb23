"""The base class of callbacks, through which users extend a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tfloop.run_dir.position import Progress

if TYPE_CHECKING:
    import keras


class TrainerView(Protocol):
    """The parts of a `Trainer` that tfloop's own callbacks use. `Trainer` describes them."""

    model: "keras.Model"
    optimizer: "keras.optimizers.Optimizer"
    config: Any  # A `TrainerConfig`, which this layer may not import.
    progress: Progress
    status: str

    @property
    def is_chief(self) -> bool: ...
    @property
    def model_dir(self) -> Path | None: ...
    def stop(self) -> None: ...


class Callback:
    """The base class for code that is called at certain points of a run.

    Override the hooks that you need. They run on the host, between compiled blocks of steps, on
    every worker. So check `trainer.is_chief` before printing or writing. `trainer.stop()` ends the
    run on all workers.

    Attributes:
        reads_files: Whether the hooks read the run's folder, and so must wait until what is being
            saved in the background is on the disk. By default that is assumed of a callback with
            `on_record` or `on_validation`. Set it to False in one that only logs.
    """

    reads_files: bool | None = None

    def on_start(self, trainer: TrainerView) -> None:
        """Is called when `fit` begins, after any checkpoint has been restored.

        Args:
            trainer: The `Trainer` of the run.
        """

    def before_epoch(self, trainer: TrainerView) -> None:
        """Is called before an epoch's first step.

        Args:
            trainer: The `Trainer` of the run.
        """

    def before_steps(self, trainer: TrainerView) -> int | None:
        """Is called before each block of steps.

        Args:
            trainer: The `Trainer` of the run.

        Returns:
            The most steps that the block may take, or None to set no limit.
        """
        return None

    def on_validation(self, trainer: TrainerView) -> Mapping[str, float] | None:
        """Is called at each validation, while `trainer.model` holds the weights being validated.

        Args:
            trainer: The `Trainer` of the run.

        Returns:
            Additional metrics by name, or None. They get the prefix `val_`, and can be monitored.
        """
        return None

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        """Is called for each row of `metrics.jsonl`, even if there is no `model_dir` to hold it.

        Args:
            trainer: The `Trainer` of the run.
            record: The row. It has the `step`, the `epoch`, the metrics, and an `event` that is
                "train" at a log interval, "valid" at a validation, or "epoch" at an epoch's end.
        """

    def on_end(self, trainer: TrainerView) -> None:
        """Is called when `fit` ends, in whatever way.

        Args:
            trainer: The `Trainer` of the run. Its `status` is "finished", "interrupted" or
                "failed".
        """

    def get_state(self) -> Any:
        """Returns what this callback needs in order to resume, as a JSON-serializable value."""
        return None

    def set_state(self, state: Any) -> None:
        """Restores this callback's state when a run resumes.

        Args:
            state: What `get_state` returned when the checkpoint was saved.
        """

    def state_key(self) -> str:
        """Returns the name under which checkpoints keep the state, by default the class's name."""
        return type(self).__name__
