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
    """Bad settings or bad data. The message names the cause and the fix. Commands exit 2."""


class MissingPackage(InputError):
    """An optional package is not installed. The data is sound, so it must not be skipped."""


class RunError(RuntimeError):
    """The run failed: divergence, a lost worker, a full disk. Commands exit 1."""


class Interrupted(Exception):
    """A signal stopped the run after it was saved. Commands exit 75."""


def did_you_mean(word: str, choices: Iterable[str], template: str = "{!r}") -> str:
    """Returns " Did you mean ...?" with the choice closest to `word`, or "" if none is close.

    `template` formats that choice.
    """
    close_choices = difflib.get_close_matches(word, list(choices), n=1)
    if not close_choices:
        return ""
    return f" Did you mean {template.format(close_choices[0])}?"


def listing(items: Sequence[object], most: int = 10, separator: str = ", ") -> str:
    """Returns the first `most` items as text for a message, and says how many more there are."""
    text = separator.join(str(item) for item in items[:most])
    left_out = len(items) - most
    if left_out > 0:
        text += f"{separator}and {left_out:,} more"
    return text


def one_line(error: BaseException) -> str:
    """Returns an error's message on one line, without the colours and arguments that Keras adds."""
    without_colours = re.sub(r"\x1b\[\d+m", "", str(error))
    without_arguments = without_colours.partition("Arguments received")[0]
    return " ".join(without_arguments.split())


def location_and_message(error: BaseException) -> str:
    """Describes an error that arose in a user's code, as " at FILE, line N: Kind: message".

    The location is the traceback's innermost frame that is neither in tfloop nor in an installed
    package. If there is none, the result is only ": Kind: message".
    """
    description = f": {type(error).__name__}: {one_line(error)}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not _is_in_library(frame.filename):
            return f" at {frame.filename}, line {frame.lineno}{description}"
    return description


def _is_in_library(filename: str) -> bool:
    """Tells whether a source file belongs to tfloop, an installed package or Python's importer."""
    tfloop_folder = f"{Path(__file__).parent}/"
    library_markers = ("site-packages", "dist-packages", "<frozen", tfloop_folder)
    return any(marker in filename for marker in library_markers)


def public_uri(uri: str) -> str:
    """Returns a URI without its user, password and query, however they are spelled."""
    prefix = ""
    rest = uri
    if "://" in uri:
        scheme, _, rest = uri.partition("://")
        prefix = f"{scheme}://"
    before_query = re.split(r"[?;#]", rest)[0]
    query = rest.removeprefix(before_query)
    if "@" in query:
        # What looks like the query may be the end of a password, so nothing is safe to keep.
        return prefix
    without_login = before_query.rpartition("@")[2]
    return prefix + without_login


def without_passwords(text: str, uri: str = "") -> str:
    """Returns `text` with the user, password and query removed from each URI in it.

    If `uri` is given, each alphanumeric run in its user, password and query is also replaced by ***
    elsewhere in `text`, unless it also occurs in the rest of `uri`.
    """
    text = re.sub(r"\w+://\S*", lambda match: public_uri(match[0]), text)
    all_words = set(re.findall(r"\w+", uri))
    public_words = set(re.findall(r"\w+", public_uri(uri)))
    # The longest first, since a secret word may hold a shorter one.
    secret_words = sorted(all_words - public_words, key=len, reverse=True)
    letter = r"[^\W\d]"
    for word in secret_words:
        text = re.sub(rf"(?<!{letter}){word}(?!{letter})", "***", text)
    return text
