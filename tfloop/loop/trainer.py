"""`Trainer`: the loop as users call it."""

import contextlib
import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster import signals
from tfloop.cluster.team import Team
from tfloop.data.feeds import Feed
from tfloop.errors import InputError, Interrupted, log
from tfloop.loop import description, local_optimizer, passes
from tfloop.loop.engine import Engine
from tfloop.loop.fitting import Fitting
from tfloop.loop.keeper import Keeper
from tfloop.loop.monitor import Monitor
from tfloop.loop.progress import Options, Progress, require_count
from tfloop.loop.replica_layers import keep_inputs_exact
from tfloop.loop.sources import Sources
from tfloop.loop.tasks import Task
from tfloop.run.folder import LostBest, RunFolder
from tfloop.tracking.callback import Callback
from tfloop.tracking.display import Display
from tfloop.tracking.keras_adapter import as_callback


class Trainer:
    """Trains the very model and optimizer that it is given, on any number of replicas.

    Data is a `tf.data.Dataset` of global batches `(x, y)` or `(x, y, weight)`; or, with
    `batch_size`, the same tuple as arrays, or `tfloop.data.TFRecords`. Training data may also be
    a function from the epoch's number, counted from 1, to a Dataset.

    Args:
        model: Any Keras 3 model, built or not.
        optimizer: A Keras optimizer. Like the model, it is made in the strategy's scope.
        task: The loss and the metrics.
        strategy: By default the one in scope, or else the one that the optimizer was made in.
        model_dir: The run's folder; `fit` resumes what it finds there. None writes nothing.
        log_interval: Steps between readings of the metrics.
        clip_norm: The most that the global norm of the averaged gradient may be.
        accum_steps: Batches per step.
        ema_decay: Keeps a moving average of the weights, for validation and the best weights.
        jit_compile: Whether XLA compiles the step. None follows a rule over model and device.
        valid_interval: Steps between validations, besides those at the ends of epochs.
        checkpoint_interval: Steps between checkpoints, besides those at the ends of epochs.
        checkpoint_minutes: The most minutes between checkpoints.
        keep_checkpoints: How many of the newest checkpoints stay.
        keep_every_epochs: Also keeps the checkpoint of every Nth epoch.
        monitor: The validation figure that picks the best weights. Add `:min` or `:max` if its
            name does not tell which is better.
        patience: Stops after this many validations without a new best.
        callbacks: `tfloop.Callback` or `keras.callbacks.Callback` objects.
        seed: Seeds the order of tfloop's own sources, their augmentation, and dropout.
        verbose: 0 shows no progress.
        replica_invariant: Draws dropout by example and synchronizes BatchNormalization, so that
            these too give the same results on any number of replicas.

    Attributes:
        status: "idle", "running", or how `fit` ended: "finished", "interrupted" or "failed".
    """

    model: keras.Model
    optimizer: keras.optimizers.Optimizer
    task: Task
    strategy: tf.distribute.Strategy
    status: str

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        task: Task,
        *,
        strategy: tf.distribute.Strategy | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        log_interval: int = 50,
        clip_norm: float | None = None,
        accum_steps: int = 1,
        ema_decay: float | None = None,
        jit_compile: bool | None = None,
        valid_interval: int | None = None,
        checkpoint_interval: int | None = None,
        checkpoint_minutes: float | None = 10.0,
        keep_checkpoints: int = 3,
        keep_every_epochs: int | None = None,
        monitor: str | None = None,
        patience: int | None = None,
        callbacks: Sequence[Callback | keras.callbacks.Callback] = (),
        seed: int | None = None,
        verbose: int = 1,
        replica_invariant: bool = False,
    ) -> None:
        if not isinstance(model, keras.Layer):
            raise InputError(f"The model must be a Keras 3 model, not {model!r}.")
        if not isinstance(task, Task):
            raise InputError(f"task must be a Task object, such as MultiLabel(50), not {task!r}.")
        local_optimizer.check(optimizer)
        keep_inputs_exact(model)
        self.model, self.optimizer, self.task = model, optimizer, task
        self.strategy = strategy or _strategy_in_use(optimizer)
        self.status = "idle"
        self._options = Options(
            log_interval=log_interval,
            clip_norm=clip_norm,
            accum_steps=accum_steps,
            ema_decay=ema_decay,
            jit_compile=jit_compile,
            valid_interval=valid_interval,
            checkpoint_interval=checkpoint_interval,
            checkpoint_minutes=checkpoint_minutes,
            keep_checkpoints=keep_checkpoints,
            keep_every_epochs=keep_every_epochs,
            patience=patience,
            seed=seed,
            replica_invariant=replica_invariant,
        )
        team = Team(self.strategy)
        self._folder = None if model_dir is None else RunFolder(model_dir)
        self._monitor = Monitor.parse(monitor or "val_loss")
        self._callbacks = [as_callback(callback) for callback in callbacks or ()]
        self._display = Display(enabled=bool(verbose) and team.is_chief)
        self._engine = Engine(team, model, optimizer, task, self._options)
        self._sources = Sources(team, model, task, seed, self._folder)
        self._progress = Progress()
        self._stop_wanted = False

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next, counted from 1."""
        return self._progress.epoch

    @property
    def best(self) -> dict[str, Any] | None:
        """The best validation so far, if any: its `monitor`, `value`, `step` and `epoch`."""
        return copy.copy(self._progress.best)

    @property
    def is_chief(self) -> bool:
        """Whether this is the worker that prints and writes."""
        return self._engine.team.is_chief

    @property
    def model_dir(self) -> Path | None:
        return self._folder.path if self._folder else None

    def stop(self) -> None:
        """Ends `fit` after the current block of steps, on all workers. A later `fit` goes on."""
        self._stop_wanted = True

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

        With `steps_per_epoch`, one iterator runs on across epochs and calls.

        Returns:
            The figures of each epoch of the whole run, without the timings.

        Raises:
            Interrupted: After SIGTERM, SIGUSR1, SIGHUP or Ctrl-C, once the run is saved.
        """
        require_count("epochs", epochs, least=0)
        require_count("steps_per_epoch", steps_per_epoch)
        if valid is None and self._options.patience is not None:
            raise InputError("patience needs validation data.")
        with signals.deferred() as late:
            feed = self._sources.feed("train", train, batch_size, running=bool(steps_per_epoch))
            self._engine.training(feed)
            valid_feed = (
                None if valid is None else self._sources.feed("evaluate", valid, batch_size)
            )
            if valid_feed:
                self._check_validation(valid_feed)
            if batch_size and feed.shared and (not valid_feed or valid_feed.shared):
                log.warning("batch_size is ignored: a Dataset brings its own batches.")
            fixed = {
                "batch_size": None if feed.shared else batch_size,
                "steps_per_epoch": steps_per_epoch,
                "accum_steps": self._options.accum_steps,
                "train_data": feed.fingerprint,
                "valid_data": valid_feed and valid_feed.fingerprint,
                "seed": self._options.seed,
                "monitor": self._monitor.name,
                "replica_invariant": self._options.replica_invariant,
            }
            description.require_same_on_all_workers(self._engine, feed, {**fixed, "epochs": epochs})
            keeper = Keeper(self._folder, self._engine, self._options, self._callbacks, fixed)
            live = self._progress
            with keeper.opened(live, feed) as self._progress:
                if self._progress is not live:
                    self._display.say(f"Resumed {self.model_dir} at step {self.step}.")
                with self._running():
                    Fitting(self, keeper, feed, valid_feed, epochs, steps_per_epoch).run()
        if late:  # A script must not go on to its next run while it is being preempted.
            raise signals.interruption(late[0], "after the run had finished.")
        return copy.deepcopy(self._progress.history)

    def evaluate(self, data: Any, *, batch_size: int | None = None) -> dict[str, float]:
        """The task's metrics over one pass, with the averaged weights if there are any."""
        feed = self._feed_to_score("evaluate", data, batch_size)
        return passes.evaluate(self._engine, feed, self._display)

    def predict(self, data: Any, *, batch_size: int | None = None) -> np.ndarray:
        """The model's outputs, one row per example, in input order. Labels are ignored.

        A windowed clip's row is that of its pooled probabilities, as logits if the task takes
        logits. Sequences of different lengths are padded with zeros.
        """
        parts = list(self._predictions(data, batch_size))
        if not parts:
            raise InputError("The data set to predict on holds no batch.")
        return tf.nest.map_structure(_joined, *parts)

    def _predictions(self, data: Any, batch_size: int | None) -> Iterator[Any]:
        """`predict`'s rows, a few at a time."""
        return passes.predict(self._engine, self._feed_to_score("predict", data, batch_size))

    def _feed_to_score(self, use: str, data: Any, batch_size: int | None) -> Feed:
        feed, folder = self._sources.feed(use, data, batch_size), self._folder
        if self.status == "idle" and folder and folder.checkpoints.paths():
            self._engine.inference(feed)  # Builds the model.
            ours = self._engine.state.first(self.model.weights)
            stored = [folder.weights("last").values]
            with contextlib.suppress(LostBest):
                stored.append(folder.weights("best").values)
            if not any(all(map(np.array_equal, ours, theirs)) for theirs in stored):
                log.warning(
                    f"The model does not hold the weights of {folder.path}, which only `fit` "
                    "restores. `load_model(model_dir, model=model)` puts in the best."
                )
        return feed

    def _check_validation(self, feed: Feed) -> None:
        """Finds any misfit now, and not after an epoch."""
        self._engine.inference(feed)
        if all(type(c).on_validation is Callback.on_validation for c in self._callbacks):
            self._monitor.value({f"val_{name}": 0 for name in self._engine.valid_meters.names()})

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        started, self.status, self._stop_wanted = [], "running", False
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
            with contextlib.ExitStack() as ends:  # One that raises must not rob the others.
                for callback in reversed(started):
                    ends.callback(callback.on_end, self)


def _strategy_in_use(optimizer: keras.optimizers.Optimizer) -> tf.distribute.Strategy:
    made_in = getattr(optimizer.variables[0].value, "distribute_strategy", None)
    return made_in if made_in and not tf.distribute.has_strategy() else tf.distribute.get_strategy()


def _joined(*parts: np.ndarray) -> np.ndarray:
    shape = np.max([part.shape for part in parts], axis=0)
    return np.concatenate(
        [np.pad(p, [(0, 0), *((0, n - m) for n, m in zip(shape[1:], p.shape[1:]))]) for p in parts]
    )
