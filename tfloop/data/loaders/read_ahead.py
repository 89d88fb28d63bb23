"""Makes a loader's coming batches in threads: one for each core, or more if I/O is slow."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

from tfloop.data.batch import Batch
from tfloop.data.loaders.loader import BundleLoader, Loader
from tfloop.data.readers.base import WAITING_BATCHES
from tfloop.data.rounding import divide_up
from tfloop.util.cores import available_cores
from tfloop.util.pools import Pool

_MOST_THREADS = 32
_MOST_BYTES = 512 << 20  # In all the batches that are under way.

# Batches are stacked if at least `_LEAST_BUNDLED` of them fit in `_BUNDLE_BYTES`.
_BUNDLE_BYTES = 2 << 20
_LEAST_BUNDLED = 4
_MOST_BUNDLED = 16


class BundlePlace(NamedTuple):
    """Where a batch is: the number of its bundle, and how many batches come before it there."""

    bundle: int
    offset: int


class ReadAhead:
    """Loads a loader's batches ahead in threads, in numbered bundles. `take` returns a bundle.

    If batches are small, each bundle is a stack of them. Otherwise each is one batch. The last
    batch of a pass may be of another size, so it is always a bundle by itself. Bundle numbers keep
    counting across passes.

    Attributes:
        stacked: Whether bundles are stacks, with one more axis in front than a batch.
        bundles_per_pass: How many bundles a pass has.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._lock = threading.Lock()
        self._futures: dict[int, Future[Batch]] = {}
        self._pool = Pool(_MOST_THREADS, "tfloop-batch")

        rows = loader.placement.rows(loader.sampler.rows(0))
        batch_bytes = max(loader.row_bytes * (rows.stop - rows.start), 1)
        self._bundle_size = _batches_per_bundle(loader, batch_bytes)
        bundles_that_fit = _MOST_BYTES // (batch_bytes * self._bundle_size)
        self._most_at_once = max(1, min(bundles_that_fit, _MOST_THREADS))
        # One more than the cores, so that none idles while a batch is handed over.
        self._threads = available_cores() + 1 if loader.parallel else 1
        self._full_batches = loader.sampler.batches - 1
        self.stacked = self._bundle_size > 1
        self.bundles_per_pass = divide_up(self._full_batches, self._bundle_size) + 1

    def locate(self, number: int) -> BundlePlace:
        """Returns the bundle that holds the batch with this number, and its offset there."""
        pass_number, position_in_pass = divmod(number, self._full_batches + 1)
        bundles_before = pass_number * self.bundles_per_pass
        if position_in_pass == self._full_batches:
            return BundlePlace(bundles_before + self.bundles_per_pass - 1, offset=0)
        bundle, offset = divmod(position_in_pass, self._bundle_size)
        return BundlePlace(bundles_before + bundle, offset)

    def take(self, bundle: int) -> Batch:
        """Returns a bundle, blocking until it is loaded, and starts loading those that follow."""
        at_once = self._bundles_at_once()
        reader = self._loader.reader
        if reader:
            reader.expect(self._batch_numbers(bundle).start, at_once * self._bundle_size)
        with self._lock:
            self._cancel_far_from(bundle)
            if at_once > 1:
                self._submit(bundle, at_once)
            future = self._futures.pop(bundle, None)
        if future is None:
            return self._load(bundle)
        return future.result()

    def _bundles_at_once(self) -> int:
        """Returns how many bundles to load concurrently, which is more while reads block on I/O."""
        wanted = self._threads
        reader = self._loader.reader
        if reader and reader.waits:
            wanted = max(wanted, min(WAITING_BATCHES, reader.at_once))
        return min(wanted, self._most_at_once)

    def _cancel_far_from(self, bundle: int) -> None:
        """Cancels the submitted bundles that come before this one, or far after it."""
        for submitted in list(self._futures):
            if not bundle <= submitted < bundle + _MOST_THREADS:
                self._futures.pop(submitted).cancel()

    def _submit(self, first: int, count: int) -> None:
        """Submits `count` bundles from `first` on to the pool, except those already submitted."""
        stop = first + count
        if self._loader.sampler.seed is None:  # Data in input order has only one pass.
            stop = min(stop, self.bundles_per_pass)
        for bundle in range(first, stop):
            if bundle not in self._futures:
                self._futures[bundle] = self._pool.submit(self._load, bundle)

    def _batch_numbers(self, bundle: int) -> range:
        """Returns the numbers of the batches in a bundle."""
        pass_number, position_in_pass = divmod(bundle, self.bundles_per_pass)
        first_in_pass = min(position_in_pass * self._bundle_size, self._full_batches)
        count = max(1, min(self._bundle_size, self._full_batches - first_in_pass))
        first = pass_number * (self._full_batches + 1) + first_in_pass
        return range(first, first + count)

    def _load(self, bundle: int) -> Batch:
        numbers = self._batch_numbers(bundle)
        if self.stacked and isinstance(self._loader, BundleLoader):
            return self._loader.load_bundle(numbers)
        return self._loader.load(numbers.start)


def _batches_per_bundle(loader: Loader, batch_bytes: int) -> int:
    """Returns how many batches of `batch_bytes` each to load in one call. 1 means no stacking."""
    if not isinstance(loader, BundleLoader) or loader.parallel:
        return 1
    fitting = _BUNDLE_BYTES // batch_bytes
    if fitting < _LEAST_BUNDLED:
        return 1
    return min(fitting, _MOST_BUNDLED)
