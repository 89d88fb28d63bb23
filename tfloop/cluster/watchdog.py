"""Ends a worker that waits too long for the others.

A thread inside a collective cannot be interrupted, so the only way out is to end the process.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

DEFAULT_TIMEOUT = 300.0
_SECONDS_BETWEEN_CHECKS = 0.25


class _Wait(NamedTuple):
    """A wait for other workers: when it began, and the message if it lasts too long."""

    since: float
    complaint: str


class _Watchdog:
    """Times waits from a background thread, and ends the process if one lasts too long.

    Attributes:
        timeout: The seconds that a wait may last.
    """

    def __init__(self) -> None:
        self.timeout = DEFAULT_TIMEOUT
        self._current_wait: _Wait | None = None
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def waiting(self, complaint: str) -> Iterator[None]:
        """Prints `complaint` and exits with status 1 if the `with` block outlasts the timeout.

        Such blocks may be nested. When an inner one ends, the outer one's timer restarts from zero.
        """
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="tfloop-watchdog", daemon=True)
            self._thread.start()
        outer_wait = self._current_wait
        self._current_wait = _Wait(time.monotonic(), complaint)
        try:
            yield
        finally:
            if outer_wait is None:
                self._current_wait = None
            else:
                self._current_wait = _Wait(time.monotonic(), outer_wait.complaint)

    def _watch(self) -> None:
        """Polls forever on the background thread, and ends the process if a wait has timed out."""
        while True:
            time.sleep(_SECONDS_BETWEEN_CHECKS)
            wait = self._current_wait
            if wait and time.monotonic() - wait.since > self.timeout:
                message = f"Error: waited {self.timeout:g} s (worker_timeout). {wait.complaint}"
                print(message, file=sys.stderr, flush=True)
                os._exit(1)


watchdog = _Watchdog()
