"""Shows that long work is going on: as a bar in a terminal, and as plain lines in a log."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

from tfloop.errors import log
from tfloop.util import console

_SECONDS_BETWEEN_BARS = 0.5
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress_bar(
    total: int | None, what: str, *, scale: float = 1
) -> Iterator[Callable[[int], None]]:
    """Shows progress in a `with` block, and yields a thread-safe `advance(amount)` function.

    A terminal gets a bar, which is erased at the end. Otherwise a line is logged now and then.
    Work that ends quickly shows nothing.

    Nothing is shown while `console.verbosity` is off.

    Args:
        total: The sum of all amounts to come, or None if that is not known.
        what: The words after the count, such as "clips scored".
        scale: A factor on the counts that are shown, such as 1e-6 to show bytes as MB.
    """
    count_format = "{n:,.0f} " + what
    if total:
        count_format = "{n:,.0f} of " + f"{total * scale:,.0f} {what}"
    if sys.stderr.isatty():
        stream: object = sys.stderr
        seconds = _SECONDS_BETWEEN_BARS
        layout = "[{bar:20}] " + count_format + ", {remaining} left" if total else count_format
    else:
        stream = _LogLines()
        seconds = _SECONDS_BETWEEN_LINES
        layout = "  " + count_format
    bar = tqdm(  # type: ignore[call-overload]
        total=total and total * scale,
        file=stream,
        bar_format=layout,
        ascii=".=",
        delay=seconds,
        mininterval=seconds,
        miniters=0,
        leave=False,
        position=0,
        disable=not console.is_verbose(),
    )
    lock = threading.Lock()

    def advance(amount: int) -> None:
        with lock:
            bar.update(amount * scale)

    with bar:
        yield advance


class _LogLines:
    """A stream for tqdm that logs each drawing of the bar as a line of its own."""

    def write(self, drawing: str) -> None:
        if drawing.strip():
            log.info(drawing.strip("\r").rstrip())
