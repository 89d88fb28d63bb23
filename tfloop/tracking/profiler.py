"""Records a trace of chosen steps with TensorFlow's profiler."""

import tensorflow as tf

from tfloop.errors import InputError, log
from tfloop.tracking.callback import Callback, TrainerView


class Profiler(Callback):
    """A callback that profiles a range of steps on the chief, for TensorBoard's profile page.

    The trace goes to `tensorboard` in the Trainer's `model_dir`.

    Args:
        first: The first step to profile, counted from 1.
        last: The last step to profile.
    """

    def __init__(self, first: int, last: int) -> None:
        if not 1 <= first <= last:
            raise InputError(
                f"The steps to profile must be FIRST,LAST from 1 up, not {first},{last}."
            )
        # How many steps are done when the profiler starts, and when it stops.
        self._start_after = first - 1
        self._stop_after = last
        self._is_profiling = False

    def on_start(self, trainer: TrainerView) -> None:
        if not trainer.model_dir:
            raise InputError("Profiler needs a Trainer with a model_dir.")

    def before_steps(self, trainer: TrainerView) -> int | None:
        """Starts or stops the profiler, and returns the number of steps until the next switch.

        That number limits the next block of steps. It is None after the last profiled step.
        """
        steps_done = trainer.progress.step
        is_in_range = self._start_after <= steps_done < self._stop_after
        self._switch_profiler(trainer, on=trainer.is_chief and is_in_range)
        if steps_done < self._start_after:
            return self._start_after - steps_done
        if steps_done < self._stop_after:
            return self._stop_after - steps_done
        return None

    def on_end(self, trainer: TrainerView) -> None:
        self._switch_profiler(trainer, on=False)

    def _switch_profiler(self, trainer: TrainerView, *, on: bool) -> None:
        """Turns the profiler on or off, unless it already is. A failure is only a warning."""
        if on == self._is_profiling:
            return
        self._is_profiling = on
        try:
            if on:
                tf.profiler.experimental.start(f"{trainer.model_dir}/tensorboard")
            else:
                tf.profiler.experimental.stop()
        except tf.errors.OpError as error:
            log.warning(f"The profiler failed: {error.message}")
