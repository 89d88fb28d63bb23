"""Iterators over any kind of data, opened at any place in a run."""

import abc
import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import transforms
from tfloop.data.batch import Batch, map_present
from tfloop.data.feeds import shutdown
from tfloop.data.feeds.distributor import BatchDistributor, Delivery
from tfloop.data.loaders.loader import Loader
from tfloop.data.loaders.read_ahead import ReadAhead
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError
from tfloop.run_dir.position import Position


class Feed(abc.ABC):
    """Batches for the loop.

    With `running`, one stream runs on across epochs; otherwise an epoch is one pass.

    Attributes:
        batch_spec: The form of a batch as the model gets it.
        batches: How many batches a pass has, if that is known beforehand.
        last_length: How many batches the last whole pass had, if one was noted.
        delivery: What the data set gives each worker.
        shards: For `PerWorker` data, among how many workers it is divided.
        endless: Whether a pass never ends.
        fingerprint: A short text by which a resumed run knows the data again.
        spec: For clips, how they were read.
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
    has_unknown_labels = False
    model_part: keras.Layer | None = None

    def __init__(
        self,
        group: ReplicaGroup,
        dataset: tf.data.Dataset,
        unpack: Callable[[Any], Batch],
        running: bool,
    ) -> None:
        """`dataset` is one pass, and `unpack` gives the batch in each of its elements."""
        self._dataset = dataset
        self.unpack = unpack
        self.running = running
        batch_spec = transforms.spec_after(unpack(dataset.element_spec))
        self.batch_spec = batch_spec._replace(total=None, real=None)
        padded = self.delivery is Delivery.OWN_BATCHES
        may_end = self.batches is None and not self.endless and not padded
        self.distributor = BatchDistributor(
            group, dataset.element_spec, unpack, delivery=self.delivery, may_end=may_end
        )
        self._iterator: Any = None
        self._place: Any = None

    @property
    def brings_batches(self) -> bool:
        """Whether the user has made the batches, so that `batch_size` means nothing to them."""
        return self.delivery is not Delivery.OWN_ROWS

    def batches_of_all_workers(self, own: int) -> int:
        """Returns how many batches a block took, given how many this worker had for it."""
        return own

    def most_batches(self, done: int) -> float:
        """Returns the most batches that a block should ask for, after `done` of this pass."""
        return math.inf

    def one_pass(self) -> Any:
        """An iterator over one pass, from its start."""
        return self.distributor.iterator(self._dataset)

    @contextlib.contextmanager
    def whole_pass(self, *, again: bool) -> Iterator[Any]:
        """Gives an iterator that the caller takes to the end. With `again`, more passes follow."""
        iterator = self.one_pass()
        yield iterator
        shutdown.close(iterator)

    @abc.abstractmethod
    def key(self, position: Position) -> Any:
        """What identifies a position in this feed's streams."""

    @abc.abstractmethod
    def dataset_from(self, position: Position) -> tf.data.Dataset:
        """The training batches from a position on."""

    @functools.cached_property
    def checksum(self) -> str | None:
        """Of values that the fingerprint leaves out."""
        return None

    def peek(self) -> Batch:
        """The first batch."""
        for element in self._dataset:
            return transforms.applied(self.unpack(element))
        raise InputError("The data set holds no batch.")

    def at(self, position: Position) -> Any:
        """An iterator that stands at `position`: the live one, if it does."""
        if self._place != self.key(position):
            if self._iterator is not None:
                shutdown.close(self._iterator)
                self._iterator = None
            self._iterator = self.distributor.iterator(self.dataset_from(position))
        self._place = None  # Unknown, should the block fail.
        return self._iterator

    def reached(self, position: Position) -> None:
        """Columns where the live iterator now stands."""
        self._place = self.key(position)

    def catch_up(self, position: Position) -> None:  # noqa: B027
        """Prepares for a run that is resumed at `position`."""

    def raise_own_error(self) -> None:  # noqa: B027
        """Raises what went wrong in Python under the iterator, if anything did."""


class PythonFeed(Feed):
    """A feed whose batches Python makes from their numbers, in TensorFlow's prefetch threads."""

    _error: Exception | None = None

    @abc.abstractmethod
    def load(self, number: int) -> Any: ...

    def from_python(
        self, numbers: range, structure: Any, threads: int, finish: Callable[..., Any]
    ) -> tf.data.Dataset:
        """`structure` is a tuple with the specs of what `load` returns; `finish` gets its parts."""
        leaves = tf.nest.flatten(structure)
        specs = [spec for spec in leaves if spec is not None]
        # TensorFlow keeps a numpy_function for good, and so would keep the user's arrays.
        feed = weakref.proxy(self)
        arrays = shutdown.guarded(lambda number: feed._arrays(int(number), specs))

        @tf.autograph.experimental.do_not_convert
        def load(number: tf.Tensor) -> Any:
            values = tf.numpy_function(arrays, [number], [spec.dtype for spec in specs], False)
            values = values if isinstance(values, list) else [values]
            shaped = iter([tf.ensure_shape(v, spec.shape) for v, spec in zip(values, specs)])
            flat = [None if leaf is None else next(shaped) for leaf in leaves]
            return finish(*tf.nest.pack_sequence_as(structure, flat))

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        parallel = {"num_parallel_calls": threads, "deterministic": True} if threads > 1 else {}
        batches = tf.data.Dataset.range(numbers.start, numbers.stop).map(load, **parallel)
        return batches.prefetch(4).with_options(options)

    def raise_own_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error from None

    def _arrays(self, number: int, specs: list[tf.TensorSpec]) -> list[np.ndarray]:
        try:
            arrays = [a for a in tf.nest.flatten(self.load(number)) if a is not None]
            return [np.asarray(a, spec.dtype.as_numpy_dtype) for a, spec in zip(arrays, specs)]
        except Exception as error:
            self._error = self._error or error
            # The quietest way to fail: TensorFlow logs any other exception with a traceback.
            raise tf.errors.CancelledError(None, None, str(error)) from None


class LoaderFeed(PythonFeed):
    """One of tfloop's own sources. Its position is a number, so resuming reads nothing."""

    delivery = Delivery.OWN_ROWS
    batches: int

    def __init__(self, group: ReplicaGroup, loader: Loader, running: bool = False) -> None:
        self.loader, self.batches = loader, loader.sampler.batches
        self.fingerprint, self.spec = loader.fingerprint, loader.spec
        self.has_unknown_labels = loader.has_unknown_labels
        self._ahead = ReadAhead(loader)
        self._at_next_pass: Any = None
        super().__init__(group, self._batches(0, endless=False), without_none_specs, running)

    @functools.cached_property
    def checksum(self) -> str | None:
        return self.loader.checksum()

    @contextlib.contextmanager
    def whole_pass(self, *, again: bool) -> Iterator[Any]:
        """Lets one iterator serve pass after pass, so that each finds its first batches ready."""
        if not again:
            yield self.one_pass()
            return
        iterator = self._at_next_pass or self.distributor.iterator(self._dataset.repeat())
        self._at_next_pass = None  # Its place is unknown, should the pass be cut short.
        yield iterator
        self._at_next_pass = iterator

    def key(self, position: Position) -> int:
        if self.running:
            return position.in_run
        return (position.epoch - 1) * self.batches + position.in_epoch

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        return self._batches(self.key(position), endless=True)

    def _batches(self, start: int, endless: bool) -> tf.data.Dataset:
        ahead, (first, inside) = self._ahead, self._ahead.locate(start)
        parcels = range(first, np.iinfo(np.int64).max if endless else ahead.parcels)
        spec = self.loader.batch_spec._replace(total=tf.TensorSpec([], tf.int32))
        if not ahead.bundled:
            return self.loader.finish(self.from_python(parcels, spec, 1, Batch))
        stacked = map_present(lambda one: tf.TensorSpec([None, *one.shape], one.dtype), spec)
        # Cutting a batch out of its bundle is a copy, which the step should not wait for.
        return self.from_python(parcels, stacked, 1, Batch).unbatch().skip(inside).prefetch(4)

    def load(self, number: int) -> Batch:
        return self._ahead.take(number)


class DatasetFeed(Feed):
    """A user's `tf.data` pipeline, or a function that makes one for each epoch."""

    delivery = Delivery.WHOLE_BATCHES

    def __init__(
        self, group: ReplicaGroup, data: Any, unpack: Callable[[Any], Batch], running: bool = False
    ) -> None:
        self._make = None if isinstance(data, tf.data.Dataset) else data
        dataset = self._for_epoch(1) if self._make else data
        require_batches(dataset, unpack)
        length = int(dataset.cardinality())
        self.endless = length == tf.data.INFINITE_CARDINALITY
        # The epochs of a function may differ in length.
        self.batches = length if length >= 0 and not self._make else None
        super().__init__(group, dataset, unpack, running)

    def one_pass(self) -> Any:
        """Calls a function anew, since a seeded shuffle would give another order at each pass."""
        return self.distributor.iterator(self._for_epoch(1) if self._make else self._dataset)

    def catch_up(self, position: Position) -> None:
        # A seeded `shuffle` takes its next order each time that an iterator is made.
        if not self._make and not self.running:
            for _ in range(position.epoch - 1):
                iter(self._dataset)

    def key(self, position: Position) -> tuple[int, int]:
        return (0, position.in_run) if self.running and not self._make else position[:2]

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        dataset = self._for_epoch(position.epoch) if self._make else self._dataset
        if self.running and not self.endless:
            dataset = dataset.repeat()
        consumed = self.key(position)[1]
        return dataset.skip(consumed) if consumed else dataset

    def _for_epoch(self, epoch: int) -> tf.data.Dataset:
        assert self._make
        return made_by_user(self._make(epoch))


def made_by_user(dataset: Any) -> tf.data.Dataset:
    """Returns what a user's function gave, having checked that it is a Dataset."""
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"A function given as data must return a Dataset, not {dataset!r}.")
    return dataset


def require_batches(dataset: tf.data.Dataset, unpack: Callable[[Any], Batch]) -> None:
    """Refuses a data set whose elements are not batches."""
    for spec in tf.nest.flatten(unpack(dataset.element_spec)):
        if spec is not None and not spec.shape.rank:
            raise InputError(
                f"The data must be batches of known rank, but is {dataset.element_spec}."
                " Call .batch(n) on it, or give its tensors a shape with tf.ensure_shape."
            )


def without_none_specs(spec: Batch) -> Batch:
    return Batch(*(None if type(field).__name__ == "NoneTensorSpec" else field for field in spec))
