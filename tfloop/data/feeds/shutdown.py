"""Ends the threads of input pipelines, after a pass and before Python ends.

A thread of TensorFlow's that calls into Python while the interpreter shuts down never returns,
and the iterator that waits for it then keeps the process alive for good.
"""

import atexit
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_SECONDS_TO_CLOSE = 0.2
# At exit, the threads count as ended once none has called for this long.
_QUIET_SECONDS = 0.05
_MOST_SECONDS_AT_EXIT = 10

_python_is_ending = threading.Event()
_called_lately = threading.Event()
_threads_in_a_call: set[int] = set()


def close(iterator: object) -> None:
    """Destroys a `tf.data` iterator on another thread, and waits only briefly for that.

    The pipeline itself ends at once. But on a busy host the thread that autotunes it often misses
    the end, and sleeps on for as long as the pass took, or up to a minute.
    """
    # Whoever drops the last reference to its resources waits for them, so another thread does.
    resources = dict(vars(iterator))
    vars(iterator).clear()
    closer = threading.Thread(target=resources.clear, name="tfloop-closer")
    closer.start()
    closer.join(_SECONDS_TO_CLOSE)


def guarded(function: Callable[[Argument], Result]) -> Callable[[Argument], Result]:
    """Wraps a function for a prefetch thread to call, to raise CancelledError at Python's exit."""

    def call(argument: Argument) -> Result:
        _threads_in_a_call.add(threading.get_ident())
        try:
            if _python_is_ending.is_set():
                raise tf.errors.CancelledError(None, None, "Python is ending.")
            return function(argument)
        finally:
            _called_lately.set()
            _threads_in_a_call.discard(threading.get_ident())

    return call


@atexit.register
def _wait_for_prefetch_threads() -> None:
    """At exit, makes the functions that `guarded` wrapped raise, and waits until calls stop.

    The failures fill the prefetch buffers as batches would, and then no thread calls again.
    """
    _python_is_ending.set()
    deadline = time.monotonic() + _MOST_SECONDS_AT_EXIT
    while (_threads_in_a_call or _called_lately.is_set()) and time.monotonic() < deadline:
        _called_lately.clear()
        time.sleep(_QUIET_SECONDS)
