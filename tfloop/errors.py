"""The errors that tfloop raises on purpose, and the wording that their messages share."""

import difflib
import logging
import re
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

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


def in_users_code(error: BaseException) -> str:
    """' at FILE, line N: Kind: message', with the last place that is in no library."""
    libraries = ("site-packages", "dist-packages", "<frozen", f"{Path(__file__).parent}/")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not any(name in frame.filename for name in libraries)]
    place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
    return f"{place}: {type(error).__name__}: {one_line(error)}"


def public_uri(uri: str) -> str:
    """A URI without user, password and query, however they are spelled."""
    scheme, mark, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    place = re.split(r"[?;#]", rest)[0]
    # An @ after such a sign may end a password or lie inside one, so nothing is safe to keep.
    return scheme + mark + ("" if "@" in rest[len(place) :] else place.rpartition("@")[2])


def without_passwords(text: str, uri: str = "") -> str:
    """`text` with each URI made public, and without any piece of the secrets in `uri`."""
    text = re.sub(r"\w+://\S*", lambda match: public_uri(match[0]), text)
    public = set(re.findall(r"\w+", public_uri(uri)))
    for word in sorted(set(re.findall(r"\w+", uri)) - public, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W\d]){word}(?![^\W\d])", "***", text)
    return text
