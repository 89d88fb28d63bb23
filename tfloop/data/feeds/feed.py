"""Feeds: iterators over any kind of data, which can be opened at any position in a run."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch, map_present
from tfloop.data.feeds import shutdown
from tfloop.data.feeds.dealer import Delivery
from tfloop.data.feeds.distributor import BatchDistributor, BatchIterator, Unpack
from tfloop.data.feeds.python_batches import PREFETCHED, PythonBatches, restore_nones
from tfloop.data.loaders.loader import Loader
from tfloop.data.loaders.read_ahead import ReadAhead
from tfloop.data.spec import DataSpec
from tfloop.data.transforms.chain import TransformChain
from tfloop.errors import InputError
from tfloop.run_dir.position import Position


class Feed(abc.ABC):
    """Makes the iterators that bring batches to the replicas' devices.

    A subclass sets `batches`, `delivery`, `endless` and `transforms` before it calls `__init__`.

    Args:
        group: The replicas.
        dataset: One pass over the data.
        unpack: Returns the batch in an element of the data set.
        spans_epochs: Whether one stream of batches runs across epochs, as with `steps_per_epoch`.
            Otherwise an epoch is one pass.
        make_pass: Makes `dataset` anew, if it came from a user's function.

    Attributes:
        batch_spec: The tensor specs of a batch as the model gets it.
        batches: How many batches a pass has, if that is known beforehand.
        last_length: How many batches the last whole pass had, if that was noted.
        delivery: Whether the data has global batches, this worker's rows, or its own batches.
        shards: For `PerWorker` data, among how many workers it is divided.
        endless: Whether a pass never ends.
        fingerprint: A short string that identifies the data, which a resumed run compares.
        spec: How the clips were read, if the data is clips.
        transforms: What is done to each batch on the devices.
        has_unknown_labels: Whether the records mark some labels as unknown.
        model_part: The part of the model that takes the batches, if that is not all of it.
    """

    batch_spec: Batch
    batches: int | None
    last_length: int | None = None
    delivery: Delivery
    shards: int | None = None
    endless = False
    fingerprint: str | None = None
    spec: DataSpec | None = None
    transforms = TransformChain()
    has_unknown_labels = False
    model_part: keras.Layer | None = None

    def __init__(
        self,
        group: ReplicaGroup,
        dataset: tf.data.Dataset,
        unpack: Unpack,
        spans_epochs: bool,
        make_pass: Callable[[], tf.data.Dataset] | None = None,
    ) -> None:
        self._dataset = dataset
        self._make_pass = make_pass
        self.unpack = unpack
        self.spans_epochs = spans_epochs
        batch_spec = self.transforms.spec_after(unpack(dataset.element_spec))
        self.batch_spec = batch_spec._replace(total=None, real=None)
        is_padded = self.delivery is Delivery.OWN_BATCHES
        self.distributor = BatchDistributor(
            group,
            dataset.element_spec,
            unpack,
            delivery=self.delivery,
            may_end=self.batches is None and not self.endless and not is_padded,
            transforms=self.transforms,
        )
        # The iterator that training takes its batches from, and its position if that is known.
        self._live_iterator: BatchIterator | None = None
        self._live_key: Hashable = None

    @property
    def brings_batches(self) -> bool:
        """Whether the user's data is already batched, so that `batch_size` does not apply to it."""
        return self.delivery is not Delivery.OWN_ROWS

    @functools.cached_property
    def checksum(self) -> str | None:
        """A checksum of the data's values if the data is arrays, and otherwise None."""
        return None

    def batches_of_all_workers(self, local_batches: int) -> int:
        """Returns how many global batches a block of steps used, given this worker's count."""
        return local_batches

    def most_batches(self, done: int) -> float:
        """Returns a limit on the batches of the next block of steps, after `done` in this pass."""
        return math.inf

    def peek(self) -> Batch:
        """Returns the first batch as the model would get it."""
        for element in self._dataset:
            return self.transforms.apply(self.unpack(element))
        raise InputError("The data set holds no batch.")

    def one_pass(self) -> BatchIterator:
        """Returns an iterator over one pass, from its start."""
        if self._make_pass:
            # In a data set that is used again, a seeded shuffle gives another order at each pass.
            return self.distributor.iterator(self._make_pass())
        return self.distributor.iterator(self._dataset)

    @contextlib.contextmanager
    def whole_pass(self, *, again: bool) -> Iterator[BatchIterator]:
        """Yields an iterator for one pass, which the caller must read to the end of the pass.

        `again` says that more passes will follow, so that a subclass may keep the iterator.
        """
        iterator = self.one_pass()
        yield iterator
        shutdown.close(iterator)

    @abc.abstractmethod
    def key(self, position: Position) -> Hashable:
        """Returns a value that is equal for two positions if the same batches follow both."""

    @abc.abstractmethod
    def dataset_from(self, position: Position) -> tf.data.Dataset:
        """Returns the training batches from a position on."""

    def at(self, position: Position) -> BatchIterator:
        """Returns a training iterator at `position`, reusing the previous one if it is there."""
        if self._live_key != self.key(position):
            if self._live_iterator is not None:
                shutdown.close(self._live_iterator)
                self._live_iterator = None
            self._live_iterator = self.distributor.iterator(self.dataset_from(position))
        self._live_key = None  # It stays unknown if the block fails.
        return self._live_iterator

    def reached(self, position: Position) -> None:
        """Records that the iterator from `at` has advanced to `position`, so `at` can reuse it."""
        self._live_key = self.key(position)

    def catch_up(self, position: Position) -> None:  # noqa: B027
        """Brings any state of the data, such as a shuffle's, to where a resumed run left it."""

    def raise_python_error(self) -> None:  # noqa: B027
        """Re-raises the exception, if any, that Python code raised while loading a batch."""


class LoaderFeed(Feed):
    """Feeds a loader's batches. Its position is a batch's number, so resuming reads nothing."""

    delivery = Delivery.OWN_ROWS
    batches: int

    def __init__(self, group: ReplicaGroup, loader: Loader, spans_epochs: bool = False) -> None:
        self.loader = loader
        self.batches = loader.sampler.batches
        self.fingerprint = loader.fingerprint
        self.spec = loader.spec
        self.transforms = loader.transforms
        self.has_unknown_labels = loader.has_unknown_labels
        self._read_ahead = ReadAhead(loader)
        self._bundles = PythonBatches(self._read_ahead.take)
        self._iterator_at_next_pass: BatchIterator | None = None
        super().__init__(group, self._batches_from(0, endless=False), restore_nones, spans_epochs)

    @functools.cached_property
    def checksum(self) -> str | None:
        return self.loader.checksum()

    @contextlib.contextmanager
    def whole_pass(self, *, again: bool) -> Iterator[BatchIterator]:
        """Yields an iterator for one pass. With `again` it is kept, to prefetch the next."""
        if not again:
            yield self.one_pass()
            return
        iterator = self._iterator_at_next_pass
        if iterator is None:
            iterator = self.distributor.iterator(self._dataset.repeat())
        self._iterator_at_next_pass = None  # Its position stays unknown if the pass is cut short.
        yield iterator
        self._iterator_at_next_pass = iterator

    def key(self, position: Position) -> int:
        """Returns the number of the batch that comes next."""
        if self.spans_epochs:
            return position.in_run
        return (position.epoch - 1) * self.batches + position.in_epoch

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        return self._batches_from(self.key(position), endless=True)

    def raise_python_error(self) -> None:
        self._bundles.raise_error()

    def _batches_from(self, number: int, *, endless: bool) -> tf.data.Dataset:
        """Returns the batches from this number on: for ever, or until the first pass ends."""
        first = self._read_ahead.locate(number)
        stop = np.iinfo(np.int64).max if endless else self._read_ahead.bundles_per_pass
        bundles = range(first.bundle, stop)
        spec = self.loader.batch_spec._replace(total=tf.TensorSpec([], tf.int32))
        if not self._read_ahead.stacked:
            return self.loader.finish(self._bundles.dataset(bundles, spec))
        stacks = self._bundles.dataset(bundles, map_present(_spec_of_stack, spec))
        # Cutting a batch out of its stack is a copy, which the step should not wait for.
        return stacks.unbatch().skip(first.offset).prefetch(PREFETCHED)


def _spec_of_stack(spec: tf.TensorSpec) -> tf.TensorSpec:
    """Returns the spec with a new first axis of unknown length."""
    return tf.TensorSpec([None, *spec.shape], spec.dtype)


class DatasetFeed(Feed):
    """Feeds a user's `tf.data` pipeline, or those that a function makes for each epoch."""

    delivery = Delivery.WHOLE_BATCHES

    def __init__(
        self,
        group: ReplicaGroup,
        data: tf.data.Dataset | Callable[[int], tf.data.Dataset],
        unpack: Unpack,
        spans_epochs: bool = False,
    ) -> None:
        self._make_epoch: Callable[[int], tf.data.Dataset] | None = None
        if isinstance(data, tf.data.Dataset):
            make_pass = None
            dataset = data
        else:
            self._make_epoch = lambda epoch: require_dataset(data(epoch))
            make_pass = functools.partial(self._make_epoch, 1)
            dataset = make_pass()
        require_batches(dataset, unpack)
        length = int(dataset.cardinality())
        self.endless = length == tf.data.INFINITE_CARDINALITY
        self.batches = None
        if length >= 0 and not self._make_epoch:  # The epochs of a function may differ in length.
            self.batches = length
        super().__init__(group, dataset, unpack, spans_epochs, make_pass)

    def catch_up(self, position: Position) -> None:
        """Makes and drops an iterator for each earlier epoch, as each advances a seeded shuffle."""
        if not self._make_epoch and not self.spans_epochs:
            for _ in range(position.epoch - 1):
                iter(self._dataset)

    def key(self, position: Position) -> tuple[int, int]:
        """Returns (epoch, batches taken in it), or (0, all taken) if one stream spans epochs."""
        if self.spans_epochs and not self._make_epoch:
            return 0, position.in_run
        return position.epoch, position.in_epoch

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        dataset = self._dataset
        if self._make_epoch:
            dataset = self._make_epoch(position.epoch)
        if self.spans_epochs and not self.endless:
            dataset = dataset.repeat()
        _, taken = self.key(position)
        if taken:
            dataset = dataset.skip(taken)
        return dataset


def require_dataset(result: object) -> tf.data.Dataset:
    """Returns the result of a user's data function, or raises InputError if it is no Dataset."""
    if not isinstance(result, tf.data.Dataset):
        raise InputError(f"A function given as data must return a Dataset, not {result!r}.")
    return result


def require_batches(dataset: tf.data.Dataset, unpack: Unpack) -> None:
    """Raises InputError if a data set has a scalar or a tensor of unknown rank, so is unbatched."""
    for spec in tf.nest.flatten(unpack(dataset.element_spec)):
        if spec is not None and not spec.shape.rank:
            raise InputError(
                f"The data must be batches of known rank, but is {dataset.element_spec}."
                " Call .batch(n) on it, or give its tensors a shape with tf.ensure_shape."
            )
