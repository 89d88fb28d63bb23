"""A job is one call of `fit`. A run may take several, in one process or in many."""

import dataclasses
from collections.abc import Callable

from tfloop.data.feeds.feed import Feed
from tfloop.loop.steps.train_step import TrainBlock
from tfloop.tasks import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What one call of `fit` is to do.

    Attributes:
        train: The training data.
        valid: The validation data, if there is any.
        task: The loss and the metrics.
        block_at: Returns the compiled block that runs the step with a given number.
        epochs: The run's total, or None to train until it is stopped.
        steps_per_epoch: The length of an epoch, or None for one pass over the data.
        batch_size: The examples in a global batch, unless the training data brings its own batches.
    """

    train: Feed
    valid: Feed | None
    task: Task
    block_at: Callable[[int], TrainBlock]
    epochs: int | None
    steps_per_epoch: int | None
    batch_size: int | None
