"""The compiled parts of a trainer: made when first needed, traced once, and called from here."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.data.feeds import Feed
from tfloop.errors import InputError, listing, log
from tfloop.loop.inference import InferenceBlock
from tfloop.loop.meters import Meters
from tfloop.loop.pace import Pace
from tfloop.loop.pooling import Pool
from tfloop.loop.probe import Probe
from tfloop.loop.progress import Options
from tfloop.loop.replica_layers import dependent_on_replicas, layers_of
from tfloop.loop.state import ModelState, require_in_scope
from tfloop.loop.step import TrainBlock
from tfloop.loop.tasks import Task
from tfloop.loop.update import UpdateRule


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
        self.options = options
        self._training: dict[Any, tuple[TrainBlock, Pace]] = {}
        self._inference: dict[Any, tuple[InferenceBlock, Pace]] = {}

    def training(self, feed: Feed) -> tuple[TrainBlock, Pace]:
        """The block that trains on feeds like this one."""
        distributor, options = feed.distributor, self.options
        if distributor.signature not in self._training:
            probe = self._probe(feed)
            if not hasattr(self, "rule"):
                self.rule = self._make_rule()
                self.train_meters = Meters(self.team, self.task, True, probe.sample())
                self.state.spread_seeds(options.seed)
                layers = layers_of(self.model)
                self._trainable = [(p, p.trainable) for p in (*layers, *self.model.weights)]
                names = [n for n, v in vars(self.optimizer).items() if isinstance(v, float)]
                settings = [(self.optimizer, n) for n in (*names, "weight_decay", "_learning_rate")]
                settings += [(layer, "rate") for layer in layers if hasattr(layer, "rate")]
                self._constants = {setting: getattr(*setting) for setting in settings}
            meters = self.train_meters
            xla = probe.compilation(options.jit_compile, self.state.synchronized, meters.compilable)
            block = TrainBlock(
                self.task, self.state, self.rule, meters, distributor, options.accum_steps, xla
            )
            self._training[distributor.signature] = block, Pace()
        self.require_unchanged()
        return self._training[distributor.signature]

    def require_unchanged(self) -> None:
        """Notices changes that a traced step cannot follow."""
        if any(part.trainable != was for part, was in self._trainable):
            raise InputError(
                "The trainable weights changed, which a compiled step cannot follow. Make a new "
                "optimizer and Trainer for the next stage."
            )
        for (owner, name), was in list(self._constants.items()):
            if (now := getattr(owner, name)) is not was and not (type(now) is float and now == was):
                del self._constants[owner, name]
                log.warning(
                    f"The new {name.strip('_')} of {owner.name} is ignored: the step is compiled. "
                    "Only a variable, such as a plain learning rate, can change during a run."
                )

    def forget_inference(self) -> None:
        """After a restore: traced graphs may hold what layers derived from other weights."""
        self._inference.clear()

    def inference(self, feed: Feed) -> tuple[InferenceBlock, Pace]:
        """The block that validates or predicts on feeds like this one."""
        pooling = feed.layout.pooling if feed.layout else ""
        key = (feed.distributor.signature, pooling, feed.spec.y is None)
        if key not in self._inference:
            probe, pool, meters = self._probe(feed), None, None
            if feed.spec.last is not None:
                pool = Pool(self.team, self.task, probe.outputs, pooling)
            if feed.spec.y is not None:
                if not hasattr(self, "valid_meters"):
                    self.valid_meters = Meters(self.team, self.task, False, probe.sample())
                meters = self.valid_meters
            block = InferenceBlock(self.team, self.task, self.model, feed.distributor, pool, meters)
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

    def agree(self, numbers: Sequence[float], checksum: float) -> np.ndarray:
        """All workers' numbers after a block, having checked that they read the same batches."""
        rows = self.team.exchange([*numbers, checksum])
        if len(set(rows[:, -1])) > 1:
            raise InputError(
                "The workers read different batches from the data set, so some examples would "
                "count twice and others never. Give every shuffle a seed, and do not shard it."
            )
        return rows[:, :-1]

    def _probe(self, feed: Feed) -> Probe:
        probe = Probe(self.team, self.task, self.model, feed)
        if not hasattr(self, "state"):
            self.state = ModelState(self.team, self.model, self.options.replica_invariant)
        return probe

    def _make_rule(self) -> UpdateRule:
        weights = self.model.trainable_weights
        if not weights:
            raise InputError("The model has no trainable weights.")
        if self.options.replica_invariant and (others := dependent_on_replicas(self.model)):
            log.warning(
                f"In spite of replica_invariant, {listing(others)} will draw other random numbers "
                "on another number of replicas. Only dropout and SpecAugment draw by example."
            )
        require_in_scope(self.team, self.optimizer.variables, "optimizer")
        if not self.optimizer.built:
            with self.team.strategy.scope():
                self.optimizer.build(weights)
        return UpdateRule(
            self.team,
            weights,
            self.optimizer,
            clip_norm=self.options.clip_norm,
            ema_decay=self.options.ema_decay,
            scale_loss=any(layer.compute_dtype == "float16" for layer in layers_of(self.model)),
        )
