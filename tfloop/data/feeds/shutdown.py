"""Ends the threads of input pipelines, after a pass and before Python ends.

A thread of TensorFlow's that calls into Python while the interpreter shuts down never returns,
and the iterator that waits for it then keeps the process alive for good.
"""

import atexit
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_QUIET_SECONDS, _MOST_SECONDS = 0.05, 10
_SECONDS_TO_CLOSE = 0.2
_closing, _called = threading.Event(), threading.Event()
_busy: set[int] = set()


def close(iterator: Any) -> None:
    """Ends an iterator for good, and waits only briefly for its threads.

    The pipeline itself ends at once. But on a busy host the thread that autotunes it often misses
    the end, and sleeps on for as long as the pass took, or up to a minute.
    """
    parts = dict(vars(iterator))
    vars(iterator).clear()
    closer = threading.Thread(target=parts.clear, name="tfloop-closer")
    closer.start()
    closer.join(_SECONDS_TO_CLOSE)


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for a prefetch thread to call. Once Python is ending, it fails at once."""

    def call(*arguments: Any) -> Any:
        _busy.add(threading.get_ident())
        try:
            if _closing.is_set():
                raise tf.errors.CancelledError(None, None, "Python is ending.")
            return function(*arguments)
        finally:
            _called.set()
            _busy.discard(threading.get_ident())

    return call


@atexit.register
def _settle() -> None:
    """Failures fill the prefetch buffers as batches would, and then no thread calls again."""
    _closing.set()
    deadline = time.monotonic() + _MOST_SECONDS
    while (_busy or _called.is_set()) and time.monotonic() < deadline:
        _called.clear()
        time.sleep(_QUIET_SECONDS)
