"""The feed of `PerWorker` data, whose shards may end at different times."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present
from tfloop.data.feeds.distributor import Delivery, take_rows
from tfloop.data.feeds.feed import DatasetFeed, Feed, made_by_user, require_batches
from tfloop.data.per_worker import PerWorker
from tfloop.errors import InputError
from tfloop.run_dir.position import Position


def per_worker_feed(
    group: ReplicaGroup, data: PerWorker, unpack: Callable[[Any], Batch], running: bool
) -> Feed:
    """Returns the feed of this worker's shard. A worker that is alone needs no special one."""
    context = tf.distribute.InputContext(group.workers, group.index, group.replicas)

    def shard(epoch: int) -> tf.data.Dataset:
        return made_by_user(data.function(epoch, context))

    if group.workers > 1:
        return ShardFeed(group, shard, unpack, running)
    feed = DatasetFeed(group, shard, unpack, running)
    feed.shards = 1
    return feed


class ShardFeed(Feed):
    """This worker's batches, and after them a stand-in batch without end.

    So every worker can join every step of a block, and no step needs a message between the hosts.
    Stand-ins count in nothing, and a step that has only stand-ins changes nothing. After a block
    the workers compare how many real batches they had, which tells them whether the pass is over.
    """

    delivery = Delivery.OWN_BATCHES
    batches = None

    def __init__(
        self,
        group: ReplicaGroup,
        shard: Callable[[int], tf.data.Dataset],
        unpack: Callable[[Any], Batch],
        running: bool,
    ) -> None:
        self._exchange = group.exchange
        self._shard = shard
        self.shards = group.workers
        first = shard(1)
        require_batches(first, unpack)
        ends = int(first.cardinality()) != tf.data.INFINITE_CARDINALITY
        self.endless = not group.exchange.all_true(ends)
        self._stand_in = _stand_in(group, first, unpack)

        def unpack_marked(marked: tuple[Any, tf.Tensor]) -> Batch:
            element, real = marked
            return unpack(element)._replace(real=real)

        super().__init__(group, self._padded(first), unpack_marked, running)

    def peek(self) -> Batch:
        return self.unpack((self._stand_in, None))

    def one_pass(self) -> Any:
        """Makes the shard anew, since a seeded shuffle would give another order at each pass."""
        return self.distributor.iterator(self._padded(self._shard(1)))

    def key(self, position: Position) -> tuple[int, int]:
        return position.epoch, position.in_epoch

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        dataset = self._shard(position.epoch)
        if self.running:
            dataset = dataset.repeat()
        return self._padded(dataset.skip(position.in_epoch))

    def batches_of_all_workers(self, own: int) -> int:
        return int(self._exchange.largest([own])[0])

    def most_batches(self, done: int) -> float:
        """Stops a block where the last pass ended, since steps beyond the end are wasted.

        If this pass turns out longer, the blocks start small there, and double in length.
        """
        if self.running or self.last_length is None:
            return super().most_batches(done)
        return max(abs(self.last_length - done), 1)

    def _padded(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns pairs of a batch and whether it is real, with stand-ins after the real ones."""
        real = tf.data.Dataset.zip((dataset, tf.data.Dataset.from_tensors(True).repeat()))
        return real.concatenate(tf.data.Dataset.from_tensors((self._stand_in, False)).repeat())


def _stand_in(group: ReplicaGroup, shard: tf.data.Dataset, unpack: Callable[[Any], Batch]) -> Any:
    """Returns an element of one row that the model can take, even if this shard is empty."""
    specs = tf.nest.flatten(shard.element_spec)
    if not group.exchange.all_true(all(map(_can_be_made_up, specs))):
        return _borrowed_row(group, shard)
    label_specs = {id(spec) for spec in tf.nest.flatten(unpack(shard.element_spec).y)}
    random = np.random.default_rng(0)

    def make_up(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [1, *spec.shape[1:]]
        if id(spec) in label_specs:
            return tf.zeros(shape, spec.dtype)
        if spec.dtype.is_floating:  # Constant rows would make a normalization divide by zero.
            return tf.cast(random.uniform(0.1, 1, shape), spec.dtype)
        return tf.ones(shape, spec.dtype)

    return tf.nest.map_structure(make_up, shard.element_spec)


def _can_be_made_up(spec: Any) -> bool:
    if not isinstance(spec, tf.TensorSpec) or spec.dtype == tf.string:
        return False
    return spec.shape[1:].is_fully_defined()


def _borrowed_row(group: ReplicaGroup, shard: tf.data.Dataset) -> Any:
    """Returns the first row of the first worker that has one."""
    row = None
    for element in shard.take(1):
        row = map_present(lambda tensor: take_rows(tensor, 0, 1), element)
    lender = int(group.exchange.smallest(group.workers if row is None else group.index))
    if lender == group.workers:
        raise InputError("The data set holds no batch on any worker.")
    # A sparse or ragged tensor travels as the dense tensors that it is made of.
    parts = [] if row is None else tf.nest.flatten(row, expand_composites=True)
    sent = [(part.dtype.name, tf.io.serialize_tensor(part).numpy().hex()) for part in parts]
    received = group.exchange.json_from(lender, sent)
    parts = [tf.io.parse_tensor(bytes.fromhex(data), dtype) for dtype, data in received]
    return tf.nest.pack_sequence_as(shard.element_spec, parts, expand_composites=True)
