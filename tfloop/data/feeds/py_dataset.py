"""A `keras.utils.PyDataset` as a feed."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch
from tfloop.data.feeds.distributor import Delivery
from tfloop.data.feeds.feed import PythonFeed, without_none_specs
from tfloop.data.loaders.loader import as_arrays, dtype_of
from tfloop.data.sampler import Sampler
from tfloop.errors import InputError
from tfloop.run_dir.position import Position

_SAMPLED, _NO_END = 4, 1 << 62


class PyDatasetFeed(PythonFeed):
    """With a seed, the batches come in a new order each pass, and its epoch hooks are called."""

    delivery = Delivery.WHOLE_BATCHES

    def __init__(
        self,
        group: ReplicaGroup,
        data: keras.utils.PyDataset,
        unpack: Callable[[Any], Batch],
        seed: int | None,
        running: bool,
    ) -> None:
        self._data, self._to_batch, self._lap = data, unpack, -1
        self.batches, self.endless = data.num_batches, data.num_batches is None
        if self.batches == 0:
            raise InputError("The PyDataset holds no batch.")
        self._size, self._trains = self.batches or _NO_END, seed is not None
        self._sampler = Sampler(self._size, 1, None if self.endless else seed)
        # The hooks must not run while another thread reads, and threads share the one object.
        self._threads = 1 if running or data.use_multiprocessing else data.workers
        spread = np.unique(np.linspace(0, (self.batches or _SAMPLED) - 1, _SAMPLED, dtype=int))
        self._specs = tf.nest.map_structure(_spec, *(self._batch(int(i)) for i in spread))
        super().__init__(group, self._batches(0, self._size), without_none_specs, running)

    def key(self, position: Position) -> tuple[int, int]:
        return (0, position.in_run) if self.running else (position.epoch - 1, position.in_epoch)

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        lap, taken = self.key(position)
        if self.running:
            return self._batches(taken, _NO_END)
        self._reach(lap)
        return self._batches(lap * self._size + taken, (lap + 1) * self._size)

    def load(self, number: int) -> tuple[Batch]:
        self._reach(number // self._size)
        batch = self._batch(index := int(self._sampler.examples(number)[0]))
        for array, spec in zip(tf.nest.flatten(batch), tf.nest.flatten(self._specs)):
            if spec is not None and array.dtype.kind == "f" and not spec.dtype.is_floating:
                raise InputError(
                    f"Batch {index} of the PyDataset has floats where others have "
                    f"{spec.dtype.name}. Give all batches the same types."
                )
        return (batch,)

    def _batches(self, start: int, stop: int) -> tf.data.Dataset:
        return self.from_python(range(start, stop), (self._specs,), self._threads, lambda b: b)

    def _batch(self, index: int) -> Batch:
        return Batch(*map(as_arrays, self._to_batch(self._data[index])))

    def _reach(self, lap: int) -> None:
        """Calls the hooks of all passes before, so that a resumed run finds the same state."""
        for passed in range(self._lap, lap):
            if self._trains and passed >= 0:
                self._data.on_epoch_end()
            if self._trains:
                self._data.on_epoch_begin()
            self._lap = passed + 1


def _spec(*samples: np.ndarray | None) -> tf.TensorSpec | None:
    """An axis is free if the sampled batches differ in it."""
    arrays = [array for array in samples if array is not None]
    if not arrays:
        return None
    sizes = [set(axis) for axis in zip(*(array.shape[1:] for array in arrays))]
    return tf.TensorSpec(
        [None, *(s.pop() if len(s) == 1 else None for s in sizes)], dtype_of(arrays[0])
    )
