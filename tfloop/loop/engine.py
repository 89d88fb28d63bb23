"""The compiled parts of a trainer: made when first needed, traced once, and called from here."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.data.feeds import Feed
from tfloop.errors import InputError
from tfloop.loop.blocks import Intake
from tfloop.loop.inference import InferenceBlock
from tfloop.loop.meters import Meters
from tfloop.loop.pace import Pace
from tfloop.loop.pooling import Pool
from tfloop.loop.probe import Probe
from tfloop.loop.progress import Options
from tfloop.loop.state import ModelState, require_in_scope
from tfloop.loop.step import TrainBlock
from tfloop.loop.tasks import Task
from tfloop.loop.update import UpdateRule
from tfloop.metrics.auc import AUC
from tfloop.tracking.display import Display


class Engine:
    # Made by the first call that needs them.
    state: ModelState
    rule: UpdateRule
    train_meters: Meters
    valid_meters: Meters

    def __init__(
        self, team: Team, model: keras.Model, optimizer: Any, task: Task, options: Options
    ) -> None:
        self.team, self.model, self.optimizer, self.task = team, model, optimizer, task
        self._options = options
        self._training: dict[Any, tuple[TrainBlock, Pace]] = {}
        self._inference: dict[Any, tuple[InferenceBlock, Pace]] = {}

    def training(self, feed: Feed) -> tuple[TrainBlock, Pace]:
        """The block that trains on feeds like this one."""
        intake, options = Intake(self.team, feed), self._options
        if intake.signature not in self._training:
            probe = self._probe(feed)
            if not hasattr(self, "rule"):
                self.rule = self._make_rule()
                self.train_meters = Meters(self.team, self.task, True, probe.sample())
                self.state.spread_seeds(options.seed)
            meters = self.train_meters
            xla = probe.compilation(options.jit_compile, self.state.synchronized, meters.compilable)
            block = TrainBlock(
                self.task, self.state, self.rule, meters, intake, options.accum_steps, xla
            )
            self._training[intake.signature] = block, Pace()
        if list(map(id, self.model.trainable_weights)) != list(map(id, self.rule.weights)):
            raise InputError("The trainable weights changed. Make a new optimizer and Trainer.")
        return self._training[intake.signature]

    def inference(self, feed: Feed) -> tuple[InferenceBlock, Pace]:
        """The block that validates or predicts on feeds like this one."""
        intake = Intake(self.team, feed)
        pooling = feed.layout.pooling if feed.layout else ""
        key = (intake.signature, pooling, feed.spec.y is None)
        if key not in self._inference:
            probe, pool, meters = self._probe(feed), None, None
            if feed.spec.last is not None:
                width = probe.outputs.shape[-1] if probe.outputs.shape.rank > 1 else 1
                pool = Pool(self.team, self.task, width, pooling)
            if feed.spec.y is not None:
                if not hasattr(self, "valid_meters"):
                    self.valid_meters = Meters(self.team, self.task, False, probe.sample())
                meters = self.valid_meters
            block = InferenceBlock(self.team, self.task, self.model, intake, pool, meters)
            self._inference[key] = block, Pace()
        return self._inference[key]

    def for_inference(self) -> contextlib.AbstractContextManager[None]:
        """While this is open, the model holds the weights that validation uses."""
        trained = hasattr(self, "rule")
        return self.state.for_inference(
            list(zip(self.rule.weights, self.rule.averages)) if trained else ()
        )

    def call(self, feed: Feed, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a compiled function that reads from `feed`, and reads its result back."""
        try:
            with self.team.waiting():
                try:
                    result = function(*arguments)
                except tf.errors.OpError:
                    feed.raise_own_error()
                    raise
                return tf.nest.map_structure(lambda t: t if t is None else t.numpy(), result)
        except (tf.errors.InvalidArgumentError, tf.errors.DataLossError) as error:
            if "IteratorGetNext" not in error.message:
                raise
            lines = [line.strip() for line in error.message.split("[[")[0].splitlines()]
            cause = next(line for line in reversed(lines) if line)
            raise InputError(f"The input pipeline failed: {cause}") from error

    def evaluate(
        self,
        feed: Feed,
        display: Display,
        prefix: str = "",
        between: Callable[[], None] | None = None,
    ) -> dict[str, float]:
        """The figures for one pass. `between` is called after each block, and may raise."""
        block, pace = self.inference(feed)
        meters = self.valid_meters
        for metric in meters.metrics:
            if isinstance(metric, AUC):
                metric._class_names = (
                    feed.layout.classes.names if feed.layout and feed.layout.classes else ()
                )
        meters.reset()
        iterator, done, size = self._start_pass(feed, block), 0, 1
        with self.for_inference():
            while done != feed.batches:
                limit = min(size, self._options.log_interval, (feed.batches or np.inf) - done)
                start = time.perf_counter()
                taken, _, checksum = self.call(feed, block.validate, iterator, np.int32(limit))
                pace.note(int(taken), time.perf_counter() - start)
                done += int(taken)
                size = self.agree([pace.block], checksum).min()
                if between:
                    between()
                display.validating(done, feed.batches, pace.seconds_per_step)
                if taken < limit:
                    break
        if not done:
            raise InputError("The data to evaluate on holds no batch.")
        figures = {prefix + name: value for name, value in meters.read().items()}
        display.validated(done, pace.seconds_per_step, figures)
        return figures

    def predict(self, feed: Feed) -> Iterator[Any]:
        """The outputs for one pass, some examples at a time, in input order."""
        block, _ = self.inference(feed)
        iterator = self._start_pass(feed, block)
        waiting: dict[int, np.ndarray] = {}  # Clips that finished before an earlier one did.
        next_clip = 0
        with self.for_inference():
            while True:
                try:
                    parts = self.call(feed, block.predict, iterator)
                except tf.errors.OutOfRangeError:
                    return
                for outputs, clips in self._from_all_workers(parts):
                    if clips is None:
                        yield outputs
                    else:
                        waiting.update(zip(clips[clips >= 0].tolist(), outputs[clips >= 0]))
                ready = []
                while next_clip in waiting:
                    ready.append(waiting.pop(next_clip))
                    next_clip += 1
                if ready:
                    yield np.stack(ready)

    def agree(self, numbers: Sequence[float], checksum: float) -> np.ndarray:
        """All workers' numbers after a block, having checked that they read the same batches."""
        rows = self.team.exchange([*numbers, checksum])
        if len(set(rows[:, -1])) > 1:
            raise InputError(
                "The workers read different batches from the data set, so some examples would "
                "count twice and others never. Give every shuffle a seed, and do not shard it."
            )
        return rows[:, :-1]

    def _from_all_workers(self, parts: tuple[Any, ...]) -> list[Any]:
        if self.team.workers == 1:
            return list(parts)
        flat = tf.nest.flatten(parts)
        gathered = self.team.gather({str(i): a for i, a in enumerate(flat) if a is not None})
        return [
            part
            for arrays in gathered
            for part in tf.nest.pack_sequence_as(
                parts, [arrays.get(str(i)) for i in range(len(flat))]
            )
        ]

    def _start_pass(self, feed: Feed, block: InferenceBlock) -> Any:
        if block.pool:
            block.pool.reset()
        return feed.one_pass()

    def _probe(self, feed: Feed) -> Probe:
        probe = Probe(self.team, self.task, self.model, feed)
        if not hasattr(self, "state"):
            self.state = ModelState(self.team, self.model)
        return probe

    def _make_rule(self) -> UpdateRule:
        weights = self.model.trainable_weights
        if not weights:
            raise InputError("The model has no trainable weights.")
        require_in_scope(self.team, self.optimizer.variables, "optimizer")
        if not self.optimizer.built:
            with self.team.strategy.scope():
                self.optimizer.build(weights)
        return UpdateRule(
            self.team,
            weights,
            self.optimizer,
            clip_norm=self._options.clip_norm,
            ema_decay=self._options.ema_decay,
            scale_loss=any(
                layer.compute_dtype == "float16" for layer in self.model._flatten_layers()
            ),
        )
