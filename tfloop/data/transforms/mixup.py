"""Mixup."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.transforms.base import by_row
from tfloop.data.transforms.sharing import SharedDraws, SharingTransform
from tfloop.label_kinds import WEAK_ABSENT_LABEL, WEAK_LABEL


@dataclasses.dataclass(frozen=True)
class Mixup(SharingTransform):
    """Blends each example, and its labels, with the next one in the global batch.

    A label that is unknown in either example is NaN, and so is unknown in the blend.

    Attributes:
        alpha: Both parameters of the beta distribution from which the shares are drawn.
    """

    alpha: float

    changes_labels = True
    extra_rows = 1
    # Beta sampling uses a varying number of random outputs, so this must be last in the stream.
    shared_draws = SharedDraws(start=13, length=0)

    def plan(self, random: np.random.Generator, size: int) -> np.ndarray:
        """Returns the share of the next example in each blend, which is at most a half."""
        shares = random.beta(self.alpha, self.alpha, size).astype(np.float32)
        return np.minimum(shares, 1 - shares)

    def apply(self, batch: Batch, plan: tf.Tensor) -> Batch:
        shares = plan[:-1]
        return batch._replace(x=_blend(batch.x, shares), y=_blend(batch.y, shares))


class FrameMixup(Mixup):
    """Mixup for a detector, whose weak labels cannot be blended.

    An example keeps its own weak labels, since it is the louder. The next one's become unknown.
    """

    def apply(self, batch: Batch, plan: tf.Tensor) -> Batch:
        is_weak = batch.y == WEAK_LABEL
        is_weak_absent = batch.y == WEAK_ABSENT_LABEL
        plain = tf.where(is_weak, np.nan, tf.where(is_weak_absent, 0.0, batch.y))
        blended = super().apply(batch._replace(y=plain), plan)
        y = tf.where(is_weak_absent[:-1] & (blended.y == 0), WEAK_ABSENT_LABEL, blended.y)
        return blended._replace(y=tf.where(is_weak[:-1], WEAK_LABEL, y))


def _blend(rows: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
    """Returns `(1 - shares[i]) * rows[i] + shares[i] * rows[i + 1]` for each row but the last."""
    current = rows[:-1]
    following = rows[1:]
    return (following - current) * by_row(shares, like=rows) + current
