"""Calls the callbacks of one `fit`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tfloop.cluster.exchange import Exchange
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.keras_adapter import KerasAdapter

_HOOKS = ("before_epoch", "before_steps", "on_validation", "on_record")


class Hooks:
    """The callbacks' hooks. Those that read the run's files first wait for the disk.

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
        here = [any(_runs_users_code(reader, hook) for reader in readers) for hook in _HOOKS]
        self._must_wait = dict(zip(_HOOKS, exchange.largest(here)))

    @property
    def may_change_weights(self) -> bool:
        """Whether a user's code runs between a validation and the checkpoint that follows it."""
        return any(map(_follows_validation, self._callbacks))

    def before_epoch(self) -> None:
        """Tells the callbacks that an epoch begins."""
        for callback in self._ready_for("before_epoch"):
            callback.before_epoch(self._trainer)

    def before_steps(self) -> list[int]:
        """Tells them that a block begins, and returns the limits that they set on its steps."""
        limits = [c.before_steps(self._trainer) for c in self._ready_for("before_steps")]
        return [limit for limit in limits if limit]

    def on_validation(self) -> dict[str, float]:
        """Returns the callbacks' own validation figures, each with the prefix `val_`."""
        figures = {}
        for callback in self._ready_for("on_validation"):
            for name, value in (callback.on_validation(self._trainer) or {}).items():
                figures[f"val_{name.removeprefix('val_')}"] = float(value)
        return figures

    def on_record(self, record: Mapping[str, Any]) -> None:
        """Gives each callback its own copy of a row of the history."""
        for callback in self._ready_for("on_record"):
            callback.on_record(self._trainer, dict(record))

    def _ready_for(self, hook: str) -> Iterator[Callback]:
        if self._must_wait[hook]:
            self._wait_for_disk()
        return iter(self._callbacks)


def _reads_files(callback: Callback) -> bool:
    if callback.reads_files is not None:
        return callback.reads_files
    # A Keras callback has no `trainer.model_dir`, which would wait for the disk by itself.
    if isinstance(callback, KerasAdapter) and callback.runs_users_code("before_epoch"):
        return True
    return _follows_validation(callback)


def _follows_validation(callback: Callback) -> bool:
    return _runs_users_code(callback, "on_validation") or _runs_users_code(callback, "on_record")


def _runs_users_code(callback: Callback, hook: str) -> bool:
    if isinstance(callback, KerasAdapter):
        return callback.runs_users_code(hook)
    module = getattr(getattr(callback, hook), "__module__", None) or ""
    return not module.startswith("tfloop.")
