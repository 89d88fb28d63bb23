"""The graph side of validation and prediction."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from tfloop.cluster import placement
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, rows_of
from tfloop.data.distributor import BatchDistributor
from tfloop.loop.blocks import forward, traced
from tfloop.loop.metric_set import MetricSet
from tfloop.loop.timing import StepsPerLoop
from tfloop.loop.window_pooling import WindowPooling
from tfloop.tasks import Task


class InferenceBlock:
    """`validate(iterator, limit)` counts a block of batches, and `predict` scores one."""

    def __init__(
        self,
        group: ReplicaGroup,
        task: Task,
        model: keras.Model,
        distributor: BatchDistributor,
        pool: WindowPooling | None,
        metrics: MetricSet | None,
    ) -> None:
        self._group, self._task, self._model = group, task, model
        self._distributor, self.pool, self._metrics = distributor, pool, metrics
        self.steps_per_loop = StepsPerLoop()
        self.validate = traced(self._validate)
        self.predict_batch = traced(self._predict)

    def predict(self, iterator: Any, limit: int) -> list[tuple[Any, ...]]:
        """What `predict_step` gives for up to `limit` batches, all still on the devices.

        The loop is Python's, since outputs may differ in shape from batch to batch.
        """
        parts: list[tuple[Any, ...]] = []
        with contextlib.suppress(tf.errors.OutOfRangeError):
            for _ in range(limit):
                parts += self.predict_batch(iterator)
        return parts

    def valid_step(self, r: int, batch: Batch) -> None:
        assert self._metrics
        y, outputs = self._task.align_labels(
            batch.y, forward(self._task, self._model, batch, False)
        )
        losses, units = self._task.weighted_losses(y, outputs, batch.weight)
        if self.pool:
            outputs, losses = self.pool.add(r, outputs, losses, batch.last)
            losses, units = tf.where(batch.last, losses, 0.0), tf.cast(batch.last, tf.float32)
        self._metrics.update(r, y, outputs, losses, units, rows=batch.last, counted=batch.real)

    def predict_step(self, r: int, batch: Batch) -> tuple[Any, Any, Any]:
        """A replica's outputs, whether they are real and, for windows, which clips they are of."""
        outputs = forward(self._task, self._model, batch, False)
        real = None if batch.real is None else tf.identity(batch.real)
        if not self.pool:
            return outputs, real, None
        outputs = outputs[:, None] if outputs.shape.rank == 1 else outputs
        outputs, _ = self.pool.add(r, outputs, tf.zeros([rows_of(batch)]), batch.last)
        return outputs, real, tf.where(batch.last, batch.clip, -1)

    def _validate(self, iterator: Any, limit: tf.Tensor) -> tf.Tensor:
        def step(batches: list[Batch]) -> None:
            self._group.run(lambda r: self.valid_step(r, batches[r]))

        return self._distributor.report(self._distributor.each_batch(iterator, limit, step))

    def _predict(self, iterator: Any) -> tuple[Any, ...]:
        batches = self._distributor.next_batches(iterator)
        results = self._group.run(lambda r: self.predict_step(r, batches[r]))
        placement.keep_results_in_place()
        return results
