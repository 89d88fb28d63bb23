"""The errors that tfloop raises on purpose, and the wording that their messages share."""

import difflib
import logging
import re
from collections.abc import Iterable, Sequence

# Warnings go here. Python prints them to stderr unless the program sets up logging.
log = logging.getLogger("tfloop")


class InputError(ValueError):
    """Bad settings or bad data. The message names the cause and the mend. Commands exit 2."""


class RunError(RuntimeError):
    """The run failed: divergence, a lost worker, a full disk. Commands exit 1."""


class Interrupted(Exception):
    """A signal stopped the run after it was saved. Commands exit 75."""


def nearest(word: str, choices: Iterable[str], template: str = "{!r}") -> str:
    """' Did you mean ...?' with the closest choice, or nothing if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {template.format(close[0])}?" if close else ""


def listing(items: Sequence[object], most: int = 10, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    shown = separator.join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most:,} more"


def one_line(error: BaseException) -> str:
    """An error's message without the colours and the list of arguments that Keras adds."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).split("Arguments received")[0]
    return " ".join(text.split())


def without_passwords(text: str) -> str:
    """`text` with the user and password taken out of each URL."""
    return re.sub(r"//[^/\s]*@", "//", text)
