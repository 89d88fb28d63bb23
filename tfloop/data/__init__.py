"""Sources of data that tfloop shuffles, shards, batches and resumes itself."""

from typing import TYPE_CHECKING

from tfloop.util import lazy

__all__ = ["PerWorker", "TFRecords"]

if TYPE_CHECKING:
    from tfloop.data.per_worker import PerWorker
    from tfloop.data.tfrecords import TFRecords
else:
    __getattr__ = lazy.exports(
        __name__, {"PerWorker": "tfloop.data.per_worker", "TFRecords": "tfloop.data.tfrecords"}
    )
