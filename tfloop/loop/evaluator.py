"""The host side of validation and prediction: one pass over a feed."""

import copy
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator

import keras
import tensorflow as tf

from tfloop.cluster import gpus
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.feeds.feed import Feed
from tfloop.errors import InputError
from tfloop.loop import out_of_memory, prediction
from tfloop.loop.config import TrainerConfig
from tfloop.loop.state.head_metrics import metrics_for
from tfloop.loop.state.metric_set import MetricSet
from tfloop.loop.state.model_variables import ModelVariables
from tfloop.loop.steps import blocks
from tfloop.loop.steps.dry_run import DryRun
from tfloop.loop.steps.inference_step import InferenceBlock, ReplicaPrediction, Rows
from tfloop.loop.steps.window_pooling import WindowPooling
from tfloop.tasks import Task
from tfloop.tracking.display import Display


class Evaluator:
    """Runs a model without training it, with the weights that validation uses.

    Every worker must call `evaluate` or `predict` when one does, and all get the whole result.

    Args:
        group: The replicas.
        model: The model, built or not.
        task: Gives the outputs, the loss and the metrics. It is never changed.
        config: The trainer's options, or by default the usual ones.
        tf32: If it is false, GPUs compute without TF32, whatever the process allows.

    Attributes:
        task: The given task, or the copy of it that `task_for` has made.
        blocks: The compiled blocks so far, which are kept so that each is traced only once.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        model: keras.Model,
        task: Task,
        config: TrainerConfig | None = None,
        *,
        tf32: bool = True,
    ) -> None:
        self.group = group
        self.model = model
        self.task = task
        self.blocks: dict[Hashable, InferenceBlock] = {}
        self._config = config or TrainerConfig()
        self._tf32 = tf32
        self._metrics: MetricSet | None = None

    @functools.cached_property
    def variables(self) -> ModelVariables:
        """The model's variables. The model must be built by then, as `block` leaves it."""
        return ModelVariables(self.group, self.model, self._config.replica_invariant)

    @property
    def metrics(self) -> MetricSet:
        """The metrics that all passes share. They exist once `block` has seen a labelled feed."""
        assert self._metrics
        return self._metrics

    def task_for(self, feed: Feed) -> Task:
        """Returns the task to use with `feed`, whose `ignore_label` matches its unknown labels.

        If the task has no `ignore_label`, records give their unknown labels as NaN. At the first
        such feed, `self.task` is replaced by a shallow copy that ignores NaN. That copy is kept, so
        that NaN means the same in all later data.
        """
        if feed.has_unknown_labels and self.task.ignore_label is None:
            self.task = copy.copy(self.task)
            self.task.ignore_label = math.nan
        return self.task

    def block(self, feed: Feed, *, with_metrics: bool = True) -> InferenceBlock:
        """Returns the compiled block for feeds like this one. Without metrics, it only predicts.

        Making one builds the model if need be, and raises InputError if the data does not fit.
        """
        task = self.task_for(feed)
        model = feed.model_part or self.model
        pooling_mode = feed.spec.pooling if feed.spec else None
        labelled = feed.batch_spec.y is not None
        with_metrics = with_metrics and labelled
        key = (
            feed.distributor.signature,
            id(task),
            id(model),
            pooling_mode,
            labelled,
            with_metrics,
        )
        if key in self.blocks:
            return self.blocks[key]

        dry_run = DryRun(self.group, task, model, feed)
        dry_run.check()
        pooling = None
        if pooling_mode and feed.batch_spec.last is not None:
            pooling = WindowPooling(self.group, task, dry_run.outputs, pooling_mode)
        if with_metrics and self._metrics is None:
            xla = self._config.jit_compile is not False
            self._metrics = metrics_for(self.group, task, dry_run.sample(), training=False, xla=xla)
        metrics = self._metrics if with_metrics else None
        block = InferenceBlock(self.group, task, model, feed.distributor, pooling, metrics)
        self.blocks[key] = block
        return block

    def evaluate(
        self,
        feed: Feed,
        display: Display,
        prefix: str = "",
        between: Callable[[], None] = lambda: None,
        *,
        again: bool = False,
    ) -> dict[str, float]:
        """Returns the task's metrics over one pass.

        Args:
            feed: Labelled data.
            display: Shows the progress.
            prefix: Goes before the name of each metric.
            between: Is called after each block, and may raise to end the pass.
            again: Whether more passes follow, for which the feed may read ahead.
        """
        block = self.block(feed)
        block.begin_pass()
        classes = feed.spec.classes if feed.spec else None
        self.metrics.name_classes(classes.names if classes else ())
        self.metrics.reset()
        with self.variables.for_inference(), feed.whole_pass(again=again) as iterator:
            batches = self._update_metrics_over_pass(feed, block, iterator, display, between)
        if not batches:
            raise InputError("The data to evaluate on holds no batch.")
        feed.last_length = batches
        metrics = {prefix + name: value for name, value in self.metrics.read().items()}
        display.end_validation(batches, block.steps_per_loop.seconds_per_step, metrics)
        return metrics

    def predict(self, feed: Feed, between: Callable[[], None] = lambda: None) -> Iterator[Rows]:
        """Yields the results of one pass as NumPy arrays, some examples at a time, in input order.

        `between` is called after each block, and may raise to end the pass.
        """
        block = self.block(feed, with_metrics=False)
        block.begin_pass()
        sorter = prediction.ClipSorter()
        with self.variables.for_inference(), feed.whole_pass(again=False) as iterator:
            for predictions in self._predicted_blocks(feed, block, iterator, between):
                for rows, real, has_invalid_label, clips in predictions:
                    if has_invalid_label:
                        raise InputError(f"A label is out of range. {self.task.label_rule}")
                    if clips is not None:
                        sorter.add(rows, clips)
                    elif real is None or real:  # Otherwise the row is only a stand-in.
                        yield rows
                finished_clips = sorter.take_ready()
                if finished_clips is not None:
                    yield finished_clips

    def _update_metrics_over_pass(
        self,
        feed: Feed,
        block: InferenceBlock,
        iterator: tf.data.Iterator,
        display: Display,
        between: Callable[[], None],
    ) -> int:
        """Updates the metrics with one pass over the data, and returns its number of batches."""
        pace = block.steps_per_loop
        block_length = 1
        done = 0
        while done != feed.batches:
            left = feed.batches - done if feed.batches else feed.most_batches(done)
            limit = int(min(block_length, self._config.log_interval, left))
            with gpus.tf32_allowed(self._tf32):
                report = blocks.run(self.group, feed, block.validate, iterator, limit)
            pace.note(report.batches, report.seconds)
            done += report.batches
            # Negated, so that the shortest block that any worker wants wins.
            (negated_length,) = blocks.agree(self.group, [-pace.block_steps], report.checksum)
            block_length = -int(negated_length)
            between()
            display.validating(done, feed.batches or feed.last_length, pace.seconds_per_step)
            if report.batches < limit:
                break
        return done

    def _predicted_blocks(
        self,
        feed: Feed,
        block: InferenceBlock,
        iterator: tf.data.Iterator,
        between: Callable[[], None],
    ) -> Iterator[list[ReplicaPrediction]]:
        """Yields, block by block, the predictions of all workers' replicas, until the data ends."""
        limit = 1
        data_has_more = True
        while data_has_more:
            predict_block = functools.partial(block.predict, iterator, limit)
            start = time.perf_counter()
            with gpus.tf32_allowed(self._tf32), out_of_memory.explained_for_inference():
                predictions = blocks.call(self.group, feed, predict_block)
            seconds = time.perf_counter() - start
            between()
            data_has_more = len(predictions) == limit * self.group.local_replicas
            wanted_length = prediction.next_block_length(predictions, limit, seconds)
            limit = int(self.group.exchange.smallest(wanted_length))
            yield prediction.from_all_workers(self.group, predictions)
