"""The graph side of training: a block of steps in one call, with nothing read back."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.loop import update
from tfloop.loop.blocks import Intake, Snapshot, forward, rows_of, traced
from tfloop.loop.meters import Meters
from tfloop.loop.probe import Compilation
from tfloop.loop.state import ModelState
from tfloop.loop.tasks import Task
from tfloop.loop.update import Share, UpdateRule


class TrainBlock:
    """`run(iterator, limit)` trains on up to `limit` batches, and is traced once.

    It returns what `Intake.each_batch` does, followed by the update rule's `Status`.
    """

    def __init__(
        self,
        task: Task,
        state: ModelState,
        rule: UpdateRule,
        meters: Meters,
        intake: Intake,
        accum_steps: int,
        xla: Compilation,
    ) -> None:
        self._task, self._state, self._rule, self._meters = task, state, rule, meters
        self._team, self._intake, self._accum_steps = state.team, intake, accum_steps
        self._reached: list[bool] = []
        # What a bad step must not change, besides the weights and the optimizer.
        counters = meters.small_variables() if accum_steps == 1 else meters.variables
        self._guarded = [*state.per_replica, *counters]
        if accum_steps > 1:
            size = sum(weight.value.shape.num_elements() for weight in rule.weights) + 2
            self._accumulated = self._team.local_variable(tf.zeros([size]))

        # XLA cannot hold the reduction, so with several replicas it gets the parts around it.
        whole = xla.model and xla.metrics and self._team.replicas == 1 and accum_steps == 1
        self._train_step = _compiled(self.train_step, whole)
        self._backward = _compiled(self.backward, xla.model and not whole)
        self._conclude = _compiled(self.conclude, xla.metrics and not whole)
        self._apply = _compiled(self.apply, xla.update and not xla.metrics)
        self.run = traced(self._block)

    def train_step(self, r: int, batch: Batch) -> None:
        """One step on local replica `r`."""
        before = Snapshot(self._team.own(self._guarded, r)).values
        share, seen = self._backward(r, batch)
        self._conclude(r, self._sum_over_replicas(share), before, seen)

    def backward(self, r: int, batch: Batch) -> tuple[Any, tuple[Any, ...]]:
        """A batch's share of the step, and what the metrics need of it."""
        model, weights = self._state.model, self._rule.weights
        statistics = Snapshot(self._team.own(self._state.unsynchronized, r))
        with tf.GradientTape() as tape:
            y, outputs = self._task._align(batch.y, forward(self._task, model, batch, True))
            losses, units = self._task._weighted(y, outputs, batch.weight)
            count = tf.reduce_sum(units)
            # A sum, to be divided by the global count; so penalties are counted once in all.
            total = tf.reduce_sum(losses) + count * sum(
                tf.cast(p, tf.float32) for p in model.losses
            )
            scaled = total * self._rule.loss_scale(r)
        gradients = tape.gradient(scaled, [weight.value for weight in weights])
        self._reached = [gradient is not None for gradient in gradients]
        gradients = [
            tf.cast(tf.convert_to_tensor(g), tf.float32) for g in gradients if g is not None
        ]
        share = Share(gradients, count, self._faults(r, total))
        if self._team.replicas > 1:  # Means over a replica's empty batch are NaN.
            present = tf.convert_to_tensor(rows_of(batch) > 0)
            statistics.restore_unless(present)
            share = tf.nest.map_structure(lambda part: tf.where(present, part, 0.0), share)
        packed = self._team.replicas > 1 or self._accum_steps > 1
        return update.pack(share) if packed else share, (y, outputs, losses, units)

    def conclude(self, r: int, total: Any, before: list[tf.Tensor], seen: Any) -> None:
        """Updates weights and metrics, or, if the step was bad, leaves no trace of it."""
        sound = self._apply(r, total)
        if seen is not None:
            self._meters.update(r, *seen, counted=sound)
        Snapshot(self._team.own(self._guarded, r), before).restore_unless(sound)

    def apply(self, r: int, total: Any) -> tf.Tensor:
        if not isinstance(total, Share):
            shapes = [w.shape for w, has in zip(self._rule.weights, self._reached) if has]
            total = update.unpack(total, shapes)
        return self._rule.apply(r, total, self._reached)

    def _sum_over_replicas(self, share: Any) -> Any:
        if self._team.replicas == 1:
            return share
        return tf.distribute.get_replica_context().all_reduce("SUM", share)

    def _faults(self, r: int, loss: tf.Tensor) -> tf.Tensor:
        values = [loss, *self._team.own(self._state.statistics, r)]
        flat = tf.concat([tf.reshape(tf.cast(value, tf.float32), [-1]) for value in values], 0)
        return tf.cast(~tf.reduce_all(tf.math.is_finite(flat)), tf.float32)

    def _block(self, iterator: Any, limit: tf.Tensor) -> tf.Tensor:
        def step(batches: list[Batch]) -> None:
            self._team.run(lambda r: self._train_step(r, batches[r]))

        if self._accum_steps == 1:
            report = self._intake.each_batch(iterator, limit, step)
        else:
            report = self._accumulating_steps(iterator, limit)
        return tf.concat([report, self._team.copies(self._rule.status)[0]], 0)

    def _accumulating_steps(self, iterator: Any, limit: tf.Tensor) -> tf.Tensor:
        team, sums = self._team, self._team.copies(self._accumulated)

        def accumulate(r: int, batch: Batch) -> None:
            share, seen = self._backward(r, batch)
            sums[r].assign_add(tf.pad(share, [[0, sums[r].shape[0] - share.shape[0]]]))
            self._meters.update(r, *seen)

        def finish(r: int, before: list[tf.Tensor]) -> None:
            self._conclude(r, self._sum_over_replicas(sums[r].read_value()), before, None)
            sums[r].assign(tf.zeros(sums[r].shape))

        def step(report: tf.Tensor, _more: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            before = team.run(lambda r: Snapshot(team.own(self._guarded, r)).values)
            wanted = tf.minimum(self._accum_steps, limit - tf.cast(report[0], tf.int32))
            got = self._intake.each_batch(
                iterator, wanted, lambda batches: team.run(lambda r: accumulate(r, batches[r]))
            )
            # With no batch left the sum is empty, and the rule takes no step.
            team.run(lambda r: finish(r, before[r]))
            return report + got, got[0] == self._accum_steps

        return tf.while_loop(
            lambda report, more: more & (tf.cast(report[0], tf.int32) < limit),
            step,
            (tf.zeros([3], tf.float64), True),
            parallel_iterations=1,
        )[0]


def _compiled(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """A function of a replica's number and more, compiled for each replica if `xla`."""
    for_replica = functools.cache(lambda r: traced(function, r, xla=True))
    return (lambda r, *arguments: for_replica(r)(*arguments)) if xla else function
