"""The graph side of validation and prediction."""

import contextlib
from typing import NamedTuple

import keras
import tensorflow as tf

from tfloop.cluster import placement
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present, rows_of
from tfloop.data.feeds.distributor import BatchDistributor
from tfloop.loop.state.metric_set import BatchResults, MetricSet
from tfloop.loop.steps.blocks import forward
from tfloop.loop.steps.window_pooling import WindowPooling
from tfloop.loop.timing.speed import StepsPerLoop
from tfloop.tasks import Task
from tfloop.util.graphs import traced
from tfloop.util.nested import Nested

# The clip number of a row that is not the last window of its clip.
NO_CLIP = -1


class Rows(NamedTuple):
    """The outputs, labels and losses of some examples. Without labels, only `outputs` is set.

    Attributes:
        outputs: The model's outputs.
        y: The labels, aligned with the outputs.
        losses: Each example's weighted loss.
        units: What each example adds to the divisor of the mean loss.
    """

    outputs: Nested
    y: Nested = None
    losses: Nested = None
    units: Nested = None


class ReplicaPrediction(NamedTuple):
    """One replica's share of a predicted batch, as tensors or, once read back, as arrays.

    Attributes:
        rows: The results for its rows.
        real: On one of several replicas, false if its one row is only a stand-in.
        has_invalid_label: With labels, whether one of them is out of the task's range.
        clips: If windows are pooled, the number of the clip that each row ends, or `NO_CLIP`.
    """

    rows: Rows
    real: tf.Tensor | None
    has_invalid_label: tf.Tensor | None
    clips: tf.Tensor | None


class InferenceBlock:
    """The compiled functions that run a model on batches without training it.

    The public methods run eagerly, and the private ones only while a graph is traced.

    Args:
        group: The replicas.
        task: Gives the outputs and the losses.
        model: The part of the model that takes the batches.
        distributor: Deals each batch out to the replicas.
        pooling: Joins each clip's windows, if the rows are windows.
        metrics: What `validate` updates, or None for a block that only predicts.

    Attributes:
        validate: `validate(iterator, limit)` updates the metrics with up to `limit` batches. It
            returns float64 [batches taken, seconds waited for input, checksum of the labels].
        steps_per_loop: Chooses, from measured times, how many batches `validate` should take.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        task: Task,
        model: keras.Layer,
        distributor: BatchDistributor,
        pooling: WindowPooling | None,
        metrics: MetricSet | None,
    ) -> None:
        self._group = group
        self._task = task
        self._model = model
        self._distributor = distributor
        self._pooling = pooling
        self._metrics = metrics
        self._predict_batch = traced(self._predict)
        self.validate = traced(self._validate)
        self.steps_per_loop = StepsPerLoop()

    def begin_pass(self) -> None:
        """Forgets any clip that an earlier pass left unfinished."""
        if self._pooling:
            self._pooling.reset()

    def predict(self, iterator: tf.data.Iterator, limit: int) -> list[ReplicaPrediction]:
        """Predicts up to `limit` batches, and leaves the results on the devices.

        The loop is Python's, since outputs may differ in shape from batch to batch.

        Returns:
            An item for each batch and, within that, for each local replica.
        """
        predictions: list[ReplicaPrediction] = []
        with contextlib.suppress(tf.errors.OutOfRangeError):
            for _ in range(limit):
                predictions += self._predict_batch(iterator)
        return predictions

    def _validate(self, iterator: tf.data.Iterator, limit: tf.Tensor) -> tf.Tensor:
        def on_all_replicas(batches: list[Batch]) -> None:
            self._group.run(lambda replica: self._valid_step(replica, batches[replica]))

        taken = self._distributor.each_batch(iterator, limit, on_all_replicas)
        return self._distributor.report(taken)

    def _predict(self, iterator: tf.data.Iterator) -> tuple[ReplicaPrediction, ...]:
        """Predicts the next batch on all local replicas."""
        batches = self._distributor.next_batches(iterator)
        predictions = self._group.run(lambda replica: self._predict_step(replica, batches[replica]))
        placement.keep_results_in_place()
        return predictions

    def _valid_step(self, replica: int, batch: Batch) -> None:
        """Updates the metrics with a replica's rows. A pooled clip counts at its last window."""
        assert self._metrics
        rows = self._labelled_rows(replica, batch)
        results = BatchResults(rows.y, rows.outputs, rows.losses, rows.units, batch.weight)
        self._metrics.update(replica, self._task, results, row_mask=batch.last, counted=batch.real)

    def _predict_step(self, replica: int, batch: Batch) -> ReplicaPrediction:
        """Predicts a replica's rows, and checks their labels if they have any."""
        if batch.y is None:
            rows = self._unlabelled_rows(replica, batch)
            has_invalid_label = None
        else:
            rows = self._labelled_rows(replica, batch)
            has_invalid_label = tf.reduce_any(self._task.invalid_labels(rows.y, rows.outputs))
        clips = None
        if self._pooling:
            clips = tf.where(batch.last, batch.clip, NO_CLIP)
        prediction = ReplicaPrediction(rows, batch.real, has_invalid_label, clips)
        return map_present(tf.identity, prediction)

    def _labelled_rows(self, replica: int, batch: Batch) -> Rows:
        """Runs the model on a replica's batch, and returns the outputs, labels and losses.

        With pooling, the row of a clip's last window has the pooled outputs and the mean loss of
        the whole clip. The other rows have a loss of zero.
        """
        outputs = forward(self._task, self._model, batch, training=False)
        y, outputs = self._task.align_labels(batch.y, outputs)
        losses, units = self._task.weighted_losses(y, outputs, batch.weight)
        if self._pooling:
            outputs, losses = self._pooling.add(replica, outputs, losses, batch.last)
            losses = tf.where(batch.last, losses, 0.0)
            units = tf.where(batch.last, units, 0.0)
        return Rows(outputs, y, losses, units)

    def _unlabelled_rows(self, replica: int, batch: Batch) -> Rows:
        """Returns the outputs. With pooling, a clip's last window has those of the whole clip."""
        outputs = forward(self._task, self._model, batch, training=False)
        if self._pooling:
            if outputs.shape.rank == 1:
                outputs = outputs[:, None]
            no_losses = tf.zeros([rows_of(batch)])
            outputs, _ = self._pooling.add(replica, outputs, no_losses, batch.last)
        return Rows(outputs)
