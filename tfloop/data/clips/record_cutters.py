"""Chooses the cutter that reads windows from some records as directly as their form allows."""

import functools

import numpy as np

from tfloop.data.clips.cutter import SlicingCutter, WindowCutter
from tfloop.data.clips.direct_cutters import WORTH_THREADS, BandCutter, DirectCutter
from tfloop.data.clips.stored_clips import ClipOpener
from tfloop.data.index.index import Index
from tfloop.data.readers import bucket
from tfloop.data.readers.base import Reader
from tfloop.data.readers.bucket import AccessPlan
from tfloop.data.readers.local import KeepingReader
from tfloop.data.records.schema import Schema
from tfloop.data.spec import DataSpec

_MOST_KEPT = 256 << 20  # A data set of up to this many bytes is cached in memory once read.
_BYTES_PER_KEPT_CLIP = 400  # What a kept clip costs beyond its values.
_FLOAT_BYTES = 4
_TYPES_SENT_AS_STORED = ("int8", "int16", "float16", "float32")


def cutter_for(
    index: Index, records: np.ndarray, spec: DataSpec, access: AccessPlan
) -> WindowCutter:
    """Returns the fastest cutter that suits these records. `access` is the order of reading."""
    reader = bucket.reader_for(index, records, access)
    values = int(index.columns["length"][records].sum()) * (spec.schema.bins or 1)
    is_small = _FLOAT_BYTES * values + _BYTES_PER_KEPT_CLIP * len(records) <= _MOST_KEPT
    if not _can_send_as_stored(index, records, spec.schema):
        return _decoding_cutter(index, records, spec, reader, keeps_clips=is_small)
    stored_bytes = index.columns["size"][records].sum()
    if is_small and stored_bytes <= _MOST_KEPT and not index.remote:
        # Only windows of up to WORTH_THREADS bytes are gathered, so none overruns a record by more.
        reader = KeepingReader(reader, index, records, WORTH_THREADS)
    if spec.schema.bins_first:
        return BandCutter(index, records, spec, reader)
    return DirectCutter(index, records, spec, reader)


def _can_send_as_stored(index: Index, records: np.ndarray, schema: Schema) -> bool:
    """Returns whether the stored bytes can go to the device as they are, to be cast and scaled."""
    # uint8 will do for features, but uint8 samples would need an offset as well as a scale.
    is_byte_features = bool(schema.bins) and schema.dtype == np.uint8
    if schema.dtype.name not in _TYPES_SENT_AS_STORED and not is_byte_features:
        return False
    rates = index.columns["rate"][records]
    if not np.isin(rates, (0, schema.sample_rate or 0)).all():
        return False
    strides = index.columns["stride"][records]
    if strides.min() <= 0 or strides.min() != strides.max():
        return False
    is_mono = strides[0] == schema.dtype.itemsize
    return bool(schema.bins or is_mono)


def _decoding_cutter(
    index: Index, records: np.ndarray, spec: DataSpec, reader: Reader, *, keeps_clips: bool
) -> WindowCutter:
    """Returns a cutter that decodes clips on the host. With `keeps_clips`, each only once."""
    mean_size = index.columns["size"][records].mean()
    mean_values = index.columns["length"][records].mean() * (spec.schema.bins or 1)
    reader.allow_for(mean_size + _FLOAT_BYTES * mean_values)
    some_are_encoded = not index.columns["stride"][records].all()
    parallel = bool(mean_size > WORTH_THREADS or some_are_encoded)
    opener = ClipOpener(index, records, spec, reader)
    if keeps_clips:
        read_once = functools.cache(opener.read_whole)
        return SlicingCutter(spec, read_once, reader=reader, parallel=parallel)
    return SlicingCutter(spec, opener.open, reader=reader, parallel=parallel)
