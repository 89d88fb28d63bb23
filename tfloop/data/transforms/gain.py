"""Random gain."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.transforms.sharing import SharedDraws, SharingTransform


@dataclasses.dataclass(frozen=True)
class Gain(SharingTransform):
    """Makes each waveform louder or softer, by up to `most_db` decibels."""

    most_db: float

    needs_floats = False
    shared_draws = SharedDraws(start=4, length=1)

    def plan(self, random: np.random.Generator, size: int) -> np.ndarray:
        """Returns the factor for each example's samples."""
        decibels = random.uniform(-1, 1, size) * self.most_db
        return 10 ** (decibels / 20)

    def apply(self, batch: Batch, plan: tf.Tensor) -> Batch:
        """Multiplies the gains into `batch.scale`, so that the samples are multiplied only once."""
        if batch.scale is None:
            return batch._replace(scale=plan)
        return batch._replace(scale=plan * batch.scale)
