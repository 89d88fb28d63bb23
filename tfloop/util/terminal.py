"""Lines that fit a terminal. In a log file they stay whole, so that grep finds them."""

import shutil
import sys
import textwrap
from typing import TextIO

# Columns and lines for a notebook, which has no size and scrolls sideways.
_UNKNOWN_SIZE = (200, 24)


def columns() -> int:
    """Returns how many characters a line may have without wrapping."""
    width = shutil.get_terminal_size(fallback=_UNKNOWN_SIZE).columns
    return width - 1  # Some terminals wrap as soon as the last column is filled.


def wrapped(line: str, *, indent: int = 0, stream: TextIO | None = None) -> str:
    """Returns `line` word-wrapped to the terminal's width, if `stream` is a terminal.

    `stream` is stdout by default. The lines after the first are indented by `indent` spaces. Text
    that has line breaks already stays as it is.
    """
    stream = stream or sys.stdout
    if not stream.isatty() or "\n" in line:
        return line
    return textwrap.fill(
        line,
        width=columns(),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
