"""Writes a run's files on a background thread, in the order in which they were submitted."""

import collections
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

# The newest writer of each folder, by the folder's real path.
_writers: weakref.WeakValueDictionary[str, "BackgroundWriter"] = weakref.WeakValueDictionary()


class BackgroundWriter:
    """A queue of writes to one folder, which a background thread runs in order.

    The disk goes through the same states as if each write were done at once, only later. After a
    write has failed, all later ones are skipped.
    """

    def __init__(self, folder: Path) -> None:
        self._queue: collections.deque[Callable[[], None]] = collections.deque()
        self._submitted_count = 0
        self._finished_count = 0  # With those that failed or were dropped.
        self._failure: Exception | None = None
        self._cancelled = False
        self._condition = threading.Condition()  # Guards the queue and the counts.
        _writers[os.path.realpath(folder)] = self

    def submit(self, write: Callable[[], None]) -> int:
        """Queues a function that writes, and returns its sequence number for `wait(until=...)`."""
        with self._condition:
            is_idle = self._finished_count == self._submitted_count
            if is_idle:
                threading.Thread(target=self._work, name="tfloop-writer", daemon=True).start()
            self._queue.append(write)
            self._submitted_count += 1
            return self._submitted_count

    def wait(self, seconds: float | None = None, until: int | None = None) -> bool:
        """Waits for a write and all before it to finish. Returns False if the wait timed out.

        A failed write counts as finished; `check` raises its error.

        Args:
            seconds: The longest time to wait, or None for no limit.
            until: The number that `submit` returned for the write. None means the latest write.
        """
        with self._condition:
            number = self._submitted_count if until is None else until
            return self._condition.wait_for(lambda: self._finished_count >= number, seconds)

    def check(self) -> None:
        """Raises the error of a write that has failed, if one has."""
        if self._failure:
            raise self._failure

    def cancel(self) -> None:
        """Drops the writes that have not begun, and all that are submitted later."""
        self._cancelled = True

    def _work(self) -> None:
        """Does the queued writes, on a thread that ends when there are none left."""
        has_more = True
        while has_more:
            self._write_next()
            with self._condition:
                self._finished_count += 1
                has_more = self._finished_count < self._submitted_count
                self._condition.notify_all()

    def _write_next(self) -> None:
        """Runs the oldest queued write, unless one has failed or the queue was cancelled.

        It is a method of its own so that the write's arrays are freed before any waiter is woken.
        """
        with self._condition:
            write = self._queue.popleft()
        if self._failure or self._cancelled:
            return
        try:
            write()
        except Exception as error:
            self._failure = error


def wait_for_writes(folder: Path) -> None:
    """Blocks until this process's background writes to `folder` have finished."""
    writer = _writers.get(os.path.realpath(folder))
    if writer is not None:
        writer.wait()
