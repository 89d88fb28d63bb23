"""The update rule: from each replica's gradients to the same new weights on all."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfloop.keras_internals import local_optimizer
from tfloop.loop.state.train_state import MOST_SKIPS, Status, TrainState

_LEAST_SCALE, _STEPS_TO_GROW = 2.0**-16, 2000
_BUCKET_BYTES, _MOST_BUCKETS = 32 << 20, 8


class GradientSums(NamedTuple):
    """What a replica adds to a step, to be summed over replicas and accumulated batches."""

    gradients: list[tf.Tensor]  # Of the scaled loss, summed over the examples.
    units: tf.Tensor  # How many examples or tokens.
    faults: tf.Tensor  # Zero, unless the loss or a layer's state is not finite.


def loss_scale(state: TrainState, replica: int) -> tf.Tensor | float:
    return tf.cast(_status(state, replica).loss_scale, tf.float32) if state.scales_loss else 1.0


def apply(
    state: TrainState, replica: int, total: GradientSums, weights: Sequence[keras.Variable]
) -> tf.Tensor:
    """Takes a step with the sums of all replicas, if they are finite; returns whether it did.

    Every replica computes the same from the same sums. A bad step is undone by selection, not by
    a branch, which on a GPU would wait for the host. `weights` are those that have a gradient.
    """
    group, config, status = state.group, state.config, _status(state, replica)
    factor = tf.math.divide_no_nan(1.0, total.units * loss_scale(state, replica))
    norm = tf.linalg.global_norm(total.gradients) * factor
    finite = tf.math.is_finite(norm) & (total.faults == 0)
    step_ok = finite & (total.units > 0) & (status.skipped_in_a_row < MOST_SKIPS)
    if config.clip_norm:
        factor *= config.clip_norm / tf.maximum(norm, config.clip_norm)

    gradients = [tf.cast(g * factor, w.dtype) for g, w in zip(total.gradients, weights)]
    own = functools.partial(group.own, replica=replica)
    parts = state.stages.parts(weights)
    rate = local_optimizer.step(state.optimizer, weights, gradients, parts, own, step_ok)

    if config.ema_decay:
        for average, weight in zip(own(state.averages), own(state.weights)):
            moved = average + (1 - config.ema_decay) * (weight - average)
            average.assign(tf.where(step_ok, moved, average))
    skipped = ~step_ok & (total.units > 0)
    status = _next_status(status, state.scales_loss, step_ok, skipped, norm, rate)
    group.copies(state.status)[replica].assign(tf.stack(status))
    return step_ok


def _status(state: TrainState, replica: int) -> Status:
    return Status(*tf.unstack(state.group.copies(state.status)[replica]))


def _next_status(
    old: Status, scales_loss: bool, step_ok: Any, skipped: Any, norm: Any, rate: Any
) -> Status:
    good, bad = tf.cast(step_ok, tf.float64), tf.cast(skipped, tf.float64)
    scale, calm = old.loss_scale, (old.steps_at_scale + good) * (1 - bad)
    if scales_loss:
        grow = tf.cast(calm >= _STEPS_TO_GROW, tf.float64)
        scale = tf.maximum(scale * (1 + grow - bad / 2), _LEAST_SCALE)
        calm *= 1 - grow
    return Status(
        skipped=old.skipped + bad,
        skipped_in_a_row=(old.skipped_in_a_row + bad) * (1 - good),
        loss_scale=scale,
        steps_at_scale=calm,
        grad_norm=tf.where(step_ok, tf.cast(norm, tf.float64), old.grad_norm),
        learning_rate=tf.where(step_ok | skipped, tf.cast(rate, tf.float64), old.learning_rate),
    )


def bucket_count(weights: Sequence[keras.Variable]) -> int:
    """In how many parts the gradients are reduced. Small ones gain nothing by more than one."""
    size = 4 * sum(math.prod(weight.shape) for weight in weights)
    return min(max(size // _BUCKET_BYTES, 1), _MOST_BUCKETS)


def pack(sums: GradientSums, buckets: int = 1) -> list[tf.Tensor]:
    """Sums as up to `buckets` vectors of like size, each for one collective."""
    parts = [tf.reshape(part, [-1]) for part in tf.nest.flatten(sums)]
    sizes = np.array([part.shape[0] for part in parts])
    homes = (sizes.cumsum() - sizes / 2) * buckets // sizes.sum()
    homes[-2:] = homes[-3:][0]  # The two counts are not worth a bucket.
    return [
        tf.concat([part for part, home in zip(parts, homes) if home == bucket], 0)
        for bucket in np.unique(homes)
    ]


def unpack(vectors: Sequence[tf.Tensor], shapes: Sequence[Sequence[int]]) -> GradientSums:
    """The sums in packed vectors, given the shapes of its gradients."""
    sizes, parts = [*map(math.prod, shapes), 1, 1], list[tf.Tensor]()
    for vector in vectors:
        left = sizes[len(parts) :]
        own = left[: np.searchsorted(np.cumsum(left), vector.shape[0], "right")]
        parts += tf.split(vector[: sum(own)], own)
    gradients = [tf.reshape(part, shape) for part, shape in zip(parts, shapes)]
    return GradientSums(gradients, parts[-2][0], parts[-1][0])
