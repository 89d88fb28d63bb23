"""A line now and then during long work."""

import time
from collections.abc import Callable

from tfloop.errors import log

_SECONDS_BETWEEN_LINES = 10


def progress(total: int | None, what: str) -> Callable[[int], None]:
    """A function to call with the count done. Work that is soon over says nothing."""
    last = time.monotonic()

    def update(done: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            log.info(f"  {done:,}{f' of {total:,}' if total else ''} {what}")

    return update
