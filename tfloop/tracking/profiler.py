"""A profiler trace of chosen steps."""

import tensorflow as tf

from tfloop.errors import InputError, log
from tfloop.tracking.callback import Callback, TrainerView


class Profiler(Callback):
    """Traces steps `first` to `last`, counted from 1, into `model_dir/tensorboard` on the chief."""

    def __init__(self, first: int, last: int) -> None:
        if not 1 <= first <= last:
            raise InputError(
                f"The steps to profile must be FIRST,LAST from 1 up, not {first},{last}."
            )
        self._first, self._last, self._tracing = first, last, False

    def on_start(self, trainer: TrainerView) -> None:
        if not trainer.model_dir:
            raise InputError("Profiler needs a Trainer with a model_dir.")

    def on_end(self, trainer: TrainerView) -> None:
        self._trace(trainer, False)

    def before_steps(self, trainer: TrainerView) -> int | None:
        self._trace(
            trainer, trainer.is_chief and self._first - 1 <= trainer.progress.step < self._last
        )
        ahead = [
            edge - trainer.progress.step
            for edge in (self._first - 1, self._last)
            if edge > trainer.progress.step
        ]
        return min(ahead, default=None)

    def _trace(self, trainer: TrainerView, wanted: bool) -> None:
        if wanted != self._tracing:
            self._tracing = wanted
            try:
                if wanted:
                    tf.profiler.experimental.start(f"{trainer.model_dir}/tensorboard")
                else:
                    tf.profiler.experimental.stop()
            except tf.errors.OpError as error:
                log.warning(f"The profiler failed: {error.message}")
