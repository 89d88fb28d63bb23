"""A dry run of the model on the data's shapes: it builds, checks the fit, and decides on XLA."""

import dataclasses
import functools

import keras
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present
from tfloop.data.feeds.feed import Feed
from tfloop.errors import InputError, location_and_message, one_line
from tfloop.loop.state.metric_set import Sample
from tfloop.loop.steps import xla_ops
from tfloop.loop.steps.blocks import forward, only_batch_size_varies
from tfloop.loop.steps.gradient_sums import bucket_count
from tfloop.tasks import Task
from tfloop.util.graphs import ops_of
from tfloop.util.nested import Nested


@dataclasses.dataclass(frozen=True)
class Compilation:
    """Which parts of a training step XLA compiles.

    Attributes:
        model: The forward and backward passes.
        update: The update of the weights: averaging, clipping and the optimizer.
        metrics: The metrics' updates, in one function with the update of the weights.
    """

    model: bool
    update: bool
    metrics: bool


class DryRun:
    """A trace of the forward pass and the loss on a feed's batches, and what it shows.

    The trace is made once, when a method first needs it. That builds a model that is not built.
    """

    def __init__(self, group: ReplicaGroup, task: Task, model: keras.Layer, feed: Feed) -> None:
        self._group = group
        self._task = task
        self._model = model
        self._feed = feed

    def check(self) -> None:
        """Makes the trace now, and so raises InputError if model, task and data do not fit."""
        _ = self._graph

    @property
    def outputs(self) -> Nested:
        """The model's outputs, as symbolic tensors."""
        return self._graph.structured_outputs.outputs

    def sample(self) -> Sample:
        """Returns labels and outputs of the right shapes and types, filled with zeros."""
        return map_present(_zeros, self._graph.structured_outputs)

    def compilation(
        self, wanted: bool | None, synchronized: bool, metrics_compile: bool
    ) -> Compilation:
        """Decides what XLA compiles, by a fixed rule, so that all workers and reruns choose alike.

        Args:
            wanted: The option `jit_compile`. With None, the model is compiled if its ops and
                shapes suit XLA.
            synchronized: Whether some layer takes its statistics over all replicas.
            metrics_compile: Whether XLA can compile the update of every metric.
        """
        ops = ops_of(self._graph)
        model_reduces = synchronized and self._group.replicas > 1
        if wanted and model_reduces:
            raise InputError(
                "XLA cannot hold synchronized BatchNormalization, which replica_invariant implies. "
                "Drop jit_compile."
            )
        if wanted and is_op_determinism_enabled() and "MaxPool" in ops:
            raise InputError("XLA has no deterministic gradient for max pooling. Drop jit_compile.")

        specs = [spec for spec in tf.nest.flatten(self._feed.batch_spec) if spec is not None]
        # XLA compiles again for each new shape.
        fixed_shapes = all(only_batch_size_varies(spec) for spec in specs)
        feasible = fixed_shapes and xla_ops.can_reach(self._group, self._model.variables)
        may_scatter = xla_ops.may_scatter(self._group)

        compile_model = wanted
        if compile_model is None:
            has_text = any(spec.dtype == tf.string for spec in specs)
            compile_model = (
                feasible
                and not has_text
                and not model_reduces
                and not self._sums_in_buckets()
                and ops <= xla_ops.for_models(self._group)
            )
        compile_update = wanted is not False
        compile_metrics = compile_update and feasible and metrics_compile and may_scatter
        return Compilation(model=compile_model, update=compile_update, metrics=compile_metrics)

    def _sums_in_buckets(self) -> bool:
        """Tells whether the gradients are all-reduced in buckets, during the backward pass.

        A compiled backward pass returns all gradients at once, so no bucket could be sent early.
        """
        return self._group.replicas > 1 and bucket_count(self._model.trainable_weights) > 1

    @functools.cached_property
    def _graph(self) -> tf.Graph:
        """The graph of the forward pass and the loss, whose outputs are a `Sample`.

        Reading it raises InputError if model, task and data do not fit.
        """
        try:
            with self._group.strategy.scope():
                if not self._model.built or not self._model.weights:
                    self._task.forward(self._model, _inputs_to_build_on(self._feed), False)
                graph = self._trace()
        except InputError:
            raise
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            shapes = map_present(lambda spec: tuple(spec.shape), self._feed.batch_spec.x)
            raise InputError(
                f"The model does not fit the data, of shape {shapes}: {one_line(error)}"
            ) from error
        except TypeError as error:  # An `if` on a tensor, for one.
            raise InputError(f"The model cannot be traced{location_and_message(error)}") from error
        _check_activation(self._task, graph)
        return graph

    def _trace(self) -> tf.Graph:
        """Traces the model as for training if the batches have labels, and else as to predict."""

        def dry_run(batch: Batch) -> Sample:
            outputs = forward(self._task, self._model, batch, training=batch.y is not None)
            if batch.y is None:
                return Sample(None, outputs)
            y, outputs = self._task.align_labels(batch.y, outputs)
            self._task.weighted_losses(y, outputs, batch.weight)  # For its checks and its ops.
            return Sample(y, outputs)

        function = tf.function(dry_run, autograph=False)
        return function.get_concrete_function(self._feed.batch_spec).graph


def _check_activation(task: Task, graph: tf.Graph) -> None:
    """Raises InputError if the model ends in probabilities but the task takes logits.

    It also raises in the reverse case.
    """
    from_logits = getattr(task, "from_logits", None)
    y, outputs = graph.structured_outputs
    if from_logits is None or y is None or not tf.is_tensor(outputs):
        return
    last_op = graph.outputs[-1].op
    while last_op.type in xla_ops.RESHAPING:
        last_op = last_op.inputs[0].op
    if from_logits and last_op.type in ("Sigmoid", "Softmax"):
        raise InputError(
            f"The model already ends in a {last_op.type.lower()}, but the task takes logits. "
            "Remove that activation, or set from_logits=False (--from_logits=false)."
        )
    if not from_logits and last_op.type in ("BiasAdd", "MatMul"):
        raise InputError("from_logits is false, but the model ends without an activation.")


def _inputs_to_build_on(feed: Feed) -> Nested:
    """Returns zeros in the shape of the inputs or, if that is not known, the first real inputs.

    Real ones are the last resort, since taking them advances a shuffle.
    """
    specs = feed.batch_spec.x
    if all(only_batch_size_varies(spec) for spec in tf.nest.flatten(specs)):
        return map_present(_zeros, specs)
    return feed.peek().x


def _zeros(like: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
    """Returns zeros of the same type and shape, with 1 for each size that is not known."""
    return tf.zeros([size or 1 for size in like.shape], like.dtype)
