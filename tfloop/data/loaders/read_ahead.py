"""Makes a loader's coming batches in threads: one a core, or more while reads wait."""

import threading
from concurrent.futures import Future

from tfloop.data.batch import Batch
from tfloop.data.loaders.loader import BundleLoader, Loader
from tfloop.data.readers.local import WAITING_BATCHES
from tfloop.util.cores import available_cores
from tfloop.util.pools import Pool

_MOST_THREADS = 32
_MOST_BYTES = 512 << 20  # In the batches under way.
_BUNDLE_BYTES, _MOST_BUNDLED = 2 << 20, 16


class ReadAhead:
    """Gives a loader's batches in numbered parcels.

    A parcel is one batch or, if `bundled`, a stack of small ones. The last batch of a pass may be
    of another size, so it is always alone.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._lock = loader, threading.Lock()
        self._coming: dict[int, Future[Batch]] = {}
        self._pool = Pool(_MOST_THREADS, "tfloop-batch")
        rows = loader.placement.rows(loader.sampler.rows(0))
        size = max(loader.row_bytes * (rows.stop - rows.start), 1)
        fitting = _BUNDLE_BYTES // size if isinstance(loader, BundleLoader) else 1
        self._per_parcel = min(fitting, _MOST_BUNDLED) if fitting > 3 and not loader.parallel else 1
        self._most_parcels = max(1, min(_MOST_BYTES // (size * self._per_parcel), _MOST_THREADS))
        # One more than the cores, so that none idles while a batch is handed over.
        self._threads = available_cores() + 1 if loader.parallel else 1
        self._full_batches = loader.sampler.batches - 1
        self.bundled = self._per_parcel > 1
        self.parcels = -(-self._full_batches // self._per_parcel) + 1  # In a pass.

    def locate(self, number: int) -> tuple[int, int]:
        """The parcel that holds a batch, and the batch's place in it."""
        lap, place = divmod(number, self._full_batches + 1)
        parcel, inside = (
            divmod(place, self._per_parcel) if place < self._full_batches else (self.parcels - 1, 0)
        )
        return lap * self.parcels + parcel, inside

    def take(self, parcel: int) -> Batch:
        """Those after it are begun too, as far as the loader has any."""
        loader, reader = self._loader, self._loader.reader
        waiting = min(WAITING_BATCHES, reader.at_once) if reader and reader.waits else 1
        count = min(max(self._threads, waiting), self._most_parcels)
        stop = parcel + count
        if loader.sampler.seed is None:
            stop = min(stop, self.parcels)
        if reader:
            reader.expect(self._numbers(parcel).start, count * self._per_parcel)
        with self._lock:
            for stale in [n for n in self._coming if not 0 <= n - parcel < _MOST_THREADS]:
                self._coming.pop(stale).cancel()
            for coming in range(parcel, stop) if count > 1 else ():
                if coming not in self._coming:
                    self._coming[coming] = self._pool.submit(self._load, coming)
            begun = self._coming.pop(parcel, None)
        return begun.result() if begun else self._load(parcel)

    def _numbers(self, parcel: int) -> range:
        lap, place = divmod(parcel, self.parcels)
        first = min(place * self._per_parcel, self._full_batches)
        start = lap * (self._full_batches + 1) + first
        return range(start, start + max(1, min(self._per_parcel, self._full_batches - first)))

    def _load(self, parcel: int) -> Batch:
        loader, numbers = self._loader, self._numbers(parcel)
        if self.bundled and isinstance(loader, BundleLoader):
            return loader.load_bundle(numbers)
        return loader.load(numbers.start)
