"""Batches of records that a user's own function parses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch, map_present
from tfloop.data.index.index import Index
from tfloop.data.loaders.loader import Loader, Request
from tfloop.data.readers import bucket
from tfloop.data.readers.local import Reader
from tfloop.data.sampler import Sampler
from tfloop.errors import InputError
from tfloop.util.content_hashes import content_hash
from tfloop.util.cores import available_cores


class ParseLoader(Loader):
    reader: Reader

    def __init__(
        self, index: Index, records: np.ndarray, parse: Callable[[Any], Any], request: Request
    ) -> None:
        self._records, self._request, self.placement = records, request, request.placement
        blocks = bucket.shuffle_for(index, records)
        self.sampler = sampler = Sampler(
            len(records), request.batch_size, request.seed, None, blocks
        )

        def chosen(number: int) -> np.ndarray:
            return sampler.examples(number)[request.placement.rows(sampler.rows(number))]

        self.reader = bucket.reader_for(index, records, bucket.AccessPlan(sampler, chosen))
        self.row_bytes = int(index.columns["size"][records].mean())
        self.reader.allow_for(self.row_bytes)
        content = content_hash([index.columns["checksum"][records].astype(np.int64)])
        order = f"in blocks of {sampler.blocks.size}: " if sampler.blocks else ""
        self.fingerprint = f"{order}{len(records)} examples, checksum {content}"
        self.batch_spec = Batch(tf.TensorSpec([None], tf.string))
        self._parse = tf.function(parse).get_concrete_function(tf.TensorSpec([], tf.string))
        self._parsed = map_present(tf.TensorSpec.from_tensor, self._parse.structured_outputs)
        labelled = isinstance(self._parsed, tuple | list) and len(self._parsed) in (2, 3)
        if not labelled and request.use != "predict":
            raise InputError("parse must return (x, y) or (x, y, weight).")
        self._labelled = labelled

    def load_rows(self, number: int, rows: slice) -> Batch:
        records = self._records[self.sampler.examples(number)[rows]].tolist()
        read = np.empty(len(records), object)

        def fill(rows: Sequence[int]) -> None:
            for row in rows:
                read[row] = bytes(self.reader.read(records[row]))

        self.reader.share_out(fill, range(len(records)))
        return Batch(read)

    def finish(self, loaded: tf.data.Dataset) -> tf.data.Dataset:
        @tf.autograph.experimental.do_not_convert
        def parse(batch: Batch) -> Batch:
            parsed = tf.map_fn(self._parse, batch.x, fn_output_signature=self._parsed)
            if self._request.use == "predict":
                parsed = [parsed[0] if self._labelled else parsed]
            return Batch(*parsed)._replace(total=batch.total)

        return loaded.map(parse, available_cores(), deterministic=True)
