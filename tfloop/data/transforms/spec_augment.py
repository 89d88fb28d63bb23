"""The random numbers with which the `SpecAugment` layer places its masks."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfloop.data.batch import DRAWS, Batch
from tfloop.data.transforms.sharing import SharedDraws, SharingTransform


@dataclasses.dataclass(frozen=True)
class SpecAugmentDraws(SharingTransform):
    """Puts uniform random numbers for each example into `batch.draws`.

    The masking itself is done by a layer, since the spectrogram exists only inside the model.
    """

    needs_floats = False
    shared_draws = SharedDraws(start=5, length=DRAWS // 2)  # One output gives two float32.

    def plan(self, random: np.random.Generator, size: int) -> np.ndarray:
        return random.random((size, DRAWS), np.float32)

    def apply(self, batch: Batch, plan: tf.Tensor) -> Batch:
        return batch._replace(draws=plan)

    def spec_after(self, spec: Batch) -> Batch:
        return spec._replace(draws=tf.TensorSpec([None, DRAWS]))
