"""A batch's way from the host to the replicas: each gets its own rows, on its own device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch
from tfloop.data.feeds.dealer import Dealer, Delivery
from tfloop.data.feeds.device_prefetch import BATCHES_AHEAD, DevicePrefetcher
from tfloop.data.transforms.chain import TransformChain
from tfloop.util.graphs import can_read_clock, plain_variable
from tfloop.util.nested import Nested

# A `tf.data.Iterator` of whole elements or, where batches are prefetched to the devices,
# TensorFlow's iterator whose `get_next` returns a list with an `_Upload` for each device.
BatchIterator: TypeAlias = Any
# Returns the batch in an element of a data set, or the batch of specs in the element's spec.
Unpack: TypeAlias = Callable[[Nested], Batch]
# Traces one step, given the batch of each local replica.
Step: TypeAlias = Callable[[list[Batch]], object]


class _Upload(NamedTuple):
    """What is prefetched to a device.

    Attributes:
        batch: The rows of that device's replica.
        counts: For the whole batch, float64 [seconds waited, label checksum, 1 for a dummy batch].
    """

    batch: Batch
    counts: tf.Tensor


class _Totals(NamedTuple):
    """The variables that accumulate statistics over the batches of a block of steps.

    Attributes:
        step_wait: The seconds for which steps waited for their batches.
        counts: The sums of [seconds that uploads waited, label checksum, 1 for a dummy batch].
    """

    step_wait: tf.Variable
    counts: tf.Variable


class BatchDistributor:
    """Divides a data set's batches among the local replicas, and transforms them on the devices.

    Dense numeric batches are divided in the input pipeline and prefetched to the devices. Other
    batches, and all batches if the host is itself a replica, are divided inside the step.

    Args:
        group: The replicas.
        element_spec: The `element_spec` of the data sets that it will be given.
        unpack: Returns the `Batch` in an element.
        delivery: Whether the elements are global batches, this worker's rows, or its own batches.
        may_end: Whether the data has an unknown length, so that any fetch may find its end.
        transforms: What is done to each replica's rows on its device.

    Attributes:
        signature: A value that is equal for distributors that can share a traced graph.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        element_spec: Nested,
        unpack: Unpack,
        *,
        delivery: Delivery,
        may_end: bool,
        transforms: TransformChain,
    ) -> None:
        self._group = group
        self._unpack = unpack
        self._may_end = may_end
        self._transforms = transforms
        self._dealer = Dealer(group, delivery, transforms.extra_rows)
        self._has_stand_ins = delivery is Delivery.OWN_BATCHES
        self._compares_labels = delivery is Delivery.WHOLE_BATCHES and group.workers > 1
        self._prefetches = _is_dense_numbers(unpack(element_spec)) and not group.on_host
        self._prefetcher = DevicePrefetcher(group.devices, group.host)
        # The last data set and its uploads are kept, so that its next pass traces nothing.
        self._last_dataset: tf.data.Dataset | None = None
        self._last_uploads: tf.data.Dataset | None = None
        self._reads_clock = can_read_clock()
        self.signature = (delivery, may_end, str(element_spec), self._reads_clock, transforms)

    def iterator(self, dataset: tf.data.Dataset) -> BatchIterator:
        """Returns an iterator over a data set, for `next_batches` or `each_batch`."""
        with tf.device(self._group.host):
            if not self._prefetches:
                return iter(dataset)
            if dataset is not self._last_dataset:
                self._last_dataset = dataset
                self._last_uploads = self._uploads(dataset)
            return self._prefetcher.iterator(self._last_uploads)

    def next_batches(self, iterator: BatchIterator) -> list[Batch]:
        """Returns the next batch of each local replica. It runs in a graph."""
        with tf.device(self._group.host):
            fetched = iterator.get_next()
            if self._prefetches:
                batches = [upload.batch for upload in fetched]
            else:
                batches = self._dealer.deal(self._unpack(fetched))
        return self._transform(batches)

    def each_batch(self, iterator: BatchIterator, limit: tf.Tensor, step: Step) -> tf.Tensor:
        """Runs `step` on up to `limit` batches, and returns how many there were.

        It runs in a graph. The loop itself is on the host, so that no iteration waits for a GPU to
        evaluate its condition.
        """
        totals = self._totals  # Its variables must be made outside of the loop.

        def loop_body(taken: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            fetched = self._timed_fetch(iterator, totals, after=taken)
            if not self._may_end:
                self._run_step(step, fetched, totals)
                return taken + 1, stop
            optionals = fetched if self._prefetches else [fetched]

            def step_and_continue() -> tuple[tf.Tensor, tf.Tensor]:
                values = [_value_of(optional) for optional in optionals]
                self._run_step(step, values if self._prefetches else values[0], totals)
                return taken + 1, stop

            def end_loop() -> tuple[tf.Tensor, tf.Tensor]:
                return taken, taken

            return tf.cond(_has_value(optionals[0]), step_and_continue, end_loop)

        with tf.device(self._group.host):
            taken, _ = tf.while_loop(tf.less, loop_body, (0, limit), parallel_iterations=1)
        return taken

    def report(self, taken: tf.Tensor) -> tf.Tensor:
        """Returns float64 [real batches, seconds spent waiting, checksum] for a block.

        It runs in a graph, after `each_batch` has returned `taken`, and resets the totals for the
        next block of steps. Real batches are those that are not dummies. By the checksum of the
        labels, workers can tell that they read the same batches.
        """
        waited = self._totals.step_wait.read_value()
        counts = self._totals.counts.read_value()
        for total in self._totals:
            total.assign(np.zeros(total.shape))
        upload_wait, checksum, stand_ins = tf.unstack(counts)
        if self._prefetches:
            # A host that runs ahead of its GPUs waits for them too. That is no lack of input,
            # unless the uploads had to wait as well.
            waited = tf.minimum(waited, upload_wait)
        real_batches = tf.cast(taken, tf.float64) - stand_ins
        return tf.stack([real_batches, waited, checksum])

    @functools.cached_property
    def _totals(self) -> _Totals:
        return _Totals(
            step_wait=plain_variable(np.zeros(()), self._group.host),
            counts=plain_variable(np.zeros(3), self._group.devices[0]),
        )

    def _uploads(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns a data set that has, for each batch, an `_Upload` for each replica in turn."""

        @tf.autograph.experimental.do_not_convert
        def deal(
            requested_at: tf.Tensor, element: Nested, arrived_at: tf.Tensor
        ) -> tf.data.Dataset:
            batch = self._unpack(element)
            counts = self._counts(batch, upload_wait=arrived_at - requested_at)
            uploads = [_Upload(part, counts) for part in self._dealer.deal(batch)]
            singles = [tf.data.Dataset.from_tensors(upload) for upload in uploads]
            return functools.reduce(tf.data.Dataset.concatenate, singles)

        @tf.autograph.experimental.do_not_convert
        def read_clock(_: tf.Tensor) -> tf.Tensor:
            return self._now()

        # `zip` reads its inputs in order, so a timestamp is taken before and after each element.
        clock = tf.data.Dataset.from_tensors(0).repeat().map(read_clock)
        timed = tf.data.Dataset.zip((clock, dataset.prefetch(BATCHES_AHEAD), clock))
        return timed.flat_map(deal)

    def _timed_fetch(self, iterator: BatchIterator, totals: _Totals, after: tf.Tensor) -> Nested:
        """Returns the iterator's next element, and adds the seconds waited to `totals.step_wait`.

        If the data may end, it is wrapped in optionals. Nothing starts until `after` is computed.
        """
        with tf.device(self._group.host):
            with tf.control_dependencies([after]):
                requested_at = self._now()
            with tf.control_dependencies([requested_at]):
                fetched = iterator.get_next_as_optional() if self._may_end else iterator.get_next()
            with tf.control_dependencies([_first_tensor(fetched)]):
                arrived_at = self._now()
                totals.step_wait.assign_add(arrived_at - requested_at, read_value=False)
            if self._prefetches:
                return fetched
            # The step waits for the timestamp, which might else run after it and include its time.
            with tf.control_dependencies([arrived_at]):
                return tf.nest.map_structure(_identity, fetched, expand_composites=True)

    def _run_step(self, step: Step, fetched: Nested, totals: _Totals) -> None:
        """Runs `step` on a fetched element, and adds that batch's statistics to `totals.counts`."""
        counts = None
        if self._prefetches:
            batches = [upload.batch for upload in fetched]
            counts = fetched[0].counts
        else:
            with tf.device(self._group.host):
                batch = self._unpack(fetched)
                batches = self._dealer.deal(batch)
                if self._compares_labels or self._has_stand_ins:
                    counts = self._counts(batch, upload_wait=tf.constant(0, tf.float64))
        if counts is not None:
            with tf.device(totals.counts.device):
                totals.counts.assign_add(counts, read_value=False)
        step(self._transform(batches))

    def _transform(self, batches: list[Batch]) -> list[Batch]:
        """Applies the transforms to each local replica's batch, on that replica's device."""
        transformed = []
        for device, batch in zip(self._group.devices, batches):
            with tf.device(device):
                transformed.append(self._transforms.apply(batch))
        return transformed

    def _counts(self, batch: Batch, upload_wait: tf.Tensor) -> tf.Tensor:
        """Returns float64 [`upload_wait` in seconds, the labels' checksum, 1 for a dummy batch]."""
        is_stand_in = False if batch.real is None else ~batch.real
        return tf.stack([upload_wait, self._checksum(batch), tf.cast(is_stand_in, tf.float64)])

    def _checksum(self, batch: Batch) -> tf.Tensor:
        """Returns 32 bits of a hash of the batch's labels, or 0 if workers do not compare them."""
        labels = tf.nest.flatten(batch.y)[0]
        if not self._compares_labels or not isinstance(labels, tf.Tensor):
            return tf.constant(0, tf.float64)
        hash_bytes = tf.fingerprint(labels[None])
        return tf.cast(tf.bitcast(hash_bytes[0, :4], tf.int32), tf.float64)

    def _now(self) -> tf.Tensor:
        """Returns the time in seconds, or NaN if op determinism forbids `tf.timestamp`."""
        if self._reads_clock:
            return tf.timestamp()
        return tf.constant(np.nan, tf.float64)


def _is_dense_numbers(spec: Batch) -> bool:
    """Returns whether batches of this spec hold no strings, and nothing ragged or sparse."""
    leaves = [leaf for leaf in tf.nest.flatten(spec) if leaf is not None]
    return all(isinstance(leaf, tf.TensorSpec) and leaf.dtype != tf.string for leaf in leaves)


def _identity(leaf: tf.Tensor | None) -> tf.Tensor | None:
    """Passes a tensor through a new op, which takes on the current control dependencies."""
    if tf.is_tensor(leaf):
        return tf.identity(leaf)
    return leaf


def _first_tensor(structure: Nested) -> tf.Tensor:
    """Returns the first dense tensor that a structure is made of."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return next(leaf for leaf in leaves if leaf is not None)


def _has_value(optional: tf.experimental.Optional) -> tf.Tensor:
    """Returns whether an optional holds a value, with the op placed on the optional's device."""
    with tf.device(_first_tensor(optional).device):
        return optional.has_value()


def _value_of(optional: tf.experimental.Optional) -> Nested:
    """Returns the value in an optional, with the op placed on the optional's device."""
    with tf.device(_first_tensor(optional).device):
        return optional.get_value()
