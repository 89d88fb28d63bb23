"""Brings batches that Python makes from their numbers into a `tf.data` pipeline."""

import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.feeds import shutdown

PREFETCHED = 4  # How many loaded elements wait on the host.


class PythonBatches:
    """Makes data sets that call `load(number)` in TensorFlow's prefetch threads.

    Such a data set works only as long as the caller keeps a reference to this object.
    """

    def __init__(self, load: Callable[[int], Batch]) -> None:
        self._load = load
        self._error: Exception | None = None

    def dataset(self, numbers: range, spec: Batch, threads: int = 1) -> tf.data.Dataset:
        """Returns a data set of the batches with these numbers, in order.

        Args:
            numbers: The numbers to call `load` with.
            spec: The tensor specs of what `load` returns.
            threads: How many calls may run at once.
        """
        leaves = tf.nest.flatten(spec)
        specs = [leaf for leaf in leaves if leaf is not None]
        # TensorFlow keeps a numpy_function for good, and so would keep the user's arrays.
        weak_self = weakref.proxy(self)

        @shutdown.guarded
        def load_arrays(number: np.int64) -> list[np.ndarray]:
            return weak_self._load_arrays(int(number), specs)

        @tf.autograph.experimental.do_not_convert
        def load_tensors(number: tf.Tensor) -> Batch:
            dtypes = [leaf.dtype for leaf in specs]
            loaded = tf.numpy_function(load_arrays, [number], dtypes, stateful=False)
            tensors = iter(tf.nest.flatten(loaded))
            filled: list[tf.Tensor | None] = []
            for leaf in leaves:
                if leaf is None:
                    filled.append(None)
                else:
                    filled.append(tf.ensure_shape(next(tensors), leaf.shape))
            return tf.nest.pack_sequence_as(spec, filled)

        batches = tf.data.Dataset.range(numbers.start, numbers.stop)
        if threads > 1:
            batches = batches.map(load_tensors, num_parallel_calls=threads, deterministic=True)
        else:
            batches = batches.map(load_tensors)
        return batches.prefetch(PREFETCHED).with_options(untuned_options())

    def raise_error(self) -> None:
        """Raises the first exception that `load` has raised since the last call, if any."""
        error = self._error
        self._error = None
        if error:
            raise error from None

    def _load_arrays(self, number: int, specs: list[tf.TensorSpec]) -> list[np.ndarray]:
        """Returns a batch as a flat list of arrays. An exception is kept for `raise_error`."""
        try:
            leaves = [leaf for leaf in tf.nest.flatten(self._load(number)) if leaf is not None]
            return [
                np.asarray(leaf, spec.dtype.as_numpy_dtype) for leaf, spec in zip(leaves, specs)
            ]
        except Exception as error:
            if self._error is None:
                self._error = error
            # The quietest way to fail: TensorFlow logs any other exception with a traceback.
            raise tf.errors.CancelledError(None, None, str(error)) from None


def untuned_options() -> tf.data.Options:
    """Returns the options of a pipeline that runs as it is written, without autotuning."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return options


def restore_nones(element: Batch) -> Batch:
    """Returns a batch, or its spec, with None wherever `tf.data` has put a `NoneTensorSpec`."""
    fields = [None if type(field).__name__ == "NoneTensorSpec" else field for field in element]
    return Batch(*fields)
