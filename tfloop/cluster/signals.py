"""Stop signals, noted by a handler and acted on between blocks of steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfloop.errors import Interrupted

_STOPS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_received: list[int] = []


def received() -> int:
    """The number of the first stop signal that is waiting to be acted on, or 0."""
    return _received[0] if _received else 0


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Columns stop signals for `received`. A second Ctrl-C raises KeyboardInterrupt.

    Afterwards, the list that it gave holds the signals that came.
    """
    came: list[int] = []

    def note(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    try:
        with _handled_by(note):
            yield came
    finally:
        if threading.current_thread() is threading.main_thread():
            came += _received
            _received.clear()


@contextlib.contextmanager
def immediate(when: str = "before training. The same command starts it again.") -> Iterator[None]:
    """Raises Interrupted on a stop signal, for the time when there is nothing to save."""

    def stop(number: int, _frame: Any) -> None:
        raise interruption(number, when)

    with _handled_by(stop):
        yield


def interruption(number: int, when: str) -> Interrupted:
    return Interrupted(f"Stopped by {signal.Signals(number).name} {when}")


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Python lets only the main thread handle signals.
    numbers = list(_STOPS) if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # As under nohup.
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
