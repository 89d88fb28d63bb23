"""Calls the callbacks of one `fit`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfloop.cluster.exchange import Exchange
from tfloop.loop.monitor import validation_name
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.keras_adapter import KerasAdapter

_HOOKS = ("before_epoch", "before_steps", "on_validation", "on_record")


class Hooks:
    """Calls a hook of every callback in turn.

    Files are written in the background. So before a hook that may read the run's files, all
    workers wait for the disk. They settle here which hooks those are, so all must make this object.

    Args:
        trainer: What the callbacks are given.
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
        read_here = [any(_runs_users_code(reader, hook) for reader in readers) for hook in _HOOKS]
        read_on_any_worker = exchange.largest(read_here)
        self._must_wait = dict(zip(_HOOKS, read_on_any_worker))

    @property
    def may_change_weights(self) -> bool:
        """Whether a user's code runs between a validation and the checkpoint that follows it."""
        return any(map(_follows_validation, self._callbacks))

    def before_epoch(self) -> None:
        """Tells the callbacks that an epoch begins."""
        self._wait_before("before_epoch")
        for callback in self._callbacks:
            callback.before_epoch(self._trainer)

    def before_steps(self) -> list[int]:
        """Tells the callbacks that a block begins, and returns any limits they set on its steps."""
        self._wait_before("before_steps")
        limits = [callback.before_steps(self._trainer) for callback in self._callbacks]
        return [limit for limit in limits if limit]

    def on_validation(self) -> dict[str, float]:
        """Returns the callbacks' own validation metrics, each with the prefix `val_`."""
        self._wait_before("on_validation")
        metrics = {}
        for callback in self._callbacks:
            returned = callback.on_validation(self._trainer) or {}
            for name, value in returned.items():
                metrics[validation_name(name)] = float(value)
        return metrics

    def on_record(self, record: Mapping[str, Any]) -> None:
        """Gives each callback its own copy of a row of the history."""
        self._wait_before("on_record")
        for callback in self._callbacks:
            callback.on_record(self._trainer, dict(record))

    def _wait_before(self, hook: str) -> None:
        if self._must_wait[hook]:
            self._wait_for_disk()


def _reads_files(callback: Callback) -> bool:
    """Tells whether a callback says that it reads the run's files, or else is likely to."""
    if callback.reads_files is not None:
        return callback.reads_files
    # A Keras callback has no `trainer.model_dir`, which would wait for the disk by itself.
    if isinstance(callback, KerasAdapter) and callback.runs_users_code("before_epoch"):
        return True
    return _follows_validation(callback)


def _follows_validation(callback: Callback) -> bool:
    """Tells whether a callback runs a user's code between a validation and its checkpoint."""
    return _runs_users_code(callback, "on_validation") or _runs_users_code(callback, "on_record")


def _runs_users_code(callback: Callback, hook: str) -> bool:
    """Tells whether the callback's method named `hook` comes from outside tfloop."""
    if isinstance(callback, KerasAdapter):
        return callback.runs_users_code(hook)
    method = getattr(callback, hook)
    module = getattr(method, "__module__", None) or ""
    return not module.startswith("tfloop.")
