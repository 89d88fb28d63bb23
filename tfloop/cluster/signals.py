"""Handles the signals that ask a run to stop, either at once or between blocks of steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from tfloop.errors import Interrupted

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_pending_signals: list[int] = []


def received() -> int:
    """Returns the number of the first stop signal that `deferred` has recorded, or 0 if none."""
    return _pending_signals[0] if _pending_signals else 0


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Only records stop signals, such as SIGTERM and SIGINT, inside the `with` block.

    The run can then poll `received`, and stop at a good moment. A second Ctrl-C raises
    KeyboardInterrupt at once.

    Yields:
        A list that is empty at first. After the `with` block it holds the signals that arrived.
    """
    arrived: list[int] = []

    def remember(number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in _pending_signals:
            raise KeyboardInterrupt
        _pending_signals.append(number)

    try:
        with _handled_by(remember):
            yield arrived
    finally:
        if _on_main_thread():
            arrived.extend(_pending_signals)
            _pending_signals.clear()


@contextlib.contextmanager
def immediate(when: str = "before training. The same command starts it again.") -> Iterator[None]:
    """Makes a stop signal, such as SIGTERM, raise Interrupted at once inside the `with` block.

    It is for times when there is nothing to save.

    Args:
        when: The end of the error's message, which begins like "Stopped by SIGTERM".
    """

    def stop(number: int, _frame: FrameType | None) -> None:
        raise interruption(number, when)

    with _handled_by(stop):
        yield


def interruption(number: int, when: str) -> Interrupted:
    """Returns the error for signal `number`, with a message like "Stopped by SIGTERM {when}"."""
    return Interrupted(f"Stopped by {signal.Signals(number).name} {when}")


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Installs a handler for the stop signals inside the `with` block, on the main thread only."""
    earlier_handlers = {number: signal.signal(number, handler) for number in _signals_to_handle()}
    try:
        yield
    finally:
        for number, earlier in earlier_handlers.items():
            # None stands for a handler that was not installed from Python.
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _signals_to_handle() -> list[signal.Signals]:
    """Returns the stop signals for which the calling thread may install a handler."""
    if not _on_main_thread():  # Python lets only the main thread handle signals.
        return []
    numbers = list(_STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # As under nohup, it stays ignored.
        numbers.remove(signal.SIGHUP)
    return numbers


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
