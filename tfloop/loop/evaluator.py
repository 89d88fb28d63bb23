"""The host side of validation and prediction: one pass over a feed."""

import functools
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster import gpus
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import map_present
from tfloop.data.feeds.feed import Feed
from tfloop.errors import InputError
from tfloop.loop import out_of_memory
from tfloop.loop.config import TrainerConfig
from tfloop.loop.state.head_metrics import metrics_for
from tfloop.loop.state.metric_set import MetricSet
from tfloop.loop.state.model_variables import ModelVariables
from tfloop.loop.steps import blocks
from tfloop.loop.steps.dry_run import DryRun
from tfloop.loop.steps.inference_step import InferenceBlock, Rows
from tfloop.loop.steps.window_pooling import WindowPooling
from tfloop.tasks import Task
from tfloop.tracking.display import Display

# Predictions stay on the devices until there are this many, or they have taken this long.
_BLOCK_BYTES, _MOST_BATCHES, _BLOCK_SECONDS = 32 << 20, 32, 2


class Evaluator:
    """Runs a model without training it, with the weights that validation uses.

    With a false `tf32`, GPUs compute without TF32, whatever the process allows.
    """

    metrics: MetricSet  # Made for the first labelled feed.

    def __init__(
        self,
        group: ReplicaGroup,
        model: keras.Model,
        task: Task,
        config: TrainerConfig | None = None,
        *,
        tf32: bool = True,
    ) -> None:
        self.group, self.model, self.task = group, model, task
        self._config = config or TrainerConfig()
        self._tf32 = tf32
        self.blocks: dict[Any, InferenceBlock] = {}

    @functools.cached_property
    def variables(self) -> ModelVariables:
        """For a model that is built, as `block` leaves it."""
        return ModelVariables(self.group, self.model, self._config.replica_invariant)

    def task_for(self, feed: Feed) -> Task:
        """Returns the task that judges a feed's labels, and so knows which of them are unknown."""
        return self.task

    def block(self, feed: Feed, counts: bool = True) -> InferenceBlock:
        """The block for feeds like this one. Unless it `counts` metrics, it only predicts."""
        mode, labelled = feed.spec and feed.spec.pooling, feed.batch_spec.y is not None
        model, counts = feed.model_part or self.model, counts and labelled
        key = (feed.distributor.signature, id(model), mode, labelled, counts)
        if key not in self.blocks:
            group, task, pool = self.group, self.task, None
            dry_run = DryRun(group, task, model, feed)
            if mode and feed.batch_spec.last is not None:
                pool = WindowPooling(group, task, dry_run.outputs, mode)
            if counts and not hasattr(self, "metrics"):
                xla = self._config.jit_compile is not False
                self.metrics = metrics_for(group, task, False, dry_run.sample(), xla)
            metrics = self.metrics if counts else None
            self.blocks[key] = InferenceBlock(group, task, model, feed.distributor, pool, metrics)
        return self.blocks[key]

    def evaluate(
        self,
        feed: Feed,
        display: Display,
        prefix: str = "",
        between: Callable[[], None] = lambda: None,
        *,
        again: bool = False,
    ) -> dict[str, float]:
        """Returns the figures for one pass, each with `prefix` before its name.

        `between` is called after each block, and may raise. `again` tells that more passes follow.
        """
        block = self._fresh_block(feed, counts=True)
        classes = feed.spec.classes if feed.spec else None
        self.metrics.name_classes(classes.names if classes else ())
        self.metrics.reset()
        pace = block.steps_per_loop
        done = 0
        block_length = 1
        with self.variables.for_inference(), feed.whole_pass(again=again) as iterator:
            while done != feed.batches:
                left = feed.batches - done if feed.batches else feed.most_batches(done)
                limit = int(min(block_length, self._config.log_interval, left))
                with gpus.tf32_allowed(self._tf32):
                    report = blocks.run(self.group, feed, block.validate, iterator, limit)
                pace.note(report.batches, report.seconds)
                done += report.batches
                # Negated, so that the shortest block that any worker wants wins.
                block_length = -int(blocks.agree(self.group, [-pace.block], report.checksum)[0])
                between()
                display.validating(done, feed.batches or feed.last_length, pace.seconds_per_step)
                if report.batches < limit:
                    break
        if not done:
            raise InputError("The data to evaluate on holds no batch.")
        feed.last_length = done
        figures = {prefix + name: value for name, value in self.metrics.read().items()}
        display.validated(done, pace.seconds_per_step, figures)
        return figures

    def predict(self, feed: Feed, between: Callable[[], None] = lambda: None) -> Iterator[Rows]:
        """One pass, some examples at a time, in input order. `between` is as for `evaluate`."""
        block = self._fresh_block(feed, counts=False)
        next_clip = 0
        limit = 1
        more = True
        waiting: dict[int, Rows] = {}  # Clips that finished before an earlier one did.
        with self.variables.for_inference(), feed.whole_pass(again=False) as iterator:
            while more:
                start = time.perf_counter()
                with gpus.tf32_allowed(self._tf32), out_of_memory.explained_for_inference():
                    parts = blocks.call(self.group, feed, block.predict, iterator, limit)
                quick = _BLOCK_SECONDS * limit // (time.perf_counter() - start)
                between()
                more = len(parts) == limit * self.group.local_replicas
                size = sum(getattr(a, "nbytes", 0) for a in tf.nest.flatten(parts)) / limit
                fitting = np.clip(min(_BLOCK_BYTES // max(size, 1), quick), 1, _MOST_BATCHES)
                limit = int(self.group.exchange.smallest(fitting))
                for rows, real, invalid, clips in self._from_all_workers(parts):
                    if invalid:
                        raise InputError(f"A label is out of range. {self.task.label_rule}")
                    if clips is not None:
                        for at in np.flatnonzero(clips >= 0):
                            waiting[clips[at]] = map_present(operator.itemgetter(at), rows)
                    elif real is None or real:
                        yield rows
                ready = []
                while next_clip in waiting:
                    ready.append(waiting.pop(next_clip))
                    next_clip += 1
                if ready:
                    yield Rows(
                        *(None if part[0] is None else np.stack(part) for part in zip(*ready))
                    )

    def _fresh_block(self, feed: Feed, counts: bool) -> InferenceBlock:
        block = self.block(feed, counts)
        if block.pool:
            block.pool.reset()
        return block

    def _from_all_workers(self, parts: list[Any]) -> list[Any]:
        """The replicas' parts, batch by batch."""
        flat, local = tf.nest.flatten(parts), self.group.local_replicas
        gathered = [
            tf.nest.pack_sequence_as(parts, [arrays.get(str(i)) for i in range(len(flat))])
            for arrays in self.group.exchange.arrays_to_all(
                {str(i): a for i, a in enumerate(flat) if a is not None}
            )
        ]
        starts = range(0, len(parts), local)
        return [part for at in starts for own in gathered for part in own[at : at + local]]


def joined(parts: list[Any]) -> Any:
    """The outputs of several batches as one, with shorter sequences padded with zeros."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        most = np.max([array.shape for array in arrays], axis=0)[1:]
        pads = ([(0, 0), *((0, n) for n in most - array.shape[1:])] for array in arrays)
        return np.concatenate(
            [np.pad(array, pad) if array.ndim > 1 else array for array, pad in zip(arrays, pads)]
        )

    if not parts:
        raise InputError("The data set to predict on holds no batch.")
    return tf.nest.map_structure(join, *parts)
