"""Ends a worker that waits too long for the others.

A thread inside a collective cannot be interrupted, so the only way out is to end the process.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

DEFAULT_TIMEOUT = 300.0


class _Watchdog:
    def __init__(self) -> None:
        self.timeout = DEFAULT_TIMEOUT
        self._waiting: tuple[float, str] | None = None
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def waiting(self, complaint: str) -> Iterator[None]:
        """Exits with status 1 and `complaint` if the body outlasts the timeout."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="tfloop-watchdog", daemon=True)
            self._thread.start()
        outer, self._waiting = self._waiting, (time.monotonic(), complaint)
        try:
            yield
        finally:
            self._waiting = outer and (time.monotonic(), outer[1])

    def _watch(self) -> None:
        while True:
            time.sleep(0.25)
            waiting = self._waiting
            if waiting and time.monotonic() - waiting[0] > self.timeout:
                message = f"Error: waited {self.timeout:g} s (worker_timeout). {waiting[1]}"
                print(message, file=sys.stderr, flush=True)
                os._exit(1)


watchdog = _Watchdog()
