"""`Trainer`: the loop as users call it."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.feeds.feed import Feed
from tfloop.data.per_worker import PerWorker
from tfloop.errors import InputError, Interrupted, log
from tfloop.keras_internals import local_optimizer
from tfloop.keras_internals.exact_inputs import keep_inputs_exact
from tfloop.loop import out_of_memory
from tfloop.loop.config import TrainerConfig, require_count
from tfloop.loop.controller import Controller, Job
from tfloop.loop.evaluator import Evaluator, joined
from tfloop.loop.feed_factory import FeedFactory
from tfloop.loop.monitor import Monitor
from tfloop.loop.saving import run_description
from tfloop.loop.saving.checkpointer import Checkpointer
from tfloop.loop.saving.run_writer import Unwritten
from tfloop.loop.state.head_metrics import metrics_for
from tfloop.loop.state.parameter_groups import ParameterGroup
from tfloop.loop.state.train_state import TrainState
from tfloop.loop.steps.dry_run import DryRun
from tfloop.loop.steps.train_step import TrainBlock
from tfloop.run_dir import background
from tfloop.run_dir.folder import LostBest, RunFolder
from tfloop.run_dir.position import Progress
from tfloop.settings.options import takes_options
from tfloop.tasks import Task
from tfloop.tracking.callback import Callback
from tfloop.tracking.display import Display
from tfloop.tracking.keras_adapter import as_callback
from tfloop.util import startup


@takes_options(TrainerConfig, before="callbacks")
class Trainer:
    """Trains the very model and optimizer that it is given, on any number of replicas.

    Data is a `tf.data.Dataset` of global batches `(x, y)` or `(x, y, weight)`; or, with
    `batch_size`, the same tuple as arrays, or `tfloop.data.TFRecords`; or a `keras.utils.PyDataset`
    of such batches. Training data may also be a function from the epoch's number, counted from 1,
    to a Dataset. With `tfloop.data.PerWorker`, each worker of a cluster reads only its own part.

    Args:
        model: Any Keras 3 model, built or not.
        optimizer: A Keras optimizer. Like the model, it is made in the strategy's scope.
        task: The loss and the metrics.
        strategy: By default the one in scope, or else the one that the optimizer was made in.
        model_dir: The run's folder, as a path or an s3:// or gs:// URL; `fit` resumes what it
            finds there. None writes nothing.
        parameter_groups: `ParameterGroup` objects, for layers with a rate or a start of their own.
        callbacks: `tfloop.Callback` or `keras.callbacks.Callback` objects.
        verbose: 0 shows no progress.
        {options}

    Attributes:
        status: "idle", "running", or how `fit` ended: "finished", "interrupted" or "failed".
        config: The options above, by name.
        progress: Where the run stands, for callbacks to read.
    """

    model: keras.Model
    optimizer: keras.optimizers.Optimizer
    task: Task
    strategy: tf.distribute.Strategy
    status: str
    config: TrainerConfig
    progress: Progress

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        task: Task,
        *,
        strategy: tf.distribute.Strategy | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        parameter_groups: Sequence[ParameterGroup] = (),
        callbacks: Sequence[Callback | keras.callbacks.Callback] = (),
        seed: int | None = None,
        verbose: int = 1,
        **options: Any,
    ) -> None:
        if not isinstance(model, keras.Layer):
            raise InputError(f"The model must be a Keras 3 model, not {model!r}.")
        if not isinstance(task, Task):
            raise InputError(f"task must be a Task object, such as MultiLabel(50), not {task!r}.")
        self._groups: list[Any] = (
            list(parameter_groups) if isinstance(parameter_groups, Iterable) else [None]
        )
        if not all(isinstance(group, ParameterGroup) for group in self._groups):
            raise InputError("parameter_groups must be a list of tfloop.ParameterGroup objects.")
        local_optimizer.check(optimizer)
        keep_inputs_exact(model)
        self.model, self.optimizer, self.task = model, optimizer, task
        self.strategy = strategy or _strategy_in_use(optimizer)
        self.status = "idle"
        self.config, self.progress = TrainerConfig(seed=seed, **options), Progress()
        self.config.check()
        self._monitor, self._group = Monitor.parse(self.config.monitor), ReplicaGroup(self.strategy)
        self._folder = None if model_dir is None else RunFolder(model_dir)
        self._callbacks = [as_callback(callback) for callback in callbacks or ()]
        self._display = Display(enabled=bool(verbose) and self.is_chief, monitor=self._monitor.name)
        self._evaluator = Evaluator(self._group, model, task, self.config)
        self._feeds = FeedFactory(self._group, model, task, seed, self._folder)
        self._unwritten = Unwritten()
        self._state: TrainState | None = None
        self._blocks: dict[Any, TrainBlock] = {}
        self._stop_wanted = threading.Event()

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self.progress.step

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next, counted from 1."""
        return self.progress.epoch

    @property
    def best(self) -> dict[str, Any] | None:
        """The best validation so far, if any: its `monitor`, `value`, `step` and `epoch`."""
        return copy.copy(self.progress.best)

    @property
    def is_chief(self) -> bool:
        """Whether this is the worker that prints and writes."""
        return self._group.is_chief

    @property
    def model_dir(self) -> Path | None:
        """The run's folder, if it has one. For a URL it is a local copy, which `fit` uploads.

        During `fit`, asking for it waits until all that was saved so far is in there.
        """
        if not self._folder:
            return None
        background.wait_for_writes(self._folder.path)
        return self._folder.path

    def stop(self) -> None:
        """Ends `fit` after the current block of steps, on all workers. A later `fit` goes on."""
        self._stop_wanted.set()

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = 1,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
    ) -> list[dict[str, float]]:
        """Trains until the run has `epochs` epochs in all, or with None until it is stopped.

        Args:
            train: The training data, in any of the forms that the class names.
            valid: Data to validate on after each epoch.
            epochs: The run's total, not how many more.
            steps_per_epoch: By default one pass. With it, the data runs on across epochs and calls.
            batch_size: For arrays and `TFRecords`, over all replicas.

        Returns:
            The figures of each epoch of the whole run, without the timings.

        Raises:
            Interrupted: After SIGTERM, SIGUSR1, SIGHUP or Ctrl-C, once the run is saved.
        """
        require_count("epochs", epochs, least=0)
        require_count("steps_per_epoch", steps_per_epoch)
        require_count("batch_size", batch_size)
        if valid is None and self.config.patience is not None:
            raise InputError("patience needs validation data.")
        began = startup.beginning_of_job()
        advice = self._advice_on_memory(train, batch_size)
        with signals.deferred() as late, out_of_memory.explained(advice):
            if self._folder:
                self._folder.refresh()
            feed = self._feeds.feed("train", train, batch_size, running=bool(steps_per_epoch))
            state, block_at = self._train_blocks(feed)
            valid_feed = None if valid is None else self._validation_feed(valid, batch_size)
            if batch_size and feed.brings_batches and (not valid_feed or valid_feed.brings_batches):
                log.warning("batch_size is ignored: a Dataset brings its own batches.")
            arguments = {
                "batch_size": None if feed.brings_batches else batch_size,
                "steps_per_epoch": steps_per_epoch,
                "train_data": feed.fingerprint,
                "valid_data": valid_feed and valid_feed.fingerprint,
                "monitor": self._monitor.name,
            }
            described = run_description.describe(state, self.task, feed, arguments)
            run_description.require_same_on_all_workers(state, described, epochs)
            checkpointer = Checkpointer(
                self._folder, state, self._callbacks, described, self._unwritten
            )
            with checkpointer.opened() as restored:
                if restored and self._folder:
                    feed.catch_up(self.progress.position)
                    self._evaluator.blocks.clear()  # They may hold what layers derived before.
                    self._display.say(f"Resumed {self._folder.place} at step {self.step}.")
                with self._running():
                    controller = Controller(
                        Job(feed, valid_feed, epochs, steps_per_epoch, began),
                        state=state,
                        block_at=block_at,
                        evaluator=self._evaluator,
                        checkpointer=checkpointer,
                        display=self._display,
                        trainer=self,
                        callbacks=self._callbacks,
                        stop_wanted=self._stop_wanted,
                    )
                    controller.run()
        if late:  # A script must not go on to its next run while it is being preempted.
            raise signals.interruption(late[0], "after the run had finished.")
        return copy.deepcopy(self.progress.history)

    def evaluate(self, data: Any, *, batch_size: int | None = None) -> dict[str, float]:
        """The task's metrics over one pass, with the averaged weights if there are any.

        Args:
            data: Labelled data, as for `fit`.
            batch_size: For arrays and `TFRecords`, over all replicas.
        """
        feed = self._feed_to_score("evaluate", data, batch_size)
        with out_of_memory.explained_for_inference():
            return self._evaluator.evaluate(feed, self._display)

    def predict(self, data: Any, *, batch_size: int | None = None) -> np.ndarray:
        """The model's outputs, one row per example, in input order. Labels are ignored.

        A windowed clip's row is that of its pooled probabilities, as logits if the task takes
        logits. Sequences of different lengths are padded with zeros.

        Args:
            data: Inputs, or data as for `fit`.
            batch_size: For arrays and `TFRecords`, over all replicas.
        """
        feed = self._feed_to_score("predict", data, batch_size)
        return joined([rows.outputs for rows in self._evaluator.predict(feed)])

    def _advice_on_memory(self, train: Any, batch_size: int | None) -> str:
        own_batches = isinstance(train, tf.data.Dataset | keras.utils.PyDataset | PerWorker)
        return out_of_memory.advice_for_training(
            batch_size=None if own_batches or callable(train) else batch_size,
            accum_steps=self.config.accum_steps,
            replicas=self._group.replicas,
            has_folder=self._folder is not None,
        )

    def _train_blocks(self, feed: Feed) -> tuple[TrainState, Callable[[int], TrainBlock]]:
        """The run's state, and for any step the block that trains on feeds like this one."""
        group, task, model = self._group, self.task, feed.model_part or self.model
        dry_run = functools.cache(lambda: DryRun(group, task, model, feed))
        if not self._state:
            may_use_xla = self.config.jit_compile is not False
            metrics = metrics_for(group, task, True, dry_run().sample(), may_use_xla)
            variables = self._evaluator.variables
            self._state = TrainState(
                self.progress, variables, self.optimizer, metrics, self.config, self._groups
            )
        (state := self._state).require_unchanged()

        def block_at(step: int) -> TrainBlock:
            key = feed.distributor.signature, id(model), state.stages.start(step)
            if key not in self._blocks:
                wanted, synchronized = self.config.jit_compile, state.variables.synchronized
                xla = dry_run().compilation(wanted, synchronized, state.metrics.compilable)
                self._blocks[key] = TrainBlock(task, state, model, feed.distributor, xla, step)
            return self._blocks[key]

        block_at(self.step)  # Finds any misfit before the folder is touched.
        return state, block_at

    def _feed_to_score(self, use: str, data: Any, batch_size: int | None) -> Feed:
        if (folder := self._folder) and self.status == "idle":
            folder.refresh()
        feed = self._feeds.feed(use, data, batch_size)
        if self.status == "idle" and folder and folder.checkpoints.paths():
            self._evaluator.block(feed)  # Builds the model.
            ours = self._evaluator.variables.first(self.model.weights)
            stored = [folder.weights("last").values]
            with contextlib.suppress(LostBest):
                stored.append(folder.weights("best").values)
            if not any(all(map(np.array_equal, ours, theirs)) for theirs in stored):
                log.warning(
                    f"The model does not hold the weights of {folder.place}, which only `fit` "
                    "restores. `load_model(model_dir, model=model)` puts in the best."
                )
        return feed

    def _validation_feed(self, data: Any, batch_size: int | None) -> Feed:
        feed = self._feeds.feed("evaluate", data, batch_size)
        self._evaluator.block(feed)  # Finds any misfit now, and not after an epoch.
        if all(type(c).on_validation is Callback.on_validation for c in self._callbacks):
            self._monitor.value({f"val_{name}": 0 for name in self._evaluator.metrics.names()})
        return feed

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        started, self.status = [], "running"
        self._stop_wanted.clear()
        try:
            for callback in self._callbacks:
                callback.on_start(self)
                started.append(callback)
            yield
            self.status = "finished"
        except BaseException as error:
            stopped = isinstance(error, Interrupted | KeyboardInterrupt)
            self.status = "interrupted" if stopped else "failed"
            raise
        finally:
            self._display.end_bar()
            if self._folder and self.status == "failed":  # `on_end` may read the files.
                background.wait_for_writes(self._folder.path)
            with contextlib.ExitStack() as ends:  # One that raises must not rob the others.
                for callback in reversed(started):
                    ends.callback(callback.on_end, self)


def _strategy_in_use(optimizer: keras.optimizers.Optimizer) -> tf.distribute.Strategy:
    made_in = getattr(optimizer.variables[0].value, "distribute_strategy", None)
    return made_in if made_in and not tf.distribute.has_strategy() else tf.distribute.get_strategy()
