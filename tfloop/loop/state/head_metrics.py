"""The metrics of a `MultiTask`: a set for each head, read as one."""

from typing import Any

import numpy as np

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.loop.state.metric_set import MetricSet
from tfloop.tasks import MultiTask, Task, multi


def metrics_for(
    group: ReplicaGroup, task: Task, training: bool, sample: Any, xla: bool
) -> MetricSet:
    """Makes a task's metrics. The arguments are those of `MetricSet`."""
    kind = _HeadMetrics if isinstance(task, MultiTask) else MetricSet
    return kind(group, task, training, sample, xla)


class _HeadMetrics(MetricSet):
    def __init__(
        self, group: ReplicaGroup, task: Any, training: bool, sample: Any, xla: bool
    ) -> None:
        self._multi: MultiTask = task
        self._heads = {
            name: MetricSet(group, own, training, (sample[0][name], sample[1][name]), xla)
            for name, own in task.tasks.items()
        }
        super().__init__(group, task, training, sample, xla)
        self.variables += [variable for head in self._heads.values() for variable in head.variables]
        self.histograms += [counts for head in self._heads.values() for counts in head.histograms]
        self.compilable = all(head.compilable for head in self._heads.values())

    def update(
        self, replica: int, y: Any, outputs: Any, losses: Any, units: Any, weight: Any, **masks: Any
    ) -> None:
        super().update(replica, y, outputs, losses, units, None, **masks)
        for name, task, own in multi.heads(self._multi, weight):
            pair = y[name], outputs[name]
            self._heads[name].update(
                replica, *pair, *task.weighted_losses(*pair, own), own, **masks
            )

    def names(self) -> list[str]:
        inner = (f"{name}_{own}" for name, head in self._heads.items() for own in head.names())
        return [*super().names(), *inner]

    def read(self) -> dict[str, float]:
        figures = super().read()
        for name, head in self._heads.items():
            figures.update({f"{name}_{key}": value for key, value in head.read().items()})
        self.sums = np.concatenate([head.sums for head in self._heads.values()])
        return {**figures, "loss": self.mean_loss(self.sums)}

    def mean_loss(self, sums: np.ndarray) -> float:
        heads = zip(self._multi.loss_weights.values(), sums[::2], sums[1::2])
        return float(sum(weight * total / units for weight, total, units in heads if units))

    def reset(self) -> None:
        super().reset()
        for head in self._heads.values():
            head.reset()
