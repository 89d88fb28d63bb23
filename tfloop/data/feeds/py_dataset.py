"""A `keras.utils.PyDataset` as a feed."""

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch
from tfloop.data.feeds.dealer import Delivery
from tfloop.data.feeds.distributor import Unpack
from tfloop.data.feeds.feed import Feed
from tfloop.data.feeds.python_batches import PythonBatches, restore_nones
from tfloop.data.loaders.loader import batch_of_arrays, dtype_of
from tfloop.data.sampler import Sampler
from tfloop.errors import InputError
from tfloop.run_dir.position import Position

_SAMPLED_BATCHES = 4  # This many are read beforehand, to learn their types and shapes.
_NO_END = 1 << 62  # More batches than any run takes.


class PyDatasetFeed(Feed):
    """Feeds the batches of a `PyDataset`.

    A `seed` means training: the batches then come in a new order at each pass, and the data set's
    `on_epoch_begin` and `on_epoch_end` are called.
    """

    delivery = Delivery.WHOLE_BATCHES

    def __init__(
        self,
        group: ReplicaGroup,
        data: keras.utils.PyDataset,
        unpack: Unpack,
        seed: int | None,
        spans_epochs: bool,
    ) -> None:
        self.batches = data.num_batches
        self.endless = self.batches is None
        if self.batches == 0:
            raise InputError("The PyDataset holds no batch.")
        self._passes = _Passes(data, unpack, seed)
        self._python_batches = PythonBatches(self._passes.load)
        # The hooks must not run while another thread reads, and threads share the one object.
        self._threads = 1 if spans_epochs or data.use_multiprocessing else data.workers
        super().__init__(
            group, self._dataset_of_range(0, self._passes.length), restore_nones, spans_epochs
        )

    def key(self, position: Position) -> tuple[int, int]:
        """Returns the pass, from 0, at which the iterator began, and the batches taken since."""
        if self.spans_epochs:
            return 0, position.in_run
        return position.epoch - 1, position.in_epoch

    def dataset_from(self, position: Position) -> tf.data.Dataset:
        pass_number, taken = self.key(position)
        if self.spans_epochs:
            return self._dataset_of_range(taken, _NO_END)
        self._passes.advance_to(pass_number)
        pass_start = pass_number * self._passes.length
        return self._dataset_of_range(pass_start + taken, pass_start + self._passes.length)

    def raise_python_error(self) -> None:
        self._python_batches.raise_error()

    def _dataset_of_range(self, start: int, stop: int) -> tf.data.Dataset:
        """Returns a data set of the batches numbered from `start` up to `stop`."""
        return self._python_batches.dataset(range(start, stop), self._passes.spec, self._threads)


class _Passes:
    """Reads a `PyDataset` by batch numbers that count across passes, and calls its epoch hooks.

    Attributes:
        length: How many batches a pass has.
        spec: The tensor specs of a batch.
    """

    def __init__(self, data: keras.utils.PyDataset, unpack: Unpack, seed: int | None) -> None:
        self._data = data
        self._unpack = unpack
        self._calls_hooks = seed is not None
        self._current_pass = -1
        batches = data.num_batches
        self.length = batches or _NO_END
        self._sampler = Sampler(self.length, batch_size=1, seed=seed if batches else None)
        last_sampled = (batches or _SAMPLED_BATCHES) - 1
        sampled = np.unique(np.linspace(0, last_sampled, _SAMPLED_BATCHES, dtype=int))
        samples = [self._read(index) for index in sampled.tolist()]
        self.spec = tf.nest.map_structure(_common_spec, *samples)

    def load(self, number: int) -> Batch:
        """Returns the batch with this number. Floats where the spec has none raise InputError."""
        self.advance_to(number // self.length)
        index = int(self._sampler.examples(number)[0])
        batch = self._read(index)
        for array, spec in zip(tf.nest.flatten(batch), tf.nest.flatten(self.spec)):
            if spec is not None and array.dtype.kind == "f" and not spec.dtype.is_floating:
                raise InputError(
                    f"Batch {index} of the PyDataset has floats where others have "
                    f"{spec.dtype.name}. Give all batches the same types."
                )
        return batch

    def advance_to(self, pass_number: int) -> None:
        """Calls `on_epoch_end` and `on_epoch_begin`, in training, for each new pass up to this one.

        Skipped passes are included, so that a resumed run finds the data set in the same state.
        """
        for next_pass in range(self._current_pass + 1, pass_number + 1):
            if self._calls_hooks:
                if next_pass > 0:
                    self._data.on_epoch_end()
                self._data.on_epoch_begin()
            self._current_pass = next_pass

    def _read(self, index: int) -> Batch:
        return batch_of_arrays(self._unpack(self._data[index]))


def _common_spec(*samples: np.ndarray | None) -> tf.TensorSpec | None:
    """Returns a spec that fits all these arrays, with None for the first and any varying axis."""
    arrays = [array for array in samples if array is not None]
    if not arrays:
        return None
    row_shapes = [array.shape[1:] for array in arrays]
    shape: list[int | None] = [None]
    for sizes in zip(*row_shapes):
        shape.append(sizes[0] if len(set(sizes)) == 1 else None)
    return tf.TensorSpec(shape, dtype_of(arrays[0]))
