"""Brings the prefetch threads to rest before Python ends.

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
_closing, _called = threading.Event(), threading.Event()
_busy: set[int] = set()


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
