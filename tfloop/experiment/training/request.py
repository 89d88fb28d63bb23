"""What one training job is asked to do, as far as that is known before TensorFlow is loaded."""

import dataclasses
from collections.abc import Callable, Sequence

from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.user_code import Objects


@dataclasses.dataclass(frozen=True)
class TrainingRequest:
    """The checked settings of a job, and the files and runs that they name.

    Attributes:
        settings: The flags, with absolute paths. What is None is still to be decided.
        train_files: The training files.
        valid_files: The validation files. It is empty if validation uses a part of `train_files`.
        resumed: The run that is being continued, if any.
        earlier: The `--init_from` run, whose weights a new run starts from.
        objects: What the user gave as Python objects.
        on_start: The chief calls it when all has been checked, and training is about to begin.
        unlabeled_files: The recordings and TFRecords that the teacher labels.
    """

    settings: TrainSettings
    train_files: list[str]
    valid_files: list[str]
    resumed: StoredRun | None = None
    earlier: StoredRun | None = None
    objects: Objects = dataclasses.field(default_factory=Objects)
    on_start: Callable[[], None] | None = None
    unlabeled_files: Sequence[str] = ()
