"""The graph side of validation and prediction."""

import contextlib
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfloop.cluster import placement
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present, rows_of
from tfloop.data.feeds.distributor import BatchDistributor
from tfloop.loop.state.metric_set import MetricSet
from tfloop.loop.steps.blocks import forward
from tfloop.loop.steps.window_pooling import WindowPooling
from tfloop.loop.timing.speed import StepsPerLoop
from tfloop.tasks import Task
from tfloop.util.graphs import traced


class Rows(NamedTuple):
    """Some examples' outputs and, if they have labels, those and what `weighted_losses` gives."""

    outputs: Any
    y: Any = None
    losses: Any = None
    units: Any = None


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
        outputs, y, losses, units = self._rows(r, batch)
        self._metrics.update(
            r, y, outputs, losses, units, batch.weight, rows=batch.last, counted=batch.real
        )

    def predict_step(self, r: int, batch: Batch) -> tuple[Rows, Any, Any, Any]:
        """A replica's rows; if they are real; if a label is invalid; and, of windows, the clips."""
        rows, invalid = self._rows(r, batch), None
        if rows.y is not None:
            invalid = tf.reduce_any(self._task.invalid_labels(rows.y, rows.outputs))
        clips = tf.where(batch.last, batch.clip, -1) if self.pool else None
        return map_present(tf.identity, (rows, batch.real, invalid, clips))

    def _rows(self, r: int, batch: Batch) -> Rows:
        task, outputs = self._task, forward(self._task, self._model, batch, False)
        if batch.y is None:
            if self.pool:
                outputs = outputs[:, None] if outputs.shape.rank == 1 else outputs
                outputs, _ = self.pool.add(r, outputs, tf.zeros([rows_of(batch)]), batch.last)
            return Rows(outputs)
        y, outputs = task.align_labels(batch.y, outputs)
        losses, units = task.weighted_losses(y, outputs, batch.weight)
        if self.pool:
            outputs, losses = self.pool.add(r, outputs, losses, batch.last)
            losses, units = (tf.where(batch.last, part, 0.0) for part in (losses, units))
        return Rows(outputs, y, losses, units)

    def _validate(self, iterator: Any, limit: tf.Tensor) -> tf.Tensor:
        def step(batches: list[Batch]) -> None:
            self._group.run(lambda r: self.valid_step(r, batches[r]))

        return self._distributor.report(self._distributor.each_batch(iterator, limit, step))

    def _predict(self, iterator: Any) -> tuple[Any, ...]:
        batches = self._distributor.next_batches(iterator)
        results = self._group.run(lambda r: self.predict_step(r, batches[r]))
        placement.keep_results_in_place()
        return results
