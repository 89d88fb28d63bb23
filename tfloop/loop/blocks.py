"""Graph-side parts that training and validation share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.data.batch import Batch, offering, share
from tfloop.data.feeds import Feed
from tfloop.data.loader import map_present
from tfloop.loop.tasks import Task


class Intake:
    """Takes batches from a feed's iterator inside a graph, and deals them to the local replicas."""

    def __init__(self, team: Team, feed: Feed) -> None:
        self._team, self.unpack = team, feed.unpack
        self._shared, self._may_end = feed.shared, feed.batches is None and not feed.endless
        # Feeds with the same signature can share a traced graph.
        self.signature = (self._shared, self._may_end, str(feed.element_spec))

    def each_batch(
        self, iterator: Any, limit: tf.Tensor, step: Callable[[list[Batch]], Any]
    ) -> tf.Tensor:
        """Runs `step` on up to `limit` batches.

        Returns:
            How many batches there were, the seconds spent waiting for them, and a checksum of
            their labels, by which workers can tell that they read the same batches.
        """

        def take(element: Any) -> tf.Tensor:
            batch = self.unpack(element)
            step(self.deal(batch))
            return self._checksum(batch)

        def body(taken: Any, waited: Any, checksum: Any, more: Any) -> tuple[Any, ...]:
            with tf.control_dependencies([taken]):
                asked = tf.timestamp()
            with tf.control_dependencies([asked]):
                got = iterator.get_next_as_optional() if self._may_end else iterator.get_next()
            more = got.has_value() if self._may_end else more
            arrived = more if self._may_end else _first_tensor(got)
            with tf.control_dependencies([arrived]):
                waited += tf.timestamp() - asked
            if self._may_end:
                checksum += tf.cond(more, lambda: take(got.get_value()), lambda: zero)
            else:
                checksum += take(got)
            return taken + tf.cast(more, tf.int32), waited, checksum, more

        zero = tf.constant(0, tf.float64)
        taken, waited, checksum, _ = tf.while_loop(
            lambda taken, _waited, _checksum, more: more & (taken < limit),
            body,
            (0, zero, zero, True),
            parallel_iterations=1,
        )
        return tf.stack([tf.cast(taken, tf.float64), waited, checksum])

    def deal(self, batch: Batch) -> list[Batch]:
        """Each local replica's rows. They differ in number by one at most, and may be none."""
        team = self._team
        parts, first = (
            (team.replicas, team.first_replica) if self._shared else (team.local_replicas, 0)
        )
        if parts == 1:
            return [batch]
        ranges = [share(rows_of(batch), parts, first + r) for r in range(team.local_replicas)]
        return [map_present(lambda t, s=slice(*span): t[s], batch) for span in ranges]

    def _checksum(self, batch: Batch) -> tf.Tensor:
        labels = tf.nest.flatten(batch.y)[0]
        if self._team.workers == 1 or not self._shared or not isinstance(labels, tf.Tensor):
            return tf.constant(0, tf.float64)
        digest = tf.fingerprint(labels[None])
        return tf.cast(tf.bitcast(digest[0, :4], tf.int32), tf.float64)


def traced(function: Callable[..., Any], *arguments: Any, xla: bool = False) -> Any:
    """`function` as a `tf.function`, with its first arguments bound.

    As a partial it has its own count of traces, so that TensorFlow does not take one trace for
    each of several replicas or trainers for retracing, and warn.
    """
    bound = functools.partial(function, *arguments)
    bound.__name__ = function.__name__  # type: ignore[attr-defined]
    return tf.function(bound, jit_compile=xla or None, autograph=False)


def _first_tensor(structure: Any) -> tf.Tensor:
    return next(t for t in tf.nest.flatten(structure, expand_composites=True) if t is not None)


def rows_of(batch: Batch) -> Any:
    first = tf.nest.flatten(batch.x)[0]
    return tf.shape(first)[0] if first.shape[0] is None else first.shape[0]


def forward(task: Task, model: Any, batch: Batch, training: bool) -> Any:
    """The outputs for a batch, in float32 whatever the model computes in."""
    with offering(batch.draws):
        outputs = task.forward(model, batch.x, training)
    half = (tf.float16, tf.bfloat16)
    return map_present(lambda t: tf.cast(t, tf.float32) if t.dtype in half else t, outputs)


class Snapshot:
    """The values of some variables at one moment of a step."""

    def __init__(self, variables: Sequence[tf.Variable], values: Any = None) -> None:
        self._variables = variables
        self.values = [v.read_value() for v in variables] if values is None else values

    def restore_unless(self, keep: tf.Tensor) -> None:
        for variable, value in zip(self._variables, self.values):
            variable.assign(tf.where(keep, variable, value))
