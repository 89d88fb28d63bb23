"""Several tasks at once, one for each head of a model."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfloop.errors import InputError, listing, nearest
from tfloop.tasks.base import Task, built_in_base


class MultiTask(Task):
    """For dicts of outputs and labels. The figures are `loss` and `NAME_FIGURE`.

    The loss is the weighted sum of the tasks' own mean losses, each over the labels that it knows.
    Example weights serve all tasks, or are a dict too.

    Args:
        tasks: A task for each name.
        loss_weights: A factor on the loss of some of them; 1 for the others.
    """

    def __init__(
        self, tasks: Mapping[str, Task], *, loss_weights: Mapping[str, float] | None = None
    ) -> None:
        heads = tasks.values() if isinstance(tasks, Mapping) else ()
        if not heads or any(not isinstance(t, Task) or isinstance(t, MultiTask) for t in heads):
            raise InputError("MultiTask takes a dict of tasks, such as {'tags': MultiLabel(50)}.")
        for name, weight in (loss_weights or {}).items():
            if name not in tasks or not weight >= 0:
                raise InputError(
                    f"loss_weights needs weights from 0 up for {listing(list(tasks))}, not "
                    f"{name!r}: {weight}.{'' if name in tasks else nearest(name, tasks)}"
                )
        self.tasks = dict(tasks)
        self.loss_weights = {name: float((loss_weights or {}).get(name, 1)) for name in tasks}

    def loss(self, y: Any, outputs: Any) -> tf.Tensor:
        return self.weighted_losses(*self.align_labels(y, outputs), None)[0]

    def align_labels(self, y: Any, outputs: Any) -> tuple[Any, Any]:
        for what, given in (
            ("model's outputs", outputs),
            ("labels", self.tasks if y is None else y),
        ):
            if not isinstance(given, Mapping) or self.tasks.keys() - given.keys():
                found = listing(list(given)) if isinstance(given, Mapping) else "no dict"
                raise InputError(
                    f"MultiTask needs the {what} as a dict of {listing(list(self.tasks))}, but "
                    f"they are {found}."
                )
        pairs = {n: t.align_labels(y and y[n], outputs[n]) for n, t in self.tasks.items()}
        return y and {n: pair[0] for n, pair in pairs.items()}, {n: p[1] for n, p in pairs.items()}

    def weighted_losses(self, y: Any, outputs: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        total: Any = sum(
            self.loss_weights[name] * task.weighted_losses(y[name], outputs[name], own)[0]
            for name, task, own in heads(self, weight)
        )
        return total, tf.ones_like(total)

    def to_scores(self, outputs: Any) -> Any:
        _, outputs = self.align_labels(None, outputs)
        return {name: task.to_scores(outputs[name]) for name, task in self.tasks.items()}

    def stored_config(self) -> dict[str, Any]:
        configs = {name: task.stored_config() for name, task in self.tasks.items()}
        losses = [c["loss"] for c in configs.values() if isinstance(c.get("loss"), str)]
        kinds = {name: built_in_base(task) for name, task in self.tasks.items()}
        # As lists, since a name may be any word that configs are not compared by.
        heads = [[name, kinds[name], configs[name], self.loss_weights[name]] for name in configs]
        return {"heads": heads, "loss": next(iter(losses), None)}


def heads(multi: MultiTask, weight: Any) -> list[tuple[str, Task, Any]]:
    """Each name and task, with its part of the example weights."""
    return [
        (name, task, weight.get(name) if isinstance(weight, Mapping) else weight)
        for name, task in multi.tasks.items()
    ]


def balanced(multi: MultiTask, y: Any, weight: Any, total: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Example weights under which a mean over examples is each task's mean over its labels.

    `total` sums a vector over all replicas.
    """
    units = {name: task.loss_units(y[name]) for name, task in multi.tasks.items()}
    if not (partial := {name: each for name, each in units.items() if each is not None}):
        return weight
    ones = tf.ones_like(next(iter(partial.values())))
    examples, *sums = tf.unstack(total(tf.reduce_sum(tf.stack([ones, *partial.values()]), 1)))
    weights = {name: own for name, _, own in heads(multi, weight)}
    for name, count in zip(partial, sums):
        own = ones if weights[name] is None else tf.cast(weights[name], tf.float32)
        weights[name] = own * tf.math.divide_no_nan(examples, count)
    return weights
