"""Validates a run during training, and saves its weights when they are the best so far."""

from collections.abc import Callable
from typing import NamedTuple

from tfloop.data.feeds.feed import Feed
from tfloop.loop.best_choice import BestChoice
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.hooks import Hooks
from tfloop.loop.monitor import VALIDATION_PREFIX
from tfloop.loop.saving.checkpointer import Checkpointer
from tfloop.loop.state.train_state import TrainState
from tfloop.loop.timing.time_sheet import TimeSheet
from tfloop.tracking.display import Display


class Validation(NamedTuple):
    """The outcome of a validation: its `val_` metrics, and whether it saved new best weights."""

    metrics: dict[str, float]
    saved_best: bool


class Validator:
    """Runs the validations of one job. Every worker calls its methods.

    Args:
        feed: The validation data.
        state: The run that is validated.
        evaluator: Makes the pass over the data.
        best: Judges the results.
        hooks: Gives the callbacks' own metrics.
        checkpointer: Saves the best weights.
        display: Shows the progress.
        time_sheet: Records the time spent on validating and saving.
        between_blocks: Is called after each block of batches, and may raise to end the pass.
    """

    def __init__(
        self,
        feed: Feed,
        *,
        state: TrainState,
        evaluator: Evaluator,
        best: BestChoice,
        hooks: Hooks,
        checkpointer: Checkpointer,
        display: Display,
        time_sheet: TimeSheet,
        between_blocks: Callable[[], None],
    ) -> None:
        self._feed = feed
        self._state = state
        self._progress = state.progress
        self._evaluator = evaluator
        self._best = best
        self._hooks = hooks
        self._checkpointer = checkpointer
        self._display = display
        self._time = time_sheet
        self._between_blocks = between_blocks

    def validate(self) -> Validation:
        """Validates the current weights, and saves them if they are the best so far.

        If this step has been validated before, it only returns the stored metrics.
        """
        if self._progress.validated_step >= self._progress.step:
            return Validation(self._progress.validation, saved_best=False)
        self._display.end_bar()
        # The callbacks and the saved best must see the very weights that were validated.
        with self._time.during("validation"), self._state.variables.for_inference():
            metrics = self._evaluator.evaluate(
                self._feed, self._display, VALIDATION_PREFIX, self._between_blocks, again=True
            )
            metrics.update(self._hooks.on_validation())
            # All workers use the chief's metrics, so that they choose the same best and stop alike.
            metrics = self._state.group.exchange.json_from(0, metrics)
            is_best = self._best.judge(metrics)
            if is_best:
                self._save_best()
        return Validation(metrics, saved_best=is_best)

    def validate_anew(self) -> None:
        """Validates this step even if that was done before, with no effect on patience."""
        stale = self._progress.stale
        self._progress.validated_step = 0
        self.validate()
        self._progress.stale = stale

    def _save_best(self) -> None:
        assert self._progress.best
        stay_unchanged = not self._hooks.may_change_weights
        with self._time.during("saving"):
            self._checkpointer.save_best(self._progress.best, stay_unchanged=stay_unchanged)
