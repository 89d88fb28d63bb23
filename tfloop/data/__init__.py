"""Sources of data that tfloop shuffles, shards, batches and resumes itself."""

from typing import TYPE_CHECKING

from tfloop import lazy

__all__ = ["TFRecords"]

if TYPE_CHECKING:
    from tfloop.data.tfrecords import TFRecords
else:
    __getattr__ = lazy.exports(__name__, {"TFRecords": "tfloop.data.tfrecords"})
