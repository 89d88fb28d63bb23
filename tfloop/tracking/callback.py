"""The one way to extend a run."""

from collections.abc import Mapping
from typing import Any


class Callback:
    """Hooks that run on the host, between compiled blocks of steps, on every worker.

    Override those that you need. Check `trainer.is_chief` before printing or writing.
    `trainer.stop()` ends the run on all workers.
    """

    def on_start(self, trainer: Any) -> None:
        """Called when `fit` begins, after a checkpoint was restored."""

    def on_validation(self, trainer: Any) -> Mapping[str, float] | None:
        """Called at each validation, while `trainer.model` holds the weights being validated.

        Returns:
            More figures, or None. They get the prefix `val_`, and can be monitored.
        """
        return None

    def on_record(self, trainer: Any, record: Mapping[str, Any]) -> None:
        """Called with each row of `metrics.jsonl`, with or without a `model_dir`."""

    def on_end(self, trainer: Any) -> None:
        """Called when `fit` ends, in any way; `trainer.status` says how."""

    def get_state(self) -> Any:
        """What this callback needs in order to continue, as JSON. It goes into checkpoints."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` returned."""

    def _state_name(self) -> str:
        return type(self).__name__

    def _before_epoch(self, trainer: Any) -> None:
        """For Keras's callbacks, which must hear of an epoch only if it does take place."""

    def _before_block(self, trainer: Any) -> int | None:
        """For the profiler. Returns the most steps that the next block may take, if it cares."""
        return None
