"""Writes a run's files on a thread, in the order in which they were asked for."""

import collections
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

_writers: weakref.WeakValueDictionary[str, "BackgroundWriter"] = weakref.WeakValueDictionary()


class BackgroundWriter:
    """A queue of writes to one folder.

    The disk goes through the same states as if each write were done at once, only later. After a
    write has failed, none of those behind it is done.
    """

    def __init__(self, folder: Path) -> None:
        self._queue: collections.deque[Callable[[], None]] = collections.deque()
        self._submitted = 0
        self._finished = 0
        self._failure: Exception | None = None
        self._cancelled = False
        self._change = threading.Condition()
        _writers[os.path.realpath(folder)] = self

    def submit(self, write: Callable[[], None]) -> int:
        """Queues a write, and returns the number by which `wait` knows it."""
        with self._change:
            if self._finished == self._submitted:
                threading.Thread(target=self._work, name="tfloop-writer", daemon=True).start()
            self._queue.append(write)
            self._submitted += 1
            return self._submitted

    def wait(self, seconds: float | None = None, until: int | None = None) -> bool:
        """Waits for the write numbered `until`, by default the last, and tells whether it is over.

        It may have failed, which `check` tells.
        """
        with self._change:
            wanted = self._submitted if until is None else until
            return self._change.wait_for(lambda: self._finished >= wanted, seconds)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._failure:
            raise self._failure

    def cancel(self) -> None:
        """Drops the writes that have not begun."""
        self._cancelled = True

    def _work(self) -> None:
        more = True
        while more:
            self._write_next()
            with self._change:
                self._finished += 1
                more = self._finished < self._submitted
                self._change.notify_all()

    def _write_next(self) -> None:
        """Does one write. Its arrays are freed on return, before anyone hears that it is over."""
        with self._change:
            write = self._queue.popleft()
        if self._failure or self._cancelled:
            return
        try:
            write()
        except Exception as error:
            self._failure = error


def wait_for_writes(folder: Path) -> None:
    """Returns once all that this process has queued for `folder` is over."""
    writer = _writers.get(os.path.realpath(folder))
    if writer:
        writer.wait()
