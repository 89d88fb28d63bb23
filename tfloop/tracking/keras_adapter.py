"""Runs a `keras.callbacks.Callback` at the level of epochs and log intervals."""

from collections.abc import Mapping
from typing import Any

import keras

from tfloop.errors import InputError, log
from tfloop.keras_internals import callback_support
from tfloop.tracking.callback import Callback, TrainerView

_NEVER_CALLED = (
    "on_batch_begin",
    "on_train_batch_begin",
    "on_test_begin",
    "on_test_end",
    "on_test_batch_begin",
    "on_test_batch_end",
    "on_predict_begin",
    "on_predict_end",
    "on_predict_batch_begin",
    "on_predict_batch_end",
)
_CALLED_AT_LOG_INTERVALS = ("on_batch_end", "on_train_batch_end")
# Maps a hook of tfloop's to the Keras hooks that it calls.
_KERAS_HOOKS = {
    "before_epoch": ("on_epoch_begin",),
    "on_record": ("on_epoch_end", *_CALLED_AT_LOG_INTERVALS),
}
_NOT_IN_LOGS = ("event", "step", "epoch")


def as_callback(callback: object) -> Callback:
    """Returns a tfloop callback as it is, and a Keras callback wrapped in an adapter."""
    if isinstance(callback, Callback):
        return callback
    if isinstance(callback, keras.callbacks.Callback):
        return KerasAdapter(callback)
    raise InputError(f"A callback must be a tfloop.Callback or a Keras callback, not {callback!r}.")


class KerasAdapter(Callback):
    """Calls a Keras callback's hooks from tfloop's, and keeps its counters in checkpoints.

    It warns if the callback has hooks or settings that need a call at every step.

    Args:
        callback: The Keras callback.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self.reads_files = getattr(callback, "reads_files", None)
        self._state_to_restore: dict[str, float] = {}
        self._last_logs: dict[str, float] = {}
        self._steps_before_epoch = 0
        limitations = _describe_limitations(callback)
        if limitations:
            log.warning(
                f"{type(callback).__name__} will not work as in Keras: {'; '.join(limitations)}. "
                "Steps run in compiled blocks, with hooks only between them."
            )

    def runs_users_code(self, hook: str) -> bool:
        """Tells whether a tfloop hook, such as "on_record", calls a user-defined Keras hook."""
        keras_hooks = _KERAS_HOOKS.get(hook, ())
        return any(_is_users_hook(self._callback, keras_hook) for keras_hook in keras_hooks)

    def on_start(self, trainer: TrainerView) -> None:
        """Calls `on_train_begin`, and then restores the callback's state from any checkpoint."""
        model = trainer.model
        callback_support.prepare_model(model, trainer.optimizer)
        self._callback.set_model(model)
        self._callback.set_params({"verbose": 0, "epochs": None, "steps": None})
        self._callback.on_train_begin({})
        had_stopped_run = self._state_to_restore.pop("stopped", False)
        if had_stopped_run:  # A run that the callback has ended stays ended.
            model.stop_training = True
            trainer.stop()
        callback_support.restore_counters(self._callback, self._state_to_restore)
        self._state_to_restore = {}
        self._steps_before_epoch = trainer.progress.step - trainer.progress.epoch_steps

    def before_epoch(self, trainer: TrainerView) -> None:
        self._callback.on_epoch_begin(trainer.progress.epoch - 1, {})  # Keras counts from 0.

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        """Calls `on_train_batch_end` for a "train" record, and `on_epoch_end` for an "epoch"."""
        self._last_logs = {name: record[name] for name in record if name not in _NOT_IN_LOGS}
        if record["event"] == "train":
            batch_index = record["step"] - self._steps_before_epoch - 1
            self._callback.on_train_batch_end(batch_index, self._last_logs)
        elif record["event"] == "epoch":
            self._callback.on_epoch_end(record["epoch"] - 1, self._last_logs)
            self._steps_before_epoch = record["step"]
        if trainer.model.stop_training:
            trainer.stop()

    def on_end(self, trainer: TrainerView) -> None:
        if trainer.status == "finished":
            self._callback.on_train_end(self._last_logs)

    def get_state(self) -> dict[str, float]:
        state = callback_support.read_counters(self._callback)
        state["stopped"] = bool(self._callback.model.stop_training)
        return state

    def set_state(self, state: dict[str, float]) -> None:
        self._state_to_restore = state

    def state_key(self) -> str:
        return f"keras.{type(self._callback).__name__}"


def _is_users_hook(callback: keras.callbacks.Callback, hook: str) -> bool:
    """Tells whether a callback's hook of that name is defined outside Keras."""
    method = getattr(callback, hook)
    module = getattr(method, "__module__", None) or ""
    return not module.startswith("keras.")


def _describe_limitations(callback: keras.callbacks.Callback) -> list[str]:
    """Returns a clause for each way in which a Keras callback will behave differently in tfloop.

    Only the user's own hooks count, since Keras's classes do mere bookkeeping in those checked.
    """
    limitations = []
    for hook in _NEVER_CALLED:
        if _is_users_hook(callback, hook):
            limitations.append(f"{hook} is never called")
    for hook in _CALLED_AT_LOG_INTERVALS:
        if _is_users_hook(callback, hook):
            limitations.append(f"{hook} is called only at log intervals")
    for setting in ("save_freq", "update_freq"):
        if getattr(callback, setting, None) not in (None, False, "epoch"):
            limitations.append(
                f"{setting} counts in steps, of which it hears only at log intervals"
            )
    return limitations
