"""The metrics of a `MultiTask`: a set for each head, read as one."""

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.loop.state.metric_set import BatchResults, MetricSet, Sample
from tfloop.tasks import MultiTask, Task, multi


def metrics_for(
    group: ReplicaGroup, task: Task, sample: Sample, *, training: bool, xla: bool
) -> MetricSet:
    """Makes the right kind of `MetricSet` for a task. The arguments are those of that class."""
    if isinstance(task, MultiTask):
        return _HeadMetrics(group, task, sample, training=training, xla=xla)
    return MetricSet(group, task, sample, training=training, xla=xla)


class _HeadMetrics(MetricSet):
    """The metrics of the whole task, and those of each head under names such as "HEAD_accuracy".

    The loss is the weighted sum of the heads' mean losses. So `sums` holds, for each head in turn,
    the summed loss and its divisor.
    """

    def __init__(
        self, group: ReplicaGroup, task: MultiTask, sample: Sample, *, training: bool, xla: bool
    ) -> None:
        self._multi_task = task
        self._heads: dict[str, MetricSet] = {}
        for name, head_task in task.tasks.items():
            head_sample = Sample(sample.y[name], sample.outputs[name])
            self._heads[name] = MetricSet(group, head_task, head_sample, training=training, xla=xla)
        super().__init__(group, task, sample, training=training, xla=xla)
        for head in self._heads.values():
            self.variables += head.variables
            self.histograms += head.histograms
        self.compilable = all(head.compilable for head in self._heads.values())

    def update(
        self,
        replica: int,
        task: Task,
        results: BatchResults,
        *,
        row_mask: tf.Tensor | None = None,
        counted: tf.Tensor | None = None,
    ) -> None:
        unweighted = results._replace(weight=None)  # Each head looks at its own weights.
        super().update(replica, task, unweighted, row_mask=row_mask, counted=counted)
        for name, head_task, weight in multi.heads(self._multi_task, results.weight):
            y = results.y[name]
            outputs = results.outputs[name]
            losses, units = head_task.weighted_losses(y, outputs, weight)
            head_results = BatchResults(y, outputs, losses, units, weight)
            head = self._heads[name]
            head.update(replica, head_task, head_results, row_mask=row_mask, counted=counted)

    def names(self) -> list[str]:
        names = super().names()
        for head_name, head in self._heads.items():
            names += [f"{head_name}_{name}" for name in head.names()]
        return names

    def read(self) -> dict[str, float]:
        metrics = super().read()
        for head_name, head in self._heads.items():
            for name, value in head.read().items():
                metrics[f"{head_name}_{name}"] = value
        self.sums = np.concatenate([head.sums for head in self._heads.values()])
        metrics["loss"] = self.mean_loss(self.sums)
        return metrics

    def mean_loss(self, sums: np.ndarray) -> float:
        loss = 0.0
        loss_weights = self._multi_task.loss_weights.values()
        for loss_weight, (total, units) in zip(loss_weights, sums.reshape(-1, 2)):
            if units:
                loss += loss_weight * total / units
        return float(loss)

    def reset(self) -> None:
        super().reset()
        for head in self._heads.values():
            head.reset()
