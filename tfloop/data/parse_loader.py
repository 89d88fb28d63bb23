"""Batches of records that a user's own function parses."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.index import Index
from tfloop.data.loader import Loader, Request, map_present
from tfloop.data.order import Order
from tfloop.errors import InputError


class ParseLoader(Loader):
    threads = 4

    def __init__(
        self, index: Index, records: np.ndarray, parse: Callable[[Any], Any], request: Request
    ) -> None:
        self._index, self._records, self._request = index, records, request
        self._order = Order(len(records), request.batch_size, request.seed)
        self.batches, self.fingerprint = self._order.batches, f"{len(records)} examples"
        self.spec = (tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.int32))
        self._parse = tf.function(parse).get_concrete_function(tf.TensorSpec([], tf.string))
        self._parsed = map_present(tf.TensorSpec.from_tensor, self._parse.structured_outputs)
        labelled = isinstance(self._parsed, tuple | list) and len(self._parsed) in (2, 3)
        if not labelled and request.use != "predict":
            raise InputError("parse must return (x, y) or (x, y, weight).")
        self._labelled = labelled

    def load(self, number: int) -> tuple[np.ndarray, int]:
        chosen = self._order.examples(number)
        own = chosen[self._request.placement.rows(len(chosen))]
        # With no record to parse, the shapes would be unknown; a stand-in is dropped again.
        records = [
            self._index.read(record) for record in self._records[own if len(own) else chosen[:1]]
        ]
        return np.array(records, object), len(own)

    def finish(self, loaded: Any) -> Batch:
        records, rows = loaded
        parsed = tf.map_fn(self._parse, records, fn_output_signature=self._parsed)
        parsed = map_present(lambda tensor: tensor[:rows], parsed)
        if self._request.use == "predict":
            return Batch(parsed[0] if self._labelled else parsed)
        return Batch(*parsed)
