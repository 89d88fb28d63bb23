"""Signs of life during long work."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tfloop.errors import log

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_BARS, _WIDTH = 10, 0.5, 20


def progress(total: int | None, what: str) -> Callable[[int], None]:
    """A function to call with the count done. Work that is soon over says nothing."""
    last = time.monotonic()

    def update(done: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            log.info(f"  {done:,}{f' of {total:,}' if total else ''} {what}")

    return update


@contextlib.contextmanager
def progress_bar(total: int, what: str) -> Iterator[Callable[[int], None]]:
    """A function that any thread may call with the bytes it has done, of `total`.

    A terminal gets a bar on stderr, which is wiped at the end. A log gets `progress`'s lines.
    """
    lock, lines = threading.Lock(), progress(total // 10**6, f"MB {what}")
    started = drawn = time.monotonic()
    done = 0

    def advance(size: int) -> None:
        nonlocal done, drawn
        with lock:
            done += size
            if not sys.stderr.isatty():
                lines(done // 10**6)
            elif done and (now := time.monotonic()) - drawn >= _SECONDS_BETWEEN_BARS:
                drawn, filled = now, _WIDTH * done // total
                bar = "=" * filled + "." * (_WIDTH - filled)
                left = (now - started) * (total / done - 1)
                text = (
                    f"[{bar}] {done / 1e6:,.0f} of {total / 1e6:,.0f} MB {what}, {left:.0f} s left"
                )
                print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if drawn > started:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
