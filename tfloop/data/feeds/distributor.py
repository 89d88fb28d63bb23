"""A batch's way from the host to the replicas: each gets its own rows, on its own device."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import transforms
from tfloop.data.batch import Batch, map_present, rows_of
from tfloop.data.feeds.device_prefetch import BATCHES_AHEAD, DevicePrefetcher
from tfloop.util.graphs import can_read_clock, plain_variable

# With batches of their own, workers number their rows this far apart, so that dropout differs.
_ROWS_OF_A_WORKER = 1 << 24


class Delivery(enum.Enum):
    """What each worker's data set gives it."""

    WHOLE_BATCHES = "every global batch, of which it uses only its own rows"
    OWN_ROWS = "its own rows of every global batch, with that batch's size in `total`"
    OWN_BATCHES = "batches of its own, which are stand-ins where `real` is false"


class BatchDistributor:
    """Deals the elements of data sets of one form to the local replicas.

    Dense numbers are cut in the input pipeline and prefetched to the devices. Anything else, and
    all that stays on the host anyway, is cut on the host inside the step.

    Args:
        group: The replicas.
        element_spec: The form of the elements.
        unpack: Gives the `Batch` in an element.
        delivery: What the elements are to this worker.
        may_end: Whether the end of the data comes unannounced.

    Attributes:
        signature: It is equal for data sets that can share a traced graph.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        element_spec: Any,
        unpack: Callable[[Any], Batch],
        *,
        delivery: Delivery,
        may_end: bool,
    ) -> None:
        self._group = group
        self._unpack = unpack
        self._delivery = delivery
        self._may_end = may_end
        dense = all(
            spec is None or (isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string)
            for spec in tf.nest.flatten(unpack(element_spec))
        )
        self._prefetches = dense and not group.on_host
        self._prefetcher = DevicePrefetcher(group.devices, group.host)
        self._last_dataset: tf.data.Dataset | None = None
        self._last_dealt: tf.data.Dataset | None = None
        self._timed = can_read_clock()
        self.signature = (delivery, may_end, str(element_spec), self._timed)

    def iterator(self, dataset: tf.data.Dataset) -> Any:
        """Returns what `next_batches` and `each_batch` take."""
        with tf.device(self._group.host):
            if not self._prefetches:
                return iter(dataset)
            if dataset is not self._last_dataset:
                self._last_dataset = dataset
                self._last_dealt = self._dealt(dataset)
            return self._prefetcher.iterator(self._last_dealt)

    def _dealt(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns each replica's part of each batch in turn, with the notes on that batch."""

        def parts(asked: tf.Tensor, element: Any, arrived: tf.Tensor) -> tf.data.Dataset:
            batch = self._unpack(element)
            notes = self._notes(batch, arrived - asked)
            each = (tf.data.Dataset.from_tensors((part, notes)) for part in self._deal(batch))
            return functools.reduce(tf.data.Dataset.concatenate, each)

        plain = tf.autograph.experimental.do_not_convert
        clock = tf.data.Dataset.from_tensors(0).repeat().map(plain(lambda _: self._now()))
        timed = tf.data.Dataset.zip((clock, dataset.prefetch(BATCHES_AHEAD), clock))
        return timed.flat_map(plain(parts))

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
                    if self._compares or self._delivery is Delivery.OWN_BATCHES:
                        noted = self._notes(batch, tf.constant(0, tf.float64))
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
        """In a graph, after a block: float64 [real batches, seconds spent waiting, checksum].

        By the checksum of the labels, workers can tell that they read the same batches.
        """
        waited, notes = (tally.read_value() for tally in self._tallies)
        for tally in self._tallies:
            tally.assign(np.zeros(tally.shape))
        # A host that runs ahead of its GPUs waits for them too. That is no lack of input, unless
        # the uploads had to wait as well.
        upload_wait, checksum, stand_ins = tf.unstack(notes)
        if self._prefetches:
            waited = tf.minimum(waited, upload_wait)
        return tf.stack([tf.cast(taken, tf.float64) - stand_ins, waited, checksum])

    @functools.cached_property
    def _tallies(self) -> tuple[tf.Variable, tf.Variable]:
        """The variables that sum a block's seconds of waiting for batches, and their notes."""
        waited = plain_variable(np.zeros(()), self._group.host)
        notes = plain_variable(np.zeros(3), self._group.devices[0])
        return waited, notes

    @property
    def _compares(self) -> bool:
        return self._delivery is Delivery.WHOLE_BATCHES and self._group.workers > 1

    def _now(self) -> tf.Tensor:
        return tf.timestamp() if self._timed else tf.constant(np.nan, tf.float64)

    def _deal(self, batch: Batch) -> list[Batch]:
        """Each local replica's rows, cut as `np.array_split` would.

        A replica for which none is left gets another's row as a stand-in, since not every GPU
        kernel takes an empty batch.
        """
        rows = batch._replace(total=None, real=None)
        if self._group.replicas == 1:
            return [rows._replace(first=tf.constant(0, tf.int64))]
        edges = self._edges(batch)
        own_edges = edges if self._delivery is Delivery.WHOLE_BATCHES else edges - edges[0]
        starts = _minimum(own_edges[:-1], rows_of(batch) - 1)
        stops = _maximum(own_edges[1:], starts + 1)
        first = tf.cast(edges, tf.int64)
        real = tf.greater(edges[1:], edges[:-1])
        if self._delivery is Delivery.OWN_BATCHES:
            first += self._group.index * _ROWS_OF_A_WORKER
            real &= batch.real
        return [
            _part(rows, starts[r], stops[r])._replace(first=first[r], real=real[r])
            for r in range(self._group.local_replicas)
        ]

    def _edges(self, batch: Batch) -> Any:
        """Returns the rows at which the local replicas' shares begin, and where the last ends."""
        group = self._group
        total = batch.total if self._delivery is Delivery.OWN_ROWS else rows_of(batch)
        numbers = np.arange(group.local_replicas + 1, dtype=np.int32)
        if self._delivery is Delivery.OWN_BATCHES:
            sharers = group.local_replicas
        else:
            sharers = group.replicas
            numbers += group.first_replica
        return numbers * (total // sharers) + _minimum(numbers, total % sharers)

    def _transformed(self, batches: list[Batch]) -> list[Batch]:
        done = []
        for device, batch in zip(self._group.devices, batches):
            with tf.device(device):
                done.append(transforms.applied(batch))
        return done

    def _notes(self, batch: Batch, upload_wait: tf.Tensor) -> tf.Tensor:
        """Returns the upload's wait for a batch, its checksum, and 1 if it is a stand-in."""
        stand_in = False if batch.real is None else ~batch.real
        return tf.stack([upload_wait, self._checksum(batch), tf.cast(stand_in, tf.float64)])

    def _checksum(self, batch: Batch) -> tf.Tensor:
        labels = tf.nest.flatten(batch.y)[0]
        if not self._compares or not isinstance(labels, tf.Tensor):
            return tf.constant(0, tf.float64)
        digest = tf.fingerprint(labels[None])
        return tf.cast(tf.bitcast(digest[0, :4], tf.int32), tf.float64)


def _minimum(first: Any, second: Any) -> Any:
    """Keeps to NumPy where it can, so that a batch of a fixed size has parts of fixed sizes."""
    if tf.is_tensor(first) or tf.is_tensor(second):
        return tf.minimum(first, second)
    return np.minimum(first, second)


def _maximum(first: Any, second: Any) -> Any:
    return -_minimum(-first, -second)


def _part(batch: Batch, start: Any, stop: Any) -> Batch:
    cut = functools.partial(take_rows, start=start, stop=stop)
    if batch.mix is None:
        return map_present(cut, batch)
    rest = map_present(cut, batch._replace(x=None, scale=None))
    return rest._replace(x=batch.x[start : stop + 1], scale=batch.scale[start : stop + 1])


def take_rows(tensor: Any, start: Any, stop: Any) -> Any:
    """Returns some rows of a dense, ragged or sparse tensor."""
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
