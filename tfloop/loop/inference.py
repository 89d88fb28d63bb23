"""The graph side of validation and prediction."""

from typing import Any

import keras
import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.data.batch import Batch
from tfloop.loop.blocks import Intake, forward, rows_of, traced
from tfloop.loop.meters import Meters
from tfloop.loop.pooling import Pool
from tfloop.loop.tasks import Task


class InferenceBlock:
    """`validate(iterator, limit)` counts a block of batches; `predict(iterator)` scores one."""

    def __init__(
        self,
        team: Team,
        task: Task,
        model: keras.Model,
        intake: Intake,
        pool: Pool | None,
        meters: Meters | None,
    ) -> None:
        self._team, self._task, self._model = team, task, model
        self._intake, self.pool, self._meters = intake, pool, meters
        self.validate = traced(self._validate)
        self.predict = traced(self._predict)

    def valid_step(self, r: int, batch: Batch) -> None:
        assert self._meters
        y, outputs = self._task._align(batch.y, forward(self._task, self._model, batch, False))
        losses, units = self._task._weighted(y, outputs, batch.weight)
        if self.pool:
            outputs, losses = self.pool.add(r, outputs, losses, batch.last)
            losses, units = tf.where(batch.last, losses, 0.0), tf.cast(batch.last, tf.float32)
        self._meters.update(r, y, outputs, losses, units, rows=batch.last)

    def predict_step(self, r: int, batch: Batch) -> tuple[Any, Any]:
        """A replica's outputs and, for windows, which clips they are of."""
        outputs = forward(self._task, self._model, batch, False)
        if not self.pool:
            return outputs, None
        outputs = outputs[:, None] if outputs.shape.rank == 1 else outputs
        outputs, _ = self.pool.add(r, outputs, tf.zeros([rows_of(batch)]), batch.last)
        return outputs, tf.where(batch.last, batch.clip, -1)

    def _validate(self, iterator: Any, limit: tf.Tensor) -> tf.Tensor:
        def step(batches: list[Batch]) -> None:
            self._team.run(lambda r: self.valid_step(r, batches[r]))

        return self._intake.each_batch(iterator, limit, step)

    def _predict(self, iterator: Any) -> tuple[Any, ...]:
        batches = self._intake.deal(self._intake.unpack(iterator.get_next()))
        return self._team.run(lambda r: self.predict_step(r, batches[r]))
