"""A batch's way from the host to the replicas: each gets its own rows, on its own device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.multi_device_iterator_ops import OwnedMultiDeviceIterator
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import transforms
from tfloop.data.batch import Batch, map_present, rows_of

# Batches that wait on each device, so that an upload overlaps the steps before it.
_AHEAD = 2


class BatchDistributor:
    """Deals the elements of data sets of one form to the local replicas.

    Dense numbers are cut in the input pipeline and prefetched to the devices. Anything else, and
    all that stays on the host anyway, is cut on the host inside the step.

    Args:
        unpack: From an element to its `Batch`.
        shared: Whether each worker sees whole global batches, and not just its own rows.
        may_end: Whether the end of the data comes unannounced.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        element_spec: Any,
        unpack: Callable[[Any], Batch],
        *,
        shared: bool,
        may_end: bool,
    ) -> None:
        self._group, self._unpack, self._shared, self._may_end = group, unpack, shared, may_end
        dense = all(
            spec is None or (isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string)
            for spec in tf.nest.flatten(unpack(element_spec))
        )
        self._prefetches = dense and group.host not in group.devices
        # tf.timestamp raises under op determinism.
        self._timed = not is_op_determinism_enabled()
        # Data sets with the same signature can share a traced graph.
        self.signature = (shared, may_end, str(element_spec), self._timed)

    def iterator(self, dataset: tf.data.Dataset) -> Any:
        """What `next_batches` and `each_batch` take."""
        if not self._prefetches:
            with tf.device(self._group.host):
                return iter(dataset)

        def parts(asked: tf.Tensor, element: Any, got: tf.Tensor) -> tf.data.Dataset:
            batch = self._unpack(element)
            notes = tf.stack([got - asked, self._checksum(batch)])
            each = (tf.data.Dataset.from_tensors((part, notes)) for part in self._deal(batch))
            return functools.reduce(tf.data.Dataset.concatenate, each)

        plain = tf.autograph.experimental.do_not_convert
        with tf.device(self._group.host):
            clock = tf.data.Dataset.from_tensors(0).repeat().map(plain(lambda _: self._now()))
            timed = tf.data.Dataset.zip((clock, dataset.prefetch(_AHEAD), clock))
            dealt = timed.flat_map(plain(parts))
            iterator = OwnedMultiDeviceIterator(
                dealt, self._group.devices, _AHEAD, _AHEAD, self._group.host
            )
        iterator.dataset = dealt  # Or the Python functions in it would be collected.
        return iterator

    def next_batches(self, iterator: Any) -> list[Batch]:
        """In a graph: the next batch of each local replica."""
        with tf.device(self._group.host):
            got = iterator.get_next()
            parts = [part for part, _ in got] if self._prefetches else self._deal(self._unpack(got))
        return self._transformed(parts)

    def each_batch(
        self, iterator: Any, limit: tf.Tensor, step: Callable[[list[Batch]], Any]
    ) -> tf.Tensor:
        """In a graph: runs `step` on up to `limit` batches, and returns how many there were.

        The loop itself runs on the host, so that no turn waits for a GPU to tell whether to go on.
        """
        host = self._group.host
        waited, notes = self._tallies

        def take(got: Any) -> None:
            if self._prefetches:
                batches, noted = [part for part, _ in got], got[0][1]
            else:
                with tf.device(host):
                    batch = self._unpack(got)
                    batches, noted = self._deal(batch), None
                    if self._compares:
                        noted = tf.stack([tf.constant(0, tf.float64), self._checksum(batch)])
            if noted is not None:
                with tf.device(notes.device):
                    notes.assign_add(noted, read_value=False)
            step(self._transformed(batches))

        def body(taken: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with tf.device(host):
                with tf.control_dependencies([taken]):
                    asked = self._now()
                with tf.control_dependencies([asked]):
                    got = iterator.get_next_as_optional() if self._may_end else iterator.get_next()
                with tf.control_dependencies(_tensors(got)[:1]):
                    waited.assign_add((arrived := self._now()) - asked, read_value=False)
                if not self._prefetches:
                    # Or the clock may queue behind the step's ops, and count their time.
                    with tf.control_dependencies([arrived]):
                        got = tf.nest.map_structure(_again, got, expand_composites=True)
            if not self._may_end:
                take(got)
                return taken + 1, stop
            options = got if self._prefetches else [got]

            def go_on() -> tuple[tf.Tensor, tf.Tensor]:
                values = [_where_it_is(option, option.get_value) for option in options]
                take(values if self._prefetches else values[0])
                return taken + 1, stop

            more = _where_it_is(options[0], options[0].has_value)
            return tf.cond(more, go_on, lambda: (taken, taken))

        with tf.device(host):
            return tf.while_loop(tf.less, body, (0, limit), parallel_iterations=1)[0]

    def report(self, taken: tf.Tensor) -> tf.Tensor:
        """In a graph, after a block: float64 [batches, seconds spent waiting, checksum].

        By the checksum of the labels, workers can tell that they read the same batches.
        """
        waited, notes = (tally.read_value() for tally in self._tallies)
        for tally in self._tallies:
            tally.assign(np.zeros(tally.shape))
        # A host that runs ahead of its GPUs waits for them too. That is no lack of input, unless
        # the uploads had to wait as well.
        waited = tf.minimum(waited, notes[0]) if self._prefetches else waited
        return tf.stack([tf.cast(taken, tf.float64), waited, notes[1]])

    @functools.cached_property
    def _tallies(self) -> tuple[tf.Variable, tf.Variable]:
        """The seconds that the loop waited; and those that the uploads did, with the checksum."""
        made = []
        for device, shape in ((self._group.host, ()), (self._group.devices[0], (2,))):
            # Not tf.Variable, which would be mirrored if the caller is in a strategy's scope.
            with tf.init_scope(), tf.device(device):
                made.append(ResourceVariable(np.zeros(shape), trainable=False))
        return made[0], made[1]

    @property
    def _compares(self) -> bool:
        return self._shared and self._group.workers > 1

    def _now(self) -> tf.Tensor:
        return tf.timestamp() if self._timed else tf.constant(np.nan, tf.float64)

    def _deal(self, batch: Batch) -> list[Batch]:
        """Each local replica's rows, cut as `np.array_split` would.

        A replica for which none is left gets another's row as a stand-in, since not every GPU
        kernel takes an empty batch.
        """
        group, held = self._group, rows_of(batch)
        total, batch = held if self._shared else batch.total, batch._replace(total=None)
        if group.replicas == 1:
            return [batch._replace(first=tf.constant(0, tf.int64))]
        numbers = np.arange(group.local_replicas + 1, dtype=np.int32) + group.first_replica
        least: Any = np.minimum if isinstance(total, int) else tf.minimum
        edges = numbers * (total // group.replicas) + least(numbers, total % group.replicas)
        own = edges if self._shared else edges - edges[0]
        starts = least(own[:-1], held - 1)
        stops = -least(-own[1:], -starts - 1)
        first, real = tf.cast(edges, tf.int64), tf.greater(edges[1:], edges[:-1])
        return [
            _part(batch, starts[r], stops[r])._replace(first=first[r], real=real[r])
            for r in range(group.local_replicas)
        ]

    def _transformed(self, batches: list[Batch]) -> list[Batch]:
        done = []
        for device, batch in zip(self._group.devices, batches):
            with tf.device(device):
                done.append(transforms.applied(batch))
        return done

    def _checksum(self, batch: Batch) -> tf.Tensor:
        labels = tf.nest.flatten(batch.y)[0]
        if not self._compares or not isinstance(labels, tf.Tensor):
            return tf.constant(0, tf.float64)
        digest = tf.fingerprint(labels[None])
        return tf.cast(tf.bitcast(digest[0, :4], tf.int32), tf.float64)


def _part(batch: Batch, start: Any, stop: Any) -> Batch:
    if batch.mix is None:
        return map_present(functools.partial(_rows, start, stop), batch)
    rest = map_present(functools.partial(_rows, start, stop), batch._replace(x=None, scale=None))
    return rest._replace(x=batch.x[start : stop + 1], scale=batch.scale[start : stop + 1])


def _rows(start: Any, stop: Any, tensor: Any) -> Any:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[start:stop]
    rest = tensor.shape.rank - 1
    begin = tf.pad(tf.cast([start], tf.int64), [[0, rest]])
    size = tf.concat([tf.cast([stop - start], tf.int64), tensor.dense_shape[1:]], 0)
    part = tf.sparse.slice(tensor, begin, size)
    part.set_shape([None, *tensor.shape[1:]])
    return part


def _again(value: Any) -> Any:
    return tf.identity(value) if tf.is_tensor(value) else value


def _tensors(structure: Any) -> list[tf.Tensor]:
    return [t for t in tf.nest.flatten(structure, expand_composites=True) if t is not None]


def _where_it_is(optional: Any, method: Callable[[], Any]) -> Any:
    with tf.device(_tensors(optional)[0].device):
        return method()
