"""The metrics of training or of validation: updated on the replicas, read from the host."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import map_present
from tfloop.errors import InputError, log
from tfloop.loop.steps import xla_ops
from tfloop.loop.steps.blocks import Snapshot
from tfloop.metrics.auc import AUC, figure_names, histogram_of, name_classes
from tfloop.metrics.counts import LossByStep, MeanLoss, Sums, ZeroWeights
from tfloop.metrics.variables import summed_on_read
from tfloop.tasks import Task, unknown
from tfloop.util.graphs import has_fixed_shapes, ops_of, traced

_COUNTS = ("examples", "tokens")
_INTERNAL = ("bad_labels", "zero_weights", "loss_total", "loss_units")

_warned: weakref.WeakSet[Task] = weakref.WeakSet()  # Of zero weights.


class MetricSet:
    """The loss and a task's metrics, for training or for validation.

    Args:
        group: The replicas that update them.
        task: Makes the metrics.
        training: Whether they are for training.
        sample: Labels and outputs, for metrics that make their state on first use.
        xla: Whether XLA may be used.

    Attributes:
        variables: The state that a checkpoint holds.
        histograms: Those of the variables that are large and hold only whole numbers.
        compilable: Whether XLA can compile the update of every metric.
        sums: The summed loss and what it is divided by, as of the last reading.
    """

    def __init__(
        self, group: ReplicaGroup, task: Task, training: bool, sample: tuple[Any, Any], xla: bool
    ) -> None:
        self._group = group
        self._task = task
        self._training = training
        with group.strategy.scope(), summed_on_read():
            self._loss = MeanLoss()
            self._zeros = ZeroWeights()
            self.metrics = list(task.make_metrics(training))
            foreign = [metric for metric in self.metrics if not isinstance(metric, AUC | Sums)]
            for metric in foreign:
                with keras.StatelessScope():
                    metric.update_state(*task.metric_inputs(*sample))
        self.variables = [v for metric in (self._loss, *self.metrics) for v in metric.variables]
        compiled = [metric for metric in foreign if xla and self._compiles(metric, sample)]
        self.compilable = len(compiled) == len(foreign)
        # For steps that are not compiled whole. Outside XLA, Keras's AUC needs the host's help.
        self._compiled_updates = {
            (id(metric), replica): traced(_update, metric, xla=True)
            for metric in compiled
            for replica in range(group.local_replicas)
        }
        aucs = [metric for metric in self.metrics if isinstance(metric, AUC)]
        self.histograms = [histogram_of(metric) for metric in aucs]
        # The AUCs' state is too large to copy at every step; they leave rows out themselves.
        large = {id(variable) for metric in aucs for variable in metric.variables}
        self._small = [variable for variable in self.variables if id(variable) not in large]
        # An exact AUC ranks its scores in calls of its own; all else is read in one call.
        self._exact = [metric for metric in aucs if metric.capacity]
        self._names: list[str] = []
        self._read = traced(self._results)
        self._traced_reset = traced(self._reset)
        self.sums = np.zeros(2)
        self.reset()

    def update(
        self,
        replica: int,
        y: Any,
        outputs: Any,
        losses: tf.Tensor,
        units: tf.Tensor,
        weight: Any,
        *,
        rows: tf.Tensor | None = None,
        counted: tf.Tensor | None = None,
    ) -> None:
        """Counts a replica's batch. `rows` masks examples; a false `counted`, all of it."""
        before = Snapshot([] if counted is None else self._group.own(self._small, replica))
        bad = tf.reduce_any(self._task.invalid_labels(y, outputs))
        known = self._task.known_labels(y)
        if weight is not None and self._task.label_kind and self._task.ignore_label is None:
            self._zeros.update_state(weight)
        y, outputs = self._task.metric_inputs(unknown.zeroed(y, known), outputs)
        if known is not None:
            known = known if rows is None else known & rows[:, None]
            rows = tf.reduce_any(known, 1)
        examples = tf.ones_like(units) if rows is None else tf.cast(rows, units.dtype)
        self._loss.update_state(losses, units, examples, bad)
        for metric in self.metrics:
            mask = rows if known is None or known.shape[1] == 1 else known
            if isinstance(metric, AUC) and counted is not None:
                mask = counted if mask is None else counted & mask
            compiled_update = self._compiled_updates.get((id(metric), replica))
            if isinstance(metric, LossByStep):
                metric.update_state(losses, units)
            elif compiled_update and _only_batch_size_varies((y, outputs)):
                compiled_update(y, outputs, mask)
            else:
                _update(metric, y, outputs, mask)
        before.restore_unless(counted)

    def name_classes(self, names: Sequence[str]) -> None:
        for metric in self._exact:
            name_classes(metric, names)

    def names(self) -> list[str]:
        """The names of the figures, without reading any."""
        self._read.get_concrete_function()
        exact = [name for metric in self._exact for name in figure_names(metric)]
        return [name for name in (*self._names, *exact) if name not in _INTERNAL]

    def read(self) -> dict[str, float]:
        """The figures since the last reset, over all workers, each of which must call this."""
        with self._group.watching_workers():
            values = self._read().numpy().tolist()
        figures = dict(zip(self._names, values))
        self.sums = np.array([figures.pop("loss_total"), figures.pop("loss_units")])
        if figures.pop("zero_weights") and self._group.is_chief and self._task not in _warned:
            _warned.add(self._task)
            log.warning(
                "Some weights are zero. As in Keras's `metrics`, that keeps a label out of the "
                "loss alone. If it is unknown, mark it with the task's ignore_label instead."
            )
        if figures.pop("bad_labels"):
            data = "training" if self._training else "evaluated"
            raise InputError(f"A label in the {data} data is out of range. {self._task.label_rule}")
        exact = {k: float(v) for m in self._exact for k, v in _named(m, m.result()).items()}
        counts = {name: round(figures.pop(name)) for name in _COUNTS if name in figures}
        return {"loss": figures.pop("loss"), **exact, **figures, **counts}

    def mean_loss(self, sums: np.ndarray) -> float:
        """From such `sums`, or from a difference of two."""
        return float(sums[0] / sums[1]) if sums[1] else math.nan

    def reset(self) -> None:
        self._traced_reset()

    def _compiles(self, metric: keras.metrics.Metric, sample: tuple[Any, Any]) -> bool:
        """Traces a metric's update, and tells whether XLA takes all of its ops and variables."""
        if self._group.on_gpu and any(v.dtype == "int32" for v in metric.variables):
            return False  # Such a variable lives on the host, where XLA for a GPU cannot reach it.
        if self._group.on_gpu and is_op_determinism_enabled():
            return False  # XLA's scatters are not deterministic there.

        def update(y: Any, outputs: Any) -> None:
            with keras.StatelessScope():
                metric.update_state(*self._task.metric_inputs(y, outputs))

        def on_replicas(y: Any, outputs: Any) -> None:
            self._group.run(lambda replica: update(y, outputs))

        def graph_for(batch: Any) -> tf.Graph:
            return traced(on_replicas).get_concrete_function(*batch).graph

        if not ops_of(graph_for(map_present(_spec_of_any_batch, sample))) <= xla_ops.FOR_METRICS:
            return False
        # XLA refuses a shape that depends on values, or compiles again for each new one.
        return has_fixed_shapes(graph_for(sample))

    def _results(self) -> tf.Tensor:
        results: dict[str, Any] = {}
        for metric in (self._loss, self._zeros, *self.metrics):
            if not any(metric is exact for exact in self._exact):
                named = _named(metric, metric.result())
                if twice := sorted(named.keys() & results.keys()):
                    raise InputError(f"Two metrics are named {twice[0]!r}. Give one another name.")
                results.update(named)
        self._names = list(results)
        return tf.stack([tf.cast(value, tf.float64) for value in results.values()])

    def _reset(self) -> None:
        def reset_own(replica: int) -> None:
            for metric in (self._loss, self._zeros, *self.metrics):
                metric.reset_state()

        self._group.run(reset_own)


def _only_batch_size_varies(structure: Any) -> bool:
    """XLA compiles again for each new shape."""
    return all(
        isinstance(part, tf.Tensor) and part.shape[1:].is_fully_defined()
        for part in tf.nest.flatten(structure)
    )


def _spec_of_any_batch(sample: tf.Tensor) -> tf.TensorSpec:
    shape = [None, *sample.shape[1:]] if sample.shape.rank else []
    return tf.TensorSpec(shape, sample.dtype)


def _update(metric: keras.metrics.Metric, y: Any, outputs: Any, mask: tf.Tensor | None) -> None:
    if mask is None:
        metric.update_state(y, outputs)
        return
    if mask.shape.rank == 2 and isinstance(metric, keras.metrics.MeanMetricWrapper):
        y, outputs = y[..., None], outputs[..., None]  # It averages a last axis before it weighs.
    try:
        metric.update_state(y, outputs, sample_weight=tf.cast(mask, tf.float32))
    except ValueError as error:
        if mask.shape.rank < 2:
            raise
        raise InputError(f"The metric {metric.name} cannot leave out single labels.") from error


def _named(metric: keras.metrics.Metric, result: Any) -> dict[str, Any]:
    """A result as named scalars."""
    named = {}
    for name, value in (result if isinstance(result, Mapping) else {metric.name: result}).items():
        value = tf.convert_to_tensor(value)
        size = math.prod(value.shape) if value.shape.is_fully_defined() else 1
        parts = tf.unstack(tf.reshape(value, [size]))
        named.update(
            {name: parts[0]} if size == 1 else {f"{name}_{i}": parts[i] for i in np.arange(size)}
        )
    return named
