"""The update rule: from the all-reduced gradients to the same new weights on every replica.

All of it runs in a graph, once for each local replica.
"""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfloop.keras_internals import local_optimizer
from tfloop.loop.state.train_state import MOST_SKIPS, Status, TrainState
from tfloop.loop.steps.gradient_sums import GradientSums

# Under float16 the loss scale halves at each skipped step, down to this.
_LEAST_SCALE = 2.0**-16
# It doubles after this many good steps in a row.
_STEPS_TO_GROW = 2000


def loss_scale(state: TrainState, replica: int) -> tf.Tensor | float:
    """Returns the factor on the loss that keeps float16 gradients from underflowing, or else 1."""
    if not state.scales_loss:
        return 1.0
    return tf.cast(_read_status(state, replica).loss_scale, tf.float32)


def apply(
    state: TrainState, replica: int, total: GradientSums, weights: Sequence[keras.Variable]
) -> tf.Tensor:
    """Averages, clips and applies the gradients if they are finite, and returns whether it did.

    Every replica has the same `total`, and so computes the same update. A step is skipped with
    `tf.where`, and not with `tf.cond`, which on a GPU would wait for the host.

    Args:
        state: The run's state. This replica's copy of it is changed.
        replica: The local replica's number.
        total: The gradients and the example count, summed over replicas and the step's batches.
        weights: The weights that have a gradient, in the order of `total.gradients`.
    """
    config = state.config
    status = _read_status(state, replica)
    # One factor turns the sums into means, undoes the loss scale, and clips.
    factor = tf.math.divide_no_nan(1.0, total.units * loss_scale(state, replica))
    norm = tf.linalg.global_norm(total.gradients) * factor
    is_finite = tf.math.is_finite(norm) & (total.faults == 0)
    step_ok = is_finite & (total.units > 0) & (status.skipped_in_a_row < MOST_SKIPS)
    if config.clip_norm:
        factor *= config.clip_norm / tf.maximum(norm, config.clip_norm)

    gradients = [
        tf.cast(gradient * factor, weight.dtype)
        for gradient, weight in zip(total.gradients, weights)
    ]
    copies_of = functools.partial(state.group.copies_on, replica=replica)
    parts = state.stages.parts(weights)
    rate = local_optimizer.step(state.optimizer, weights, gradients, parts, copies_of, step_ok)

    if config.ema_decay:
        for average, weight in zip(copies_of(state.averages), copies_of(state.weights)):
            moved = average + (1 - config.ema_decay) * (weight - average)
            average.assign(tf.where(step_ok, moved, average))

    # A step with nothing to learn from is not taken, but does not count as skipped either.
    skipped = ~step_ok & (total.units > 0)
    status = _next_status(status, step_ok, skipped, norm, rate, scales_loss=state.scales_loss)
    state.group.copies(state.status)[replica].assign(tf.stack(status))
    return step_ok


def _read_status(state: TrainState, replica: int) -> Status:
    vector = state.group.copies(state.status)[replica]
    return Status(*tf.unstack(vector))


def _next_status(
    old: Status,
    step_ok: tf.Tensor,
    skipped: tf.Tensor,
    norm: tf.Tensor,
    rate: tf.Tensor,
    *,
    scales_loss: bool,
) -> Status:
    """Returns the status after a step that was taken (`step_ok`), `skipped`, or neither."""
    # As ones and zeros, these count and reset by arithmetic.
    good = tf.cast(step_ok, tf.float64)
    bad = tf.cast(skipped, tf.float64)
    scale = old.loss_scale
    steps_at_scale = (old.steps_at_scale + good) * (1 - bad)
    if scales_loss:
        grows = tf.cast(steps_at_scale >= _STEPS_TO_GROW, tf.float64)
        change = 1 + grows - bad / 2  # 2 if it grows, a half after a bad step, and else 1.
        scale = tf.maximum(scale * change, _LEAST_SCALE)
        steps_at_scale *= 1 - grows
    return Status(
        skipped=old.skipped + bad,
        skipped_in_a_row=(old.skipped_in_a_row + bad) * (1 - good),
        loss_scale=scale,
        steps_at_scale=steps_at_scale,
        grad_norm=tf.where(step_ok, tf.cast(norm, tf.float64), old.grad_norm),
        learning_rate=tf.where(step_ok | skipped, tf.cast(rate, tf.float64), old.learning_rate),
    )
