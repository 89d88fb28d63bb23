"""Threads for work that may go on after the main thread has returned."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Pool(ThreadPoolExecutor):
    """A thread pool that runs a task on the caller's thread if the executor rejects it.

    Python's pools refuse work once the main thread has returned, though a thread of the user's may
    still be training.
    """

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future:
        try:
            return super().submit(work, *arguments, **keywords)
        except RuntimeError:
            pass  # The work is done below, so that its own errors are not chained to this one.
        future: Future = Future()
        future.set_result(work(*arguments, **keywords))
        return future
