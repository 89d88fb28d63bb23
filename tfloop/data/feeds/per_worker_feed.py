"""The feed of `PerWorker` data, whose shards may end at different times."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present
from tfloop.data.feeds.dealer import Delivery, take_rows
from tfloop.data.feeds.distributor import Unpack
from tfloop.data.feeds.feed import DatasetFeed, Feed, require_batches, require_dataset
from tfloop.data.per_worker import PerWorker
from tfloop.errors import InputError
from tfloop.run_dir.position import Position
from tfloop.util.nested import Nested


def per_worker_feed(
    group: ReplicaGroup, data: PerWorker, unpack: Unpack, spans_epochs: bool
) -> Feed:
    """Returns the feed of this worker's shard. For a lone worker it is a `DatasetFeed`."""
    context = tf.distribute.InputContext(group.workers, group.index, group.replicas)

    def shard(epoch: int) -> tf.data.Dataset:
        return require_dataset(data.function(epoch, context))

    if group.workers > 1:
        return ShardFeed(group, shard, unpack, spans_epochs)
    feed = DatasetFeed(group, shard, unpack, spans_epochs)
    feed.shards = 1
    return feed


class ShardFeed(Feed):
    """Feeds this worker's batches, and then repeats a dummy batch, the stand-in, for ever.

    So every worker can join every step of a block, and no step needs a message between the hosts.
    Stand-ins count in no loss or metric, and a step with only stand-ins changes nothing. After a
    block the workers compare their counts of real batches, to learn whether the pass is over.

    Args:
        group: The replicas.
        shard: A function from an epoch's number to this worker's batches.
        unpack: Converts an element of the shard to a `Batch`.
        spans_epochs: Whether the shard repeats, so that an epoch is some steps and not a pass.
    """

    delivery = Delivery.OWN_BATCHES
    batches = None

    def __init__(
        self,
        group: ReplicaGroup,
        shard: Callable[[int], tf.data.Dataset],
        unpack: Unpack,
        spans_epochs: bool,
    ) -> None:
        self._exchange = group.exchange
        self._shard = shard
        self.shards = group.workers
        first_shard = shard(1)
        require_batches(first_shard, unpack)
        is_finite = int(first_shard.cardinality()) != tf.data.INFINITE_CARDINALITY
        self.endless = not group.exchange.all_true(is_finite)
        stand_in = _stand_in(group, first_shard, unpack)
        self._stand_in = stand_in

        def unpack_with_real_flag(pair: tuple[Nested, tf.Tensor]) -> Batch:
            element, real = pair
            return unpack(element)._replace(real=real)

        def make_pass() -> tf.data.Dataset:
            return _padded(shard(1), stand_in)

        super().__init__(
            group, _padded(first_shard, stand_in), unpack_with_real_flag, spans_epochs, make_pass
        )

    def peek(self) -> Batch:
        """Returns the dummy batch, since this worker may have no batch."""
        return self.unpack((self._stand_in, None))

    def key(self, position: Position) -> tuple[int, int]:
        return position.epoch, position.in_epoch

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        dataset = self._shard(position.epoch)
        if self.spans_epochs:
            dataset = dataset.repeat()
        return _padded(dataset.skip(position.in_epoch), self._stand_in)

    def batches_of_all_workers(self, local_batches: int) -> int:
        """Returns the most real batches that any worker had. All workers must call it."""
        return int(self._exchange.largest([local_batches])[0])

    def most_batches(self, done: int) -> float:
        """Returns a limit on the next block's batches, so that it ends where the previous pass did.

        Steps beyond the end of a pass are wasted. If this pass turns out longer, the blocks start
        small there, and double in length. `done` counts the batches of this pass so far.
        """
        if self.spans_epochs or self.last_length is None:
            return super().most_batches(done)
        return max(abs(self.last_length - done), 1)


def _padded(shard: tf.data.Dataset, stand_in: Nested) -> tf.data.Dataset:
    """Returns a data set of (batch, True) for each batch, and then (stand_in, False) for ever."""
    real_pairs = tf.data.Dataset.zip((shard, tf.data.Dataset.from_tensors(True).repeat()))
    stand_in_pairs = tf.data.Dataset.from_tensors((stand_in, False)).repeat()
    return real_pairs.concatenate(stand_in_pairs)


def _stand_in(group: ReplicaGroup, shard: tf.data.Dataset, unpack: Unpack) -> Nested:
    """Returns a dummy element of one row that the model can take, even if this shard is empty.

    All workers must call it.
    """
    can_be_made_up = all(_can_be_made_up(spec) for spec in tf.nest.flatten(shard.element_spec))
    if not group.exchange.all_true(can_be_made_up):
        return _borrowed_row(group, shard)
    label_spec_ids = {id(spec) for spec in tf.nest.flatten(unpack(shard.element_spec).y)}
    random = np.random.default_rng(0)

    def make_up(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [1, *spec.shape[1:]]
        if id(spec) in label_spec_ids:
            return tf.zeros(shape, spec.dtype)
        if spec.dtype.is_floating:  # Constant rows would make a normalization divide by zero.
            return tf.cast(random.uniform(0.1, 1, shape), spec.dtype)
        return tf.ones(shape, spec.dtype)

    return tf.nest.map_structure(make_up, shard.element_spec)


def _can_be_made_up(spec: tf.TypeSpec) -> bool:
    """Returns whether a dummy row can be built from a spec: dense, numeric and of known shape."""
    if not isinstance(spec, tf.TensorSpec) or spec.dtype == tf.string:
        return False
    return spec.shape[1:].is_fully_defined()


def _borrowed_row(group: ReplicaGroup, shard: tf.data.Dataset) -> Nested:
    """Returns the first row of the first worker that has one. All workers must call it."""
    no_worker = group.workers
    offering_worker = no_worker
    offered = []
    for element in shard.take(1):
        row = map_present(lambda tensor: take_rows(tensor, 0, 1), element)
        offering_worker = group.index
        # A sparse or ragged tensor travels as the dense tensors that it is made of.
        for tensor in tf.nest.flatten(row, expand_composites=True):
            offered.append((tensor.dtype.name, tf.io.serialize_tensor(tensor).numpy().hex()))
    lender = int(group.exchange.smallest(offering_worker))
    if lender == no_worker:
        raise InputError("The data set holds no batch on any worker.")
    received = group.exchange.json_from(lender, offered)
    tensors = [tf.io.parse_tensor(bytes.fromhex(data), dtype) for dtype, data in received]
    return tf.nest.pack_sequence_as(shard.element_spec, tensors, expand_composites=True)
