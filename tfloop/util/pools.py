"""Threads for work that may go on after the main thread has returned."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Pool(ThreadPoolExecutor):
    """Python's pools refuse work from then on, though a user's thread may still be training."""

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future:
        try:
            return super().submit(work, *arguments, **keywords)
        except RuntimeError:
            done: Future = Future()
        done.set_result(work(*arguments, **keywords))
        return done
