"""The graph side of training: a block of steps in one call, with nothing read back."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.feeds.distributor import BatchDistributor
from tfloop.loop.state.train_state import TrainState
from tfloop.loop.steps import replica_layers, update
from tfloop.loop.steps.blocks import Snapshot, forward
from tfloop.loop.steps.dry_run import Compilation
from tfloop.loop.steps.update import GradientSums
from tfloop.loop.timing.speed import ReductionClock, StepsPerLoop
from tfloop.tasks import MultiTask, Task, multi
from tfloop.util.graphs import traced


class TrainBlock:
    """`run(iterator, limit)` trains on up to `limit` batches, and is traced once.

    It returns the distributor's report, the seconds spent in summing over workers, and the update
    rule's `Status`. It serves the stage that holds `step`. `model` is the part of the run's model
    that takes the batches.
    """

    def __init__(
        self,
        task: Task,
        state: TrainState,
        model: keras.Layer,
        distributor: BatchDistributor,
        xla: Compilation,
        step: int,
    ) -> None:
        self._task, self.state, self._model, self._distributor = task, state, model, distributor
        self._weights, self._frozen = state.stages.trained(step), state.stages.waiting(step)
        self._group, self._variables, self._metrics = state.group, state.variables, state.metrics
        self._accum_steps = accum_steps = state.config.accum_steps
        self.steps_per_loop = StepsPerLoop()
        self._clock = ReductionClock(self._group)
        self._reached: list[keras.Variable] = []  # The weights that have a gradient.
        # What a bad step must not change, besides the weights and the optimizer.
        self._guarded = [
            *state.variables.per_replica,
            *(state.metrics.variables if accum_steps > 1 else ()),
        ]
        if accum_steps > 1:
            size = sum(weight.value.shape.num_elements() for weight in self._weights) + 2
            self._accumulated = self._group.local_variable(tf.zeros([size]))

        # XLA cannot hold the reduction, so with several replicas it gets the parts around it.
        whole = xla.model and xla.metrics and self._group.replicas == 1 and accum_steps == 1
        self._train_step = _compiled(self.train_step, whole)
        self._backward = _compiled(self.backward, xla.model and not whole)
        self._conclude = _compiled(self.conclude, xla.metrics and not whole)
        self._apply = _compiled(self.apply, xla.update and not xla.metrics)
        self.run = traced(self._block)

    def train_step(self, r: int, batch: Batch) -> None:
        """One step on local replica `r`."""
        before = Snapshot(self._group.own(self._guarded, r)).values
        sums, seen = self._backward(r, batch, self._loss_weight(batch))
        self._conclude(r, self._sum_over_replicas(r, sums), before, seen, batch.real)

    def backward(self, r: int, batch: Batch, weight: Any) -> tuple[Any, tuple[Any, ...]]:
        """What a batch adds to the step, and what the metrics need of it."""
        model, weights, real = self._model, self._weights, batch.real
        statistics = Snapshot(self._group.own(self._variables.unsynchronized, r))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources := [w.value for w in weights])
            y, outputs = self._task.align_labels(batch.y, forward(self._task, model, batch, True))
            losses, units = self._task.weighted_losses(y, outputs, weight)
            count = tf.reduce_sum(units)
            # A sum, to be divided by the global count; so penalties are counted once in all.
            total = tf.reduce_sum(losses) + count * sum(
                tf.cast(p, tf.float32) for p in model.losses
            )
            scaled = total * update.loss_scale(self.state, r)
            if real is not None:  # Synchronized layers pass gradients on to other replicas.
                scaled *= tf.cast(real, tf.float32)
        gradients = tape.gradient(scaled, sources)
        self._reached = [weight for weight, g in zip(weights, gradients) if g is not None]
        gradients = [
            tf.ensure_shape(tf.cast(tf.convert_to_tensor(g), tf.float32), weight.shape)
            for g, weight in zip(gradients, weights)
            if g is not None
        ]
        sums: Any = GradientSums(gradients, count, self._faults(r, total))
        if self._accum_steps > 1:
            sums = update.pack(sums)
        elif real is not None:
            sums = update.pack(sums, update.bucket_count(weights))
        if real is not None:
            statistics.restore_unless(real)
            sums = [tf.where(real, bucket, 0.0) for bucket in sums]
        return sums, (y, outputs, losses, units, batch.weight)

    def conclude(self, r: int, total: Any, before: list[tf.Tensor], seen: Any, real: Any) -> None:
        """Updates weights and metrics, or, if the step was bad, leaves no trace of it."""
        step_ok = self._apply(r, total)
        if seen is not None:
            self._metrics.update(r, *seen, counted=step_ok if real is None else step_ok & real)
        Snapshot(self._group.own(self._guarded, r), before).restore_unless(step_ok)

    def apply(self, r: int, total: Any) -> tf.Tensor:
        if not isinstance(total, GradientSums):
            total = update.unpack(total, [weight.shape for weight in self._reached])
        return update.apply(self.state, r, total, self._reached)

    def _loss_weight(self, batch: Batch) -> Any:
        """Outside `backward`, since XLA cannot hold the sum over replicas that heads may need."""

        def total(counts: tf.Tensor) -> tf.Tensor:
            real = batch.real
            return counts if real is None else self._group.all_sum(tf.where(real, counts, 0.0))

        if isinstance(self._task, MultiTask):
            return multi.balanced(self._task, batch.y, batch.weight, total)
        return batch.weight

    def _sum_over_replicas(self, r: int, sums: Any) -> Any:
        if self._group.replicas == 1:
            return sums
        # The last layers' bucket is ready first.
        earlier = [self._group.all_sum(bucket) for bucket in reversed(sums[1:])]
        return [self._clock.timed_sum(r, sums[0]), *reversed(earlier)]

    def _faults(self, r: int, loss: tf.Tensor) -> tf.Tensor:
        values = [loss, *self._group.own(self._variables.statistics, r)]
        flat = tf.concat([tf.reshape(tf.cast(value, tf.float32), [-1]) for value in values], 0)
        return tf.cast(~tf.reduce_all(tf.math.is_finite(flat)), tf.float32)

    def _block(self, iterator: Any, limit: tf.Tensor) -> tf.Tensor:
        with replica_layers.adapted(
            self._model, self._group, self._variables.invariant, self._frozen
        ):
            if self._accum_steps == 1:
                taken = self._each_batch(iterator, limit, self._train_step)
            else:
                taken = self._accumulating_steps(iterator, limit)
        status = self._group.copies(self.state.status)[0]
        return tf.concat([self._distributor.report(taken), [self._clock.take()], status], 0)

    def _each_batch(self, iterator: Any, limit: tf.Tensor, step: Callable[..., Any]) -> tf.Tensor:
        def on_all(batches: list[Batch]) -> None:
            if not self._variables.invariant:
                batches = [batch._replace(first=None) for batch in batches]
            self._group.run(lambda r: step(r, batches[r]))

        return self._distributor.each_batch(iterator, limit, on_all)

    def _accumulating_steps(self, iterator: Any, limit: tf.Tensor) -> tf.Tensor:
        group, totals = self._group, self._group.copies(self._accumulated)

        def accumulate(r: int, batch: Batch) -> None:
            (sums,), seen = self._backward(r, batch, self._loss_weight(batch))
            totals[r].assign_add(tf.pad(sums, [[0, totals[r].shape[0] - sums.shape[0]]]))
            self._metrics.update(r, *seen, counted=batch.real)

        def finish(r: int, before: list[tf.Tensor]) -> None:
            total = self._sum_over_replicas(r, [totals[r].read_value()])
            self._conclude(r, total, before, None, None)
            totals[r].assign(tf.zeros(totals[r].shape))

        def step(taken: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            before = group.run(lambda r: Snapshot(group.own(self._guarded, r)).values)
            got = self._each_batch(
                iterator, tf.minimum(self._accum_steps, stop - taken), accumulate
            )
            # With no batch left the sum is empty, and the rule takes no step.
            group.run(lambda r: finish(r, before[r]))
            return taken + got, tf.where(got == self._accum_steps, stop, taken + got)

        with tf.device(group.host):
            return tf.while_loop(tf.less, step, (0, limit), parallel_iterations=1)[0]


def _compiled(function: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """A function of a replica's number and more, compiled for each replica if `xla`."""
    for_replica = functools.cache(lambda r: traced(function, r, xla=True))
    return (lambda r, *arguments: for_replica(r)(*arguments)) if xla else function
