"""Keras's progress bar, made to show a given speed and a changing set of metrics."""

from collections.abc import Mapping

import keras


class MeasuredProgbar(keras.utils.Progbar):
    """A Progbar that is told the time per step, and shows metrics just as they are given.

    Keras's own estimate would include the time of tracing, and assume a start at step 0.
    """

    def __init__(self) -> None:
        super().__init__(target=None, stateful_metrics=())
        self._seconds_per_step = 0.0

    def draw(
        self,
        done: int,
        total: int | None,
        seconds_per_step: float,
        metrics: Mapping[str, float],
        *,
        last: bool,
    ) -> None:
        """Draws the bar again, unless it was drawn a moment ago.

        Args:
            done: How many steps are done.
            total: How many steps there are, or None if that is not known.
            seconds_per_step: The measured speed, from which the time left follows.
            metrics: The values to show, in their order. Those of earlier calls go away.
            last: Whether this is the bar's final state. That is always drawn, and ends the line.
        """
        self.target = total
        self._seconds_per_step = seconds_per_step
        self.stateful_metrics.update(metrics)  # Keras would average the others over time.
        self._values_order.clear()
        self.update(done, list(metrics.items()), finalize=last)

    def _estimate_step_duration(self, current: int, now: float) -> float:
        return self._seconds_per_step
