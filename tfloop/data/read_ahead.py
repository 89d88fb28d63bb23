"""Makes a loader's coming batches in threads: one a core, or more while reads wait."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from tfloop.cores import available_cores
from tfloop.data.batch import Batch
from tfloop.data.loader import BundleLoader, Loader

_MOST_THREADS, _WHILE_WAITING = 32, 16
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
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "tfloop-batch")
        rows = loader.placement.rows(loader.sampler.rows(0))
        size = max(loader.row_bytes * (rows.stop - rows.start), 1)
        fitting = _BUNDLE_BYTES // size if isinstance(loader, BundleLoader) else 1
        self._each = min(fitting, _MOST_BUNDLED) if fitting > 3 and not loader.parallel else 1
        self._most = max(1, min(_MOST_BYTES // (size * self._each), _MOST_THREADS))
        # One more than the cores, so that none idles while a batch is handed over.
        self._busy = available_cores() + 1 if loader.parallel else 1
        self._full = loader.sampler.batches - 1
        self.bundled, self.parcels = self._each > 1, -(-self._full // self._each) + 1  # In a pass.

    def locate(self, number: int) -> tuple[int, int]:
        """The parcel that holds a batch, and the batch's place in it."""
        lap, place = divmod(number, self._full + 1)
        parcel, inside = divmod(place, self._each) if place < self._full else (self.parcels - 1, 0)
        return lap * self.parcels + parcel, inside

    def take(self, parcel: int) -> Batch:
        """Those after it are begun too, as far as the loader has any."""
        loader, reader = self._loader, self._loader.reader
        count = min(max(self._busy, _WHILE_WAITING * bool(reader and reader.waits)), self._most)
        stop = parcel + count
        if loader.sampler.seed is None:
            stop = min(stop, self.parcels)
        if reader:
            reader.expect(self._numbers(parcel).start, count * self._each)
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
        first = min(place * self._each, self._full)
        start = lap * (self._full + 1) + first
        return range(start, start + max(1, min(self._each, self._full - first)))

    def _load(self, parcel: int) -> Batch:
        loader, numbers = self._loader, self._numbers(parcel)
        if self.bundled and isinstance(loader, BundleLoader):
            return loader.load_bundle(numbers)
        return loader.load(numbers.start)
