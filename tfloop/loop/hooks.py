"""Calls the callbacks of one `fit`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfloop.cluster.exchange import Exchange
from tfloop.loop.monitor import validation_name
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.keras_adapter import KerasAdapter

_HOOKS = ("before_epoch", "before_steps", "on_validation", "on_record")


class Hooks:
    """Calls the hooks of all callbacks, which are their methods such as `before_epoch`.

    Files are written in the background. So before a hook that may read the run's files on any
    worker, all workers wait for the writes to finish. The constructor finds those hooks with a
    collective, so every worker must construct this object.

    Args:
        trainer: The trainer, which is passed to the callbacks.
        callbacks: This worker's callbacks. Another worker may have others.
        exchange: Reaches the other workers.
        wait_for_disk: Returns once all that was saved is written. Every worker must call it.
    """

    def __init__(
        self,
        trainer: TrainerView,
        callbacks: Sequence[Callback],
        exchange: Exchange,
        wait_for_disk: Callable[[], None],
    ) -> None:
        self._trainer = trainer
        self._callbacks = callbacks
        self._wait_for_disk = wait_for_disk
        readers = [callback for callback in callbacks if _reads_files(callback)]
        # For each hook, whether it may read the run's files on this worker.
        reads_here = [any(_runs_users_code(reader, hook) for reader in readers) for hook in _HOOKS]
        # The maximum of booleans over the workers is true if any worker's is.
        reads_on_any_worker = exchange.largest(reads_here)
        self._must_wait = dict(zip(_HOOKS, reads_on_any_worker))

    @property
    def may_change_weights(self) -> bool:
        """Whether a user's code runs between a validation and the checkpoint that follows it."""
        return any(map(_runs_users_code_after_validation, self._callbacks))

    def before_epoch(self) -> None:
        """Tells the callbacks that an epoch begins."""
        self._wait_for_disk_before("before_epoch")
        for callback in self._callbacks:
            callback.before_epoch(self._trainer)

    def before_steps(self) -> list[int]:
        """Tells the callbacks that a block begins, and returns any limits they set on its steps."""
        self._wait_for_disk_before("before_steps")
        limits = [callback.before_steps(self._trainer) for callback in self._callbacks]
        return [limit for limit in limits if limit]

    def on_validation(self) -> dict[str, float]:
        """Returns the callbacks' own validation metrics, each with the prefix `val_`."""
        self._wait_for_disk_before("on_validation")
        metrics = {}
        for callback in self._callbacks:
            returned = callback.on_validation(self._trainer) or {}
            for name, value in returned.items():
                metrics[validation_name(name)] = float(value)
        return metrics

    def on_record(self, record: Mapping[str, Any]) -> None:
        """Gives each callback its own copy of a row of the history."""
        self._wait_for_disk_before("on_record")
        for callback in self._callbacks:
            callback.on_record(self._trainer, dict(record))

    def _wait_for_disk_before(self, hook: str) -> None:
        """Waits for the background writes if `hook` may read the run's files on any worker."""
        if self._must_wait[hook]:
            self._wait_for_disk()


def _reads_files(callback: Callback) -> bool:
    """Returns a callback's `reads_files` or, if that is None, a guess from its hooks."""
    if callback.reads_files is not None:
        return callback.reads_files
    # A Keras callback has no `trainer.model_dir`, which would wait for the disk by itself.
    if isinstance(callback, KerasAdapter) and callback.runs_users_code("before_epoch"):
        return True
    return _runs_users_code_after_validation(callback)


def _runs_users_code_after_validation(callback: Callback) -> bool:
    """Tells whether a callback's `on_validation` or `on_record` is a user's code.

    Both run between a validation and its checkpoint.
    """
    return _runs_users_code(callback, "on_validation") or _runs_users_code(callback, "on_record")


def _runs_users_code(callback: Callback, hook: str) -> bool:
    """Tells whether the callback's method named `hook` comes from outside tfloop."""
    if isinstance(callback, KerasAdapter):
        return callback.runs_users_code(hook)
    method = getattr(callback, hook)
    module = getattr(method, "__module__", None) or ""
    return not module.startswith("tfloop.")
