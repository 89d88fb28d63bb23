"""Runs a `keras.callbacks.Callback` at the level of epochs and log intervals."""

import functools
from collections.abc import Mapping
from typing import Any

import keras

from tfloop.errors import InputError, log
from tfloop.tracking.callback import Callback, TrainerView

# What Keras's own callbacks count with, and reset when training begins.
_STATE = ("best", "wait", "best_epoch", "cooldown_counter", "stopped_epoch")
_NEVER_CALLED = (
    *("on_batch_begin", "on_train_batch_begin"),
    *(
        f"on_{a}_{b}"
        for a in ("test", "test_batch", "predict", "predict_batch")
        for b in ("begin", "end")
    ),
)
# The hooks of Keras's that each of ours calls.
_CALLED_BY = {
    "before_epoch": ("on_epoch_begin",),
    "on_record": ("on_epoch_end", "on_train_batch_end", "on_batch_end"),
}


def as_callback(callback: Any) -> Callback:
    if isinstance(callback, Callback):
        return callback
    if isinstance(callback, keras.callbacks.Callback):
        return KerasAdapter(callback)
    raise InputError(f"A callback must be a tfloop.Callback or a Keras callback, not {callback!r}.")


def _is_users(callback: keras.callbacks.Callback, hook: str) -> bool:
    module = getattr(getattr(callback, hook), "__module__", None) or ""
    return not module.startswith("keras.")


def _unserved(callback: keras.callbacks.Callback) -> list[str]:
    own = functools.partial(_is_users, callback)  # Keras's own classes keep mere books in these.
    wishes = [f"{hook} is never called" for hook in _NEVER_CALLED if own(hook)]
    for hook in filter(own, ("on_batch_end", "on_train_batch_end")):
        wishes.append(f"{hook} is called only at log intervals")
    for name in ("save_freq", "update_freq"):
        if getattr(callback, name, None) not in (None, False, "epoch"):
            wishes.append(f"{name} counts in steps, of which it hears only at log intervals")
    return wishes


class KerasAdapter(Callback):
    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self.reads_files = getattr(callback, "reads_files", None)
        self._restored: dict[str, float] = {}
        self._logs: dict[str, float] = {}
        self._epoch_start = 0
        if wishes := _unserved(callback):
            log.warning(
                f"{type(callback).__name__} will not work as in Keras: {'; '.join(wishes)}. "
                "Steps run in compiled blocks, with hooks only between them."
            )

    def runs_users_code(self, hook: str) -> bool:
        """Tells whether one of our hooks leads to code that is not Keras's own."""
        return any(_is_users(self._callback, theirs) for theirs in _CALLED_BY.get(hook, ()))

    def on_start(self, trainer: TrainerView) -> None:
        model = trainer.model
        # Keras's callbacks look for these on the model. Bypass its tracking of attributes, or the
        # optimizer would become a part of it.
        model.__dict__.update(optimizer=trainer.optimizer, stop_training=False)
        self._callback.set_model(model)
        self._callback.set_params({"verbose": 0, "epochs": None, "steps": None})
        self._callback.on_train_begin({})
        if self._restored.pop("stopped", False):  # It had ended the run, which stays ended.
            model.stop_training = True
            trainer.stop()
        vars(self._callback).update(self._restored)
        self._restored = {}
        self._epoch_start = trainer.progress.step - trainer.progress.epoch_steps

    def state_key(self) -> str:
        return f"keras.{type(self._callback).__name__}"

    def before_epoch(self, trainer: TrainerView) -> None:
        self._callback.on_epoch_begin(trainer.progress.epoch - 1, {})

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        self._logs = {k: v for k, v in record.items() if k not in ("event", "step", "epoch")}
        if record["event"] == "train":
            self._callback.on_train_batch_end(record["step"] - self._epoch_start - 1, self._logs)
        elif record["event"] == "epoch":
            self._callback.on_epoch_end(record["epoch"] - 1, self._logs)
            self._epoch_start = record["step"]
        if trainer.model.stop_training:
            trainer.stop()

    def on_end(self, trainer: TrainerView) -> None:
        if trainer.status == "finished":
            self._callback.on_train_end(self._logs)

    def get_state(self) -> Any:
        values: dict[str, Any] = {name: getattr(self._callback, name, None) for name in _STATE}
        values["stopped"] = bool(self._callback.model.stop_training)
        return {
            name: value if isinstance(value, int) else float(value)
            for name, value in values.items()
            if hasattr(value, "__float__")
        }

    def set_state(self, state: Any) -> None:
        self._restored = state
