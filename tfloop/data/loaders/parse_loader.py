"""Batches of records that a user's own function parses."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch, map_present
from tfloop.data.index.index import Index
from tfloop.data.loaders.loader import Loader, Request
from tfloop.data.readers import bucket
from tfloop.data.readers.base import Reader
from tfloop.data.sampler import Placement, Sampler
from tfloop.errors import InputError
from tfloop.util.content_hashes import content_hash
from tfloop.util.cores import available_cores
from tfloop.util.nested import Nested


class ParseLoader(Loader):
    """Loads serialized records, which the input pipeline then parses with the user's function.

    Args:
        index: All the records.
        records: The numbers of those to load.
        parse: Turns one record into `(x, y)` or `(x, y, weight)`, or for prediction into `x`.
        request: What the batches are for, their size, the seed, and this worker's replicas.
    """

    reader: Reader

    def __init__(
        self,
        index: Index,
        records: np.ndarray,
        parse: Callable[[tf.Tensor], Nested],
        request: Request,
    ) -> None:
        self._records = records
        self._predicts = request.use == "predict"
        self.placement = request.placement
        blocks = bucket.shuffle_for(index, records)
        self.sampler = Sampler(len(records), request.batch_size, request.seed, blocks=blocks)
        examples_read = functools.partial(_examples_read, self.sampler, self.placement)
        access = bucket.AccessPlan(self.sampler, examples_read)
        self.reader = bucket.reader_for(index, records, access)
        self.row_bytes = int(index.columns["size"][records].mean())
        self.reader.allow_for(self.row_bytes)
        self.fingerprint = _fingerprint(index, records, self.sampler)
        self.batch_spec = Batch(tf.TensorSpec([None], tf.string))

        self._parse = tf.function(parse).get_concrete_function(tf.TensorSpec([], tf.string))
        specs = map_present(tf.TensorSpec.from_tensor, self._parse.structured_outputs)
        self._parsed_specs = specs
        self._returns_labels = isinstance(specs, tuple | list) and len(specs) in (2, 3)
        if not self._returns_labels and not self._predicts:
            raise InputError("parse must return (x, y) or (x, y, weight).")

    def load_rows(self, number: int, rows: slice) -> Batch:
        records = self._records[self.sampler.examples(number)[rows]].tolist()
        serialized = np.empty(len(records), object)

        def fill(some_rows: Sequence[int]) -> None:
            for row in some_rows:
                serialized[row] = bytes(self.reader.read(records[row]))

        self.reader.share_out(fill, range(len(records)))
        return Batch(serialized)

    def finish(self, loaded: tf.data.Dataset) -> tf.data.Dataset:
        """Parses the batches, several at a time."""

        @tf.autograph.experimental.do_not_convert
        def parse_batch(batch: Batch) -> Batch:
            parsed = tf.map_fn(self._parse, batch.x, fn_output_signature=self._parsed_specs)
            if not self._predicts:
                return Batch(*parsed)._replace(total=batch.total)
            if self._returns_labels:
                return Batch(parsed[0], total=batch.total)
            return Batch(parsed, total=batch.total)

        return loaded.map(parse_batch, available_cores(), deterministic=True)


def _examples_read(sampler: Sampler, placement: Placement, number: int) -> np.ndarray:
    """Returns the examples that this worker reads for a batch."""
    return sampler.examples(number)[placement.rows(sampler.rows(number))]


def _fingerprint(index: Index, records: np.ndarray, sampler: Sampler) -> str:
    """Returns a string with the records' count and checksum, and any block shuffle's size."""
    content = content_hash([index.columns["checksum"][records].astype(np.int64)])
    fingerprint = f"{len(records)} examples, checksum {content}"
    if sampler.blocks:
        return f"in blocks of {sampler.blocks.size}: {fingerprint}"
    return fingerprint
