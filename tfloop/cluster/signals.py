"""Stop signals, noted by a handler and acted on between blocks of steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfloop.errors import Interrupted

_STOPS = [getattr(signal, n) for n in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, n)]
_received: list[int] = []


def received() -> int:
    """The number of the first stop signal that is waiting to be acted on, or 0."""
    return _received[0] if _received else 0


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Notes stop signals for `received`. A second Ctrl-C raises KeyboardInterrupt."""

    def note(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    try:
        with _handled_by(note):
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            _received.clear()


@contextlib.contextmanager
def immediate() -> Iterator[None]:
    """Raises Interrupted on a stop signal, for the time when there is nothing to save."""

    def stop(number: int, _frame: Any) -> None:
        name = signal.Signals(number).name
        raise Interrupted(f"Stopped by {name} before training. The same command starts it again.")

    with _handled_by(stop):
        yield


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Python lets only the main thread handle signals.
    numbers = _STOPS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
