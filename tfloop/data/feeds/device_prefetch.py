"""Iterators that keep the next batches waiting on the replicas' devices."""

import weakref
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops as multi_device

from tfloop.data.feeds.python_batches import untuned_options
from tfloop.util.nested import Nested

# This many batches wait on each device, so that an upload overlaps the steps before it.
BATCHES_AHEAD = 2


class DevicePrefetcher:
    """Makes iterators that deal the elements of a data set to some devices in turn.

    TensorFlow's own iterator of this kind traces several functions for each device whenever one is
    made, while the devices stand idle. This makes the same iterator from the same private parts,
    and keeps those functions for the next pass.

    The parts have TensorFlow's names. The source runs the data set on the host. Each pass over it
    is a numbered incarnation, from which a generator on each device fetches that device's elements.
    """

    def __init__(self, devices: Sequence[str], host: str) -> None:
        self._devices = list(devices)
        self._host = host
        self._source: tf.Tensor | None = None
        self._generators: list[tf.data.Dataset] = []
        self._element_spec: Nested = None
        self._newest: weakref.ref[multi_device.OwnedMultiDeviceIterator] | None = None

    def iterator(self, dataset: tf.data.Dataset) -> multi_device.OwnedMultiDeviceIterator:
        """Returns an iterator whose `get_next` returns one element for each device."""
        if self._must_make_source(dataset):
            self._generators = []
            with tf.device(self._host):
                self._source = tf.raw_ops.AnonymousMultiDeviceIteratorV3(
                    devices=self._devices, **dataset._flat_structure
                )
        with tf.device(self._host):
            incarnation = tf.raw_ops.MultiDeviceIteratorInit(
                dataset=dataset._variant_tensor,
                multi_device_iterator=self._source,
                max_buffer_size=BATCHES_AHEAD,
            )
        self._element_spec = dataset.element_spec
        if not self._generators:
            self._generators = self._make_generators(incarnation, dataset.element_spec)
        iterator = multi_device.OwnedMultiDeviceIterator(
            devices=self._devices,
            source_device=self._host,
            components=[self._source, *self._device_iterators(incarnation)],
            element_spec=dataset.element_spec,
        )
        iterator.dataset = dataset  # Keeps its Python functions from being garbage collected.
        self._newest = weakref.ref(iterator)
        if dataset.options().autotune.enabled is not False:
            # An autotuned pipeline can be slow to end, which only `shutdown.close` can hide.
            self._source = None
            self._generators = []
        return iterator

    def _must_make_source(self, dataset: tf.data.Dataset) -> bool:
        """Returns whether this data set needs a new `_source`, the iterator resource on the host.

        It can be reused only for the same element spec, and once its last iterator has been freed.
        """
        if self._source is None or self._element_spec != dataset.element_spec:
            return True
        return self._newest is not None and self._newest() is not None

    def _make_generators(
        self, incarnation: tf.Tensor, element_spec: Nested
    ) -> list[tf.data.Dataset]:
        """Returns a data set for each device that fetches its elements. This traces functions."""
        with tf.device(self._host):
            host = tf.constant(self._host)
        generators = []
        for number, device in enumerate(self._devices):
            with tf.device(device):
                generator = multi_device._PerDeviceGenerator(
                    number,
                    self._source,
                    incarnation,
                    host,
                    element_spec,
                    iterator_is_anonymous=True,
                )
            generators.append(generator)
        return generators

    def _device_iterators(self, incarnation: tf.Tensor) -> list[tf.data.Iterator]:
        """Returns an iterator on each device that prefetches its elements of one pass."""
        options = untuned_options()
        iterators = []
        for device, generator in zip(self._devices, self._generators):
            with tf.device(device):
                ahead = multi_device._create_device_dataset(
                    generator, incarnation, BATCHES_AHEAD, experimental_slack=False
                )
                iterators.append(iter(ahead.with_options(options)))
        return iterators
