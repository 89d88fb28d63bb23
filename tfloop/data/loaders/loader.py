"""The base classes of loaders, which make any batch from its number, and the loader of arrays."""

import abc
import dataclasses
import zlib

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch, map_present
from tfloop.data.readers.base import Reader
from tfloop.data.rounding import divide_up
from tfloop.data.sampler import Placement, Sampler
from tfloop.data.spec import DataSpec
from tfloop.data.transforms.chain import TransformChain
from tfloop.errors import InputError
from tfloop.util.content_hashes import content_hash
from tfloop.util.nested import Nested

# The first part of the arrays' checksum covers this many rows of each, and values of each row.
_SAMPLED_ROWS = 16
_SAMPLED_VALUES = 256
# Its second part covers up to about this many bytes of each array.
_MOST_HASHED_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class Request:
    """What a trainer asks of a source of data, and what it knows that the source may need.

    Attributes:
        use: "train", "evaluate" or "predict".
        batch_size: The size of a global batch.
        seed: The seed of the order and the augmentation, or None for input order.
        placement: Which rows of each batch this worker loads.
        task: The `label_kind` of the trainer's task, such as "multilabel", or None if it has none.
        num_classes: How many classes that task has, or None if it does not state that.
        window: The length of the model's input, if that is fixed.
        stored: The spec of the run in the trainer's folder, if there is one.
        ignore_label: The value by which the task recognizes an unknown label. None means NaN.
    """

    use: str
    batch_size: int
    seed: int | None
    placement: Placement
    task: str | None
    num_classes: int | None
    window: int | None
    stored: DataSpec | None
    ignore_label: float | None = None


class Loader(abc.ABC):
    """Makes this worker's share of each global batch, in NumPy. Any thread may call it.

    Attributes:
        sampler: Says which examples are in which batch.
        placement: Says which rows of a batch are this worker's.
        fingerprint: A short text about the data, which a resumed run must find unchanged.
        batch_spec: The tensor specs of what `load_rows` returns.
        transforms: What has yet to be done to a loaded batch, on the devices.
        reader: The reader of the records' bytes, or None if the data is not in records.
        parallel: Whether batches are worth making on several cores.
        row_bytes: About how much memory a row takes, or 0 if that is not known.
        has_unknown_labels: Whether the data marks some of its labels as unknown.
        spec: How the clips are read, if the data is clips.
    """

    sampler: Sampler
    placement: Placement
    fingerprint: str
    batch_spec: Batch
    transforms = TransformChain()
    reader: Reader | None = None
    parallel = False
    row_bytes = 0
    has_unknown_labels = False
    spec: DataSpec | None = None

    def ids(self) -> list[str] | None:
        """Returns the names of the examples, or None if they have none."""
        return None

    def checksum(self) -> str | None:
        """Returns a checksum of the data's values, or None if `fingerprint` already covers them."""
        return None

    def load(self, number: int) -> Batch:
        """Returns this worker's rows of a global batch. `number` keeps counting across passes."""
        total = self.sampler.rows(number)
        batch = self.load_rows(number, self.placement.rows(total))
        return batch._replace(total=total)

    @abc.abstractmethod
    def load_rows(self, number: int, rows: slice) -> Batch:
        """Returns some rows of a global batch, and any extra rows that the transforms need."""

    def finish(self, loaded: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the data set of loaded batches, with any last host ops added, such as parsing."""
        return loaded


class BundleLoader(Loader):
    """A loader that can make several batches of one size at once, which speeds up small batches."""

    @abc.abstractmethod
    def load_stacked(self, numbers: range, rows: slice) -> Batch:
        """Returns the same rows of each of these batches, stacked on a new first axis."""

    def load_rows(self, number: int, rows: slice) -> Batch:
        stacked = self.load_stacked(range(number, number + 1), rows)
        return Batch(*[None if field is None else field[0] for field in stacked])

    def load_bundle(self, numbers: range) -> Batch:
        """Returns what `load` would for each of these batches, stacked on a new first axis."""
        total = self.sampler.rows(numbers.start)
        stacked = self.load_stacked(numbers, self.placement.rows(total))
        return stacked._replace(total=np.full(len(numbers), total))


class ArrayLoader(Loader):
    """Gathers batches from a user's arrays, which are neither copied nor put into a graph."""

    def __init__(
        self, arrays: Batch, batch_size: int, seed: int | None, placement: Placement
    ) -> None:
        self._arrays = batch_of_arrays(arrays)
        self._leaves = [leaf for leaf in tf.nest.flatten(self._arrays) if leaf is not None]
        examples = _count_examples(self._leaves)
        self.sampler = Sampler(examples, batch_size, seed)
        self.placement = placement
        self.fingerprint = f"{examples} examples"
        self.batch_spec = map_present(_spec_of_rows, self._arrays)

    def checksum(self) -> str:
        """Returns a checksum of the arrays, in two parts.

        The first covers a few values, and is all that runs of format 1 stored. The second covers
        all rows, or as many as are quickly read.
        """
        sampled_text = ""
        for array in self._leaves:
            for row in array[:: divide_up(len(array), _SAMPLED_ROWS)]:
                sampled_text += repr(np.asarray(row).flat[:_SAMPLED_VALUES].tolist())
        hashed_rows = [array[:: 1 + array.nbytes // _MOST_HASHED_BYTES] for array in self._leaves]
        return f"{zlib.crc32(sampled_text.encode()):08x}-{content_hash(hashed_rows)}"

    def load_rows(self, number: int, rows: slice) -> Batch:
        examples = self.sampler.examples(number)[rows]
        return map_present(lambda array: array[examples], self._arrays)


def _count_examples(arrays: list[np.ndarray]) -> int:
    """Returns the arrays' common length. It raises InputError if they differ, or are empty."""
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(lengths) != 1 or 0 in lengths:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"The arrays need one row per example each, but are {shapes}.")
    return lengths.pop()


def _spec_of_rows(array: np.ndarray) -> tf.TensorSpec:
    """Returns the array's tensor spec, with a first axis of unknown length."""
    return tf.TensorSpec([None, *array.shape[1:]], dtype_of(array))


def batch_of_arrays(batch: Batch) -> Batch:
    """Returns a user's batch with NumPy arrays in place of its lists, tensors and the like."""
    return Batch(*[_as_arrays(field) for field in batch])


def _as_arrays(field: Nested) -> Nested:
    """Returns one field of a batch as an array, or as tuples and dicts of arrays."""
    if field is None:
        return None
    if isinstance(field, dict):
        return {key: _as_arrays(value) for key, value in field.items()}
    if isinstance(field, tuple) or _is_list_of_arrays(field):
        return tuple(_as_arrays(part) for part in field)
    return np.asarray(field)


def _is_list_of_arrays(field: Nested) -> bool:
    """Returns whether this is a list of arrays, one for each input, and not one array as a list."""
    if not isinstance(field, list) or not field:
        return False
    return np.ndim(field[0]) > 0 and hasattr(field[0], "shape")


def dtype_of(array: np.ndarray) -> tf.DType:
    """Returns the type that an array's values have in a batch. float64 becomes float32."""
    has_text_objects = array.size > 0 and isinstance(array.flat[0], str | bytes)
    if array.dtype.kind in "SU" or has_text_objects:
        return tf.string
    if array.dtype.kind == "O":
        raise InputError("An array holds Python objects. Pad its rows to one length.")
    if array.dtype == np.float64:
        return tf.float32
    return tf.as_dtype(array.dtype)
