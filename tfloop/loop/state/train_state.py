"""All that changes in training, and so all that a checkpoint holds of the loop."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfloop.errors import InputError, listing, log
from tfloop.keras_internals.layers import layers_of
from tfloop.loop.config import TrainerConfig
from tfloop.loop.state import layer_state
from tfloop.loop.state.metric_set import MetricSet
from tfloop.loop.state.model_variables import ModelVariables, require_in_scope
from tfloop.loop.state.parameter_groups import ParameterGroup, Stages
from tfloop.loop.steps.replica_layers import dependent_on_replicas
from tfloop.run_dir.checkpoints import Checkpoint
from tfloop.run_dir.folder import numbered
from tfloop.run_dir.position import Progress

# So many skipped steps in a row end the run. float16 needs a few to find its scale.
MOST_SKIPS = 25
# The scale is on the loss summed over a batch, so it starts lower than one on the mean would.
_FIRST_SCALE = 2.0**8


class Status(NamedTuple):
    """The update rule's own state, the same on all replicas. It is kept as one float64 vector."""

    skipped: float = 0
    skipped_in_a_row: float = 0
    loss_scale: float = 1
    steps_at_scale: float = 0
    grad_norm: float = 0
    learning_rate: float = 0


class TrainState:
    """The progress on the host; the variables, optimizer, status and metrics on the devices."""

    def __init__(
        self,
        progress: Progress,
        variables: ModelVariables,
        optimizer: Any,
        metrics: MetricSet,
        config: TrainerConfig,
        groups: Sequence[ParameterGroup],
    ) -> None:
        self.progress, self.variables, self.optimizer = progress, variables, optimizer
        self.group, self.model, self.metrics = variables.group, variables.model, metrics
        self.config = config
        self.weights = self.model.trainable_weights
        layers = layers_of(self.model)
        if not self.weights:
            raise InputError("The model has no trainable weights.")
        if config.replica_invariant and (others := dependent_on_replicas(self.model)):
            log.warning(
                f"In spite of replica_invariant, {listing(others)} will draw other random numbers "
                "on another number of replicas. Only dropout and SpecAugment draw by example."
            )
        require_in_scope(self.group, optimizer.variables, "optimizer")
        if not optimizer.built:
            with self.group.strategy.scope():
                optimizer.build(self.weights)
        self.stages = Stages(groups, self.model, optimizer, self.group)
        places = {id(weight): place for place, weight in enumerate(self.model.weights)}
        self.trained = [places[id(weight)] for weight in self.weights]
        self.scales_loss = any(layer.compute_dtype == "float16" for layer in layers)
        start = Status(loss_scale=_FIRST_SCALE if self.scales_loss else 1)
        self.status = self.group.local_variable(np.array(start, np.float64))
        averaged = self.weights if config.ema_decay else []
        self.averages = [self.group.local_variable(weight.numpy()) for weight in averaged]
        self._shared = {
            "optimizer": optimizer.variables,
            "averages": self.averages,
            "status": [self.status],
            "groups": [counter for own in self.stages.counters.values() for counter in own],
        }
        variables.averages = list(zip(self.weights, self.averages))
        variables.spread_seeds(config.seed)

        self._trainable = [(part, part.trainable) for part in (*layers, *self.model.weights)]
        names = [name for name, value in vars(optimizer).items() if isinstance(value, float)]
        settings = [(optimizer, name) for name in (*names, "weight_decay", "_learning_rate")]
        settings += [(layer, "rate") for layer in layers if hasattr(layer, "rate")]
        self._constants = {setting: getattr(*setting) for setting in settings}

    def resume(self) -> Status:
        """The status, on the host. A run that had given up tries again."""
        copies = self.group.copies(self.status)
        status = Status(*copies[0].numpy().tolist())
        if status.skipped_in_a_row >= MOST_SKIPS:
            status = status._replace(skipped_in_a_row=0)
            for copy in copies:
                copy.assign(np.array(status, np.float64))
        return status

    def capture(
        self, copied: Mapping[int, np.ndarray]
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns a checkpoint's header, and on the chief its arrays. Every worker calls it.

        `copied` holds the values that are on the host already, by the `id` of their variables.
        """
        header = {"progress": dataclasses.asdict(self.progress), "averaged": self.trained}
        return header, self.variables.capture(self._shared, self.metrics, copied)

    def frozen(self) -> dict[str, Any]:
        """The variables that no step has changed, by their names in a checkpoint.

        Vectors are left out. They cost little, and may come from data that cannot be had again.
        """
        trained = self.stages.trained(max(self.progress.step - 1, 0))
        moving = {*map(id, [*trained, *self.variables.per_replica])}
        still = {id(w): w for w in self.model.weights if id(w) not in moving and w.ndim > 1}
        # Keras names a slot after its weight. A wrong guess only costs room.
        slots = tuple(f"{weight.path.replace('/', '_')}_" for weight in still.values())
        ours = {*still, *(id(v) for v in self.optimizer.variables if v.name.startswith(slots))}
        ours |= {id(average) for weight, average in self.variables.averages if id(weight) in still}
        kinds = {"weights": self.model.weights, **self._shared}
        return {
            n: v for kind in kinds for n, v in numbered(kind, kinds[kind]).items() if id(v) in ours
        }

    def frozen_arrays(self) -> dict[str, np.ndarray]:
        """Their values, and what layers keep besides their weights."""
        frozen = self.frozen()
        values = self.variables.first(list(frozen.values()))
        return {**dict(zip(frozen, values)), **layer_state.capture(self.model)}

    def restore(self, checkpoint: Checkpoint) -> None:
        self.variables.restore(checkpoint.arrays, self._shared, self.metrics.variables)
        vars(self.progress).update(checkpoint.header["progress"])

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
