"""Batches of records that a user's own function parses."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch, map_present
from tfloop.data.loader import Loader, Request
from tfloop.data.records.index import Index
from tfloop.data.sampler import Sampler
from tfloop.errors import InputError
from tfloop.fingerprints import checksum


class ParseLoader(Loader):
    threads = 4

    def __init__(
        self, index: Index, records: np.ndarray, parse: Callable[[Any], Any], request: Request
    ) -> None:
        self._index, self._records, self._request = index, records, request
        self.sampler = Sampler(len(records), request.batch_size, request.seed)
        self.placement, content = request.placement, checksum([index.notes["checksum"][records]])
        self.fingerprint = f"{len(records)} examples, checksum {content}"
        self.batch_spec = tf.TensorSpec([None], tf.string)
        self._parse = tf.function(parse).get_concrete_function(tf.TensorSpec([], tf.string))
        self._parsed = map_present(tf.TensorSpec.from_tensor, self._parse.structured_outputs)
        labelled = isinstance(self._parsed, tuple | list) and len(self._parsed) in (2, 3)
        if not labelled and request.use != "predict":
            raise InputError("parse must return (x, y) or (x, y, weight).")
        self._labelled = labelled

    def load_rows(self, number: int, rows: slice) -> np.ndarray:
        records = self._records[self.sampler.examples(number)[rows]]
        return np.array([self._index.read(record) for record in records], object)

    def finish(self, loaded: Any) -> Batch:
        parsed = tf.map_fn(self._parse, loaded, fn_output_signature=self._parsed)
        if self._request.use == "predict":
            return Batch(parsed[0] if self._labelled else parsed)
        return Batch(*parsed)
