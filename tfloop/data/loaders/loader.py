"""tfloop's own sources, as the loop sees them: any batch can be made from its number."""

import abc
import dataclasses
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch, map_present
from tfloop.data.readers.local import Reader
from tfloop.data.sampler import Placement, Sampler
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError
from tfloop.util import content_hashes

_MOST_CHECKED = 256 << 20  # Bytes of an array.


class Loader(abc.ABC):
    """Makes this worker's share of each global batch, in NumPy."""

    sampler: Sampler
    placement: Placement
    fingerprint: str  # Of the data; a resumed run must find the same.
    batch_spec: Batch  # Of what `load` returns.
    reader: Reader | None = None  # Of records.
    parallel = False  # Whether batches are worth making on several cores.
    row_bytes = 0
    has_unknown_labels = False  # Whether some labels are.
    spec: DataSpec | None = None  # Of clips.

    def ids(self) -> list[str] | None:
        """The names of the examples, if they have any."""
        return None

    def checksum(self) -> str | None:
        """Of values that the fingerprint leaves out."""
        return None

    def load(self, number: int) -> Batch:
        """This worker's share of batch `number`. Numbers run on into further passes."""
        total = self.sampler.rows(number)
        return self.load_rows(number, self.placement.rows(total))._replace(total=total)

    @abc.abstractmethod
    def load_rows(self, number: int, rows: slice) -> Batch:
        """Some rows of the global batch `number`."""

    def finish(self, loaded: tf.data.Dataset) -> tf.data.Dataset:
        """Any further work on the loaded batches, as TensorFlow ops."""
        return loaded


class BundleLoader(Loader):
    """Can make several batches of one size together, which is quicker for small ones."""

    @abc.abstractmethod
    def load_stacked(self, numbers: range, rows: slice) -> Batch:
        """The same rows of each of these batches, with one more axis in front."""

    def load_rows(self, number: int, rows: slice) -> Batch:
        stacked = self.load_stacked(range(number, number + 1), rows)
        return Batch(*(None if field is None else field[0] for field in stacked))

    def load_bundle(self, numbers: range) -> Batch:
        """As `load`, stacked."""
        total = self.sampler.rows(numbers.start)
        stacked = self.load_stacked(numbers, self.placement.rows(total))
        return stacked._replace(total=np.full(len(numbers), total))


@dataclasses.dataclass(frozen=True)
class Request:
    """What a trainer asks of a source."""

    use: str  # "train", "evaluate" or "predict".
    batch_size: int
    seed: int | None
    placement: Placement
    task: str | None
    num_classes: int | None
    window: int | None  # The length of the model's input, if that is fixed.
    stored: DataSpec | None  # That of the run in the trainer's folder.
    ignore_label: float | None = None  # For unknown labels; else they are NaN.


class ArrayLoader(Loader):
    """Gathers whole batches from arrays, which are neither copied nor put into a graph."""

    def __init__(
        self, arrays: Batch, batch_size: int, seed: int | None, placement: Placement
    ) -> None:
        self._arrays = Batch(*(as_arrays(field) for field in arrays))
        leaves = self._leaves = [leaf for leaf in tf.nest.flatten(self._arrays) if leaf is not None]
        lengths = [len(leaf) if leaf.ndim else 0 for leaf in leaves]
        if len(set(lengths)) != 1 or not lengths[0]:
            shapes = ", ".join(str(leaf.shape) for leaf in leaves)
            raise InputError(f"The arrays need one row per example each, but are {shapes}.")
        self.sampler, self.placement = Sampler(lengths[0], batch_size, seed), placement
        self.fingerprint = f"{lengths[0]} examples"
        self.batch_spec = map_present(
            lambda array: tf.TensorSpec([None, *array.shape[1:]], dtype_of(array)), self._arrays
        )

    def checksum(self) -> str:
        """Of a few values, as in format 1; then of all rows, or as many as are quickly read."""
        few = (row for a in self._leaves for row in a[:: -(-len(a) // 16)])
        first = zlib.crc32(
            "".join(repr(np.asarray(row).flat[:256].tolist()) for row in few).encode()
        )
        rows = (a[:: 1 + a.nbytes // _MOST_CHECKED] for a in self._leaves)
        return f"{first:08x}-{content_hashes.content_hash(rows)}"

    def load_rows(self, number: int, rows: slice) -> Batch:
        chosen = self.sampler.examples(number)[rows]
        return map_present(lambda array: array[chosen], self._arrays)


def as_arrays(field: Any) -> Any:
    if field is None:
        return None
    if isinstance(field, dict):
        return {key: as_arrays(value) for key, value in field.items()}
    # A list is several inputs if it holds arrays, and else the rows of one.
    if isinstance(field, tuple) or (
        isinstance(field, list) and field and np.ndim(field[0]) and hasattr(field[0], "shape")
    ):
        return tuple(as_arrays(part) for part in field)
    return np.asarray(field)


def dtype_of(array: np.ndarray) -> tf.DType:
    if array.dtype.kind in "SU" or isinstance(array.flat[0] if array.size else 0, str | bytes):
        return tf.string
    if array.dtype.kind == "O":
        raise InputError("An array holds Python objects. Pad its rows to one length.")
    return tf.float32 if array.dtype == np.float64 else tf.as_dtype(array.dtype)
