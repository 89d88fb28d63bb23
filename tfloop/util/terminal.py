"""Lines that fit a terminal. In a log file they stay whole, so that grep finds them."""

import shutil
import sys
import textwrap
from typing import TextIO

# A notebook has no size, and scrolls sideways.
_UNKNOWN_SIZE = (200, 24)


def columns() -> int:
    """Returns how many characters a line may have without wrapping."""
    return shutil.get_terminal_size(_UNKNOWN_SIZE).columns - 1


def wrapped(line: str, *, indent: int = 0, stream: TextIO | None = None) -> str:
    """Breaks a line between words, if `stream`, by default stdout, is a terminal.

    The lines after the first are indented by `indent` spaces.
    """
    if not (stream or sys.stdout).isatty() or "\n" in line:
        return line
    return textwrap.fill(
        line,
        columns(),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
