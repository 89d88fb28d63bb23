"""Makes a loader's coming batches in threads: one a core, or more while reads wait."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from tfloop.cores import available_cores
from tfloop.data.batch import Batch
from tfloop.data.loader import Loader

_MOST_BATCHES, _WHILE_WAITING = 32, 16
_MOST_BYTES = 512 << 20  # In the batches under way.


class ReadAhead:
    def __init__(self, loader: Loader) -> None:
        self._loader, self._lock = loader, threading.Lock()
        self._coming: dict[int, Future[Batch]] = {}
        self._pool = ThreadPoolExecutor(_MOST_BATCHES, "tfloop-batch")
        rows = loader.placement.rows(loader.sampler.rows(0))
        fitting = _MOST_BYTES // max(loader.row_bytes * (rows.stop - rows.start), 1)
        self._most = max(1, min(fitting, _MOST_BATCHES))
        self._cores = available_cores() if loader.parallel else 1

    def take(self, number: int) -> Batch:
        """Batch `number`. Those after it are begun, as far as the loader has any."""
        loader, reader = self._loader, self._loader.reader
        count = min(max(self._cores, _WHILE_WAITING * bool(reader and reader.waits)), self._most)
        stop = number + count
        if loader.sampler.seed is None:
            stop = min(stop, loader.sampler.batches)
        if reader:
            reader.expect(number, count)
        with self._lock:
            for stale in [n for n in self._coming if not 0 <= n - number < _MOST_BATCHES]:
                self._coming.pop(stale).cancel()
            for coming in range(number, stop) if count > 1 else ():
                if coming not in self._coming:
                    self._coming[coming] = self._pool.submit(loader.load, coming)
            begun = self._coming.pop(number, None)
        return begun.result() if begun else loader.load(number)
