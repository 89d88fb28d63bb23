"""The update rule: from each replica's gradients to the same new weights on all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.loop import local_optimizer

# So many skipped steps in a row end the run. float16 needs a few to find its scale.
MOST_SKIPS = 25
# The scale is on the loss summed over a batch, so it starts lower than one on the mean would.
_FIRST_SCALE, _LEAST_SCALE, _STEPS_TO_GROW = 2.0**8, 2.0**-16, 2000
_BUCKET_BYTES, _MOST_BUCKETS = 32 << 20, 8


class Share(NamedTuple):
    """What a replica adds to a step. Shares are summed over replicas and accumulated batches."""

    gradients: list[tf.Tensor]  # Of the scaled loss, summed over the examples.
    units: tf.Tensor  # How many examples or tokens.
    faults: tf.Tensor  # Zero, unless the loss or a layer's state is not finite.


class Status(NamedTuple):
    """The rule's own state, the same on all replicas. It is kept as one float64 vector."""

    skipped: float = 0
    skipped_in_a_row: float = 0
    loss_scale: float = 1
    steps_at_scale: float = 0
    grad_norm: float = 0
    learning_rate: float = 0


class UpdateRule:
    def __init__(
        self,
        team: Team,
        weights: Sequence[keras.Variable],
        optimizer: keras.optimizers.Optimizer,
        *,
        clip_norm: float | None,
        ema_decay: float | None,
        scale_loss: bool,
    ) -> None:
        self._team, self.weights, self._optimizer = team, list(weights), optimizer
        self._clip_norm, self._ema_decay, self.scales_loss = clip_norm, ema_decay, scale_loss
        start = Status(loss_scale=_FIRST_SCALE if scale_loss else 1)
        self.status = team.local_variable(np.array(start, np.float64))
        averaged = self.weights if ema_decay else []
        self.averages = [team.local_variable(weight.numpy()) for weight in averaged]

    def resume(self) -> Status:
        """The status, on the host. A rule that had given up tries again."""
        copies = self._team.copies(self.status)
        status = Status(*copies[0].numpy().tolist())
        if status.skipped_in_a_row >= MOST_SKIPS:
            status = status._replace(skipped_in_a_row=0)
            for copy in copies:
                copy.assign(np.array(status, np.float64))
        return status

    def loss_scale(self, replica: int) -> tf.Tensor | float:
        return tf.cast(self._status(replica).loss_scale, tf.float32) if self.scales_loss else 1.0

    def apply(self, replica: int, total: Share, reached: Sequence[bool]) -> tf.Tensor:
        """Takes a step with the summed shares, if it is sound; returns whether it was.

        Every replica computes the same from the same sum. A bad step is undone by selection, not
        by a branch, which on a GPU would wait for the host. `reached` says which weights have a
        gradient.
        """
        status = self._status(replica)
        factor = tf.math.divide_no_nan(1.0, total.units * self.loss_scale(replica))
        norm = tf.linalg.global_norm(total.gradients) * factor
        finite = tf.math.is_finite(norm) & (total.faults == 0)
        sound = finite & (total.units > 0) & (status.skipped_in_a_row < MOST_SKIPS)
        if self._clip_norm:
            factor *= self._clip_norm / tf.maximum(norm, self._clip_norm)

        weights = [weight for weight, has in zip(self.weights, reached) if has]
        gradients = [tf.cast(g * factor, w.dtype) for g, w in zip(total.gradients, weights)]
        copies = self._team.own([*weights, *self._optimizer.variables], replica)
        old = [copy.read_value() for copy in copies]
        new, rate = local_optimizer.next_values(self._optimizer, weights, gradients, old, sound)
        for copy, before, after in zip(copies, old, new):
            if after is not before:
                copy.assign(after)

        if self._ema_decay:
            averages, live = (self._team.own(v, replica) for v in (self.averages, self.weights))
            for average, weight in zip(averages, live):
                moved = average + (1 - self._ema_decay) * (weight - average)
                average.assign(tf.where(sound, moved, average))
        self._note(replica, status, sound, ~sound & (total.units > 0), norm, rate)
        return sound

    def _status(self, replica: int) -> Status:
        return Status(*tf.unstack(self._team.copies(self.status)[replica]))

    def _note(
        self,
        replica: int,
        old: Status,
        sound: tf.Tensor,
        skipped: tf.Tensor,
        norm: tf.Tensor,
        rate: tf.Tensor,
    ) -> None:
        good, bad = tf.cast(sound, tf.float64), tf.cast(skipped, tf.float64)
        scale, calm = old.loss_scale, (old.steps_at_scale + good) * (1 - bad)
        if self.scales_loss:
            grow = tf.cast(calm >= _STEPS_TO_GROW, tf.float64)
            scale = tf.maximum(scale * (1 + grow - bad / 2), _LEAST_SCALE)
            calm *= 1 - grow
        new = Status(
            skipped=old.skipped + bad,
            skipped_in_a_row=(old.skipped_in_a_row + bad) * (1 - good),
            loss_scale=scale,
            steps_at_scale=calm,
            grad_norm=tf.where(sound, tf.cast(norm, tf.float64), old.grad_norm),
            learning_rate=tf.where(sound | skipped, tf.cast(rate, tf.float64), old.learning_rate),
        )
        self._team.copies(self.status)[replica].assign(tf.stack(new))


def bucket_count(weights: Sequence[keras.Variable]) -> int:
    """In how many parts the gradients are reduced. Small ones gain nothing by more than one."""
    size = 4 * sum(math.prod(weight.shape) for weight in weights)
    return min(max(size // _BUCKET_BYTES, 1), _MOST_BUCKETS)


def pack(share: Share, buckets: int = 1) -> list[tf.Tensor]:
    """A share as up to `buckets` vectors of like size, each for one collective."""
    parts = [tf.reshape(part, [-1]) for part in tf.nest.flatten(share)]
    sizes = np.array([part.shape[0] for part in parts])
    homes = (sizes.cumsum() - sizes / 2) * buckets // sizes.sum()
    homes[-2:] = homes[-3:][0]  # The two counts are not worth a bucket.
    return [
        tf.concat([part for part, home in zip(parts, homes) if home == bucket], 0)
        for bucket in np.unique(homes)
    ]


def unpack(vectors: Sequence[tf.Tensor], shapes: Sequence[Sequence[int]]) -> Share:
    """The share in packed vectors, given the shapes of its gradients."""
    sizes, parts = [*map(math.prod, shapes), 1, 1], list[tf.Tensor]()
    for vector in vectors:
        left = sizes[len(parts) :]
        own = left[: np.searchsorted(np.cumsum(left), vector.shape[0], "right")]
        parts += tf.split(vector[: sum(own)], own)
    gradients = [tf.reshape(part, shape) for part, shape in zip(parts, shapes)]
    return Share(gradients, parts[-2][0], parts[-1][0])
