"""A dry run of the model on the data's shapes: it builds, checks the fit, and decides on XLA."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present
from tfloop.data.feeds.feed import Feed
from tfloop.errors import InputError, in_users_code, one_line
from tfloop.loop.steps import xla_ops
from tfloop.loop.steps.blocks import forward
from tfloop.loop.steps.update import bucket_count
from tfloop.tasks import Task
from tfloop.util.graphs import ops_of


@dataclasses.dataclass(frozen=True)
class Compilation:
    """Which parts of a training step XLA compiles."""

    model: bool
    update: bool
    metrics: bool


class DryRun:
    """What tracing the forward pass and the loss on a feed's batches shows."""

    def __init__(self, group: ReplicaGroup, task: Task, model: keras.Model, feed: Feed) -> None:
        self._group, self._task, self._model, self._spec = group, task, model, feed.batch_spec
        try:
            with group.strategy.scope():
                if not model.built or not model.weights:
                    task.forward(model, _sample(feed), False)
                self._graph = self._trace().graph
        except InputError:
            raise
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            shapes = map_present(lambda spec: tuple(spec.shape), feed.batch_spec.x)
            raise InputError(
                f"The model does not fit the data, of shape {shapes}: {one_line(error)}"
            ) from error
        except TypeError as error:  # An `if` on a tensor, for one.
            raise InputError(f"The model cannot be traced{in_users_code(error)}") from error
        self._y, self.outputs = self._graph.structured_outputs
        self._check_activation()

    def sample(self) -> tuple[Any, Any]:
        """Labels and outputs of the right shapes."""
        return map_present(_zeros, (self._y, self.outputs))

    def compilation(
        self, wanted: bool | None, synchronized: bool, metrics_compile: bool
    ) -> Compilation:
        """By a fixed rule, so that every worker and every rerun chooses alike."""
        leaves = [spec for spec in tf.nest.flatten(self._spec) if spec is not None]
        # XLA compiles again for each new shape.
        static = all(
            isinstance(s, tf.TensorSpec) and s.shape[1:].is_fully_defined() for s in leaves
        )
        group, model = self._group, wanted
        reduces, ops = synchronized and group.replicas > 1, ops_of(self._graph)
        if wanted and reduces:
            raise InputError(
                "XLA cannot hold synchronized BatchNormalization, which replica_invariant implies. "
                "Drop jit_compile."
            )
        if wanted and is_op_determinism_enabled() and "MaxPool" in ops:
            raise InputError("XLA has no deterministic gradient for max pooling. Drop jit_compile.")
        # XLA for a GPU cannot reach an int32 variable, which lives on the host, and its
        # scatters are not deterministic.
        reachable = not group.on_gpu or all(v.dtype != "int32" for v in self._model.variables)
        free = not (group.on_gpu and is_op_determinism_enabled())
        if model is None:
            numeric = all(spec.dtype != tf.string for spec in leaves)
            # A compiled backward pass gives all gradients at once, so no bucket could go early.
            overlaps = group.replicas > 1 and bucket_count(self._model.trainable_weights) > 1
            model = static and numeric and reachable and not reduces and not overlaps
            allowed = xla_ops.FOR_GPUS if group.on_gpu and free else xla_ops.FOR_ANY_DEVICE
            model = model and ops <= allowed
        update = wanted is not False
        return Compilation(
            model, update, update and static and metrics_compile and reachable and free
        )

    def _trace(self) -> Any:
        def dry_run(batch: Batch) -> tuple[Any, Any]:
            outputs = forward(self._task, self._model, batch, training=batch.y is not None)
            if batch.y is None:
                return None, outputs
            y, outputs = self._task.align_labels(batch.y, outputs)
            self._task.weighted_losses(y, outputs, batch.weight)
            return y, outputs

        return tf.function(dry_run, autograph=False).get_concrete_function(self._spec)

    def _check_activation(self) -> None:
        from_logits = getattr(self._task, "from_logits", None)
        if from_logits is None or self._y is None or not tf.is_tensor(self.outputs):
            return
        op = self._graph.outputs[-1].op
        while op.type in xla_ops.RESHAPING:
            op = op.inputs[0].op
        if from_logits and op.type in ("Sigmoid", "Softmax"):
            raise InputError(
                f"The model already ends in a {op.type.lower()}, but the task takes logits. Remove "
                "that activation, or set from_logits=False (--from_logits=false)."
            )
        if not from_logits and op.type in ("BiasAdd", "MatMul"):
            raise InputError("from_logits is false, but the model ends without an activation.")


def _zeros(spec: Any) -> tf.Tensor:
    return tf.zeros([size or 1 for size in spec.shape], spec.dtype)


def _sample(feed: Feed) -> Any:
    """Inputs to build the model on. Real ones only if need be: taking them advances a shuffle."""
    specs = tf.nest.flatten(feed.batch_spec.x)
    if all(isinstance(s, tf.TensorSpec) and s.shape[1:].is_fully_defined() for s in specs):
        return map_present(_zeros, feed.batch_spec.x)
    return feed.peek().x
