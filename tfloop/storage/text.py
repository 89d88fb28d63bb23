"""Reads text files in the common encodings, escapes CSV cells, and rejoins split names."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tfloop import storage
from tfloop.errors import InputError

# With more encodings to choose from, chardet misreads Western files. "utf-8-sig", "utf-16" and
# "utf-32" are for files that start with a byte-order mark.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"  # Ctrl-Z.
_CONTROL_CHARACTERS = bytes(code for code in range(1, 32) if chr(code) not in "\t\n\r") + b"\x7f"
_CONTROLS_TO_TABS = bytes.maketrans(_CONTROL_CHARACTERS, b"\t" * len(_CONTROL_CHARACTERS))
_REPEATED_BYTES = 64  # How many bytes of padding chardet's sample gets.

_FORMULA_STARTS = ("=", "+", "-", "@")
# A negative number or a YouTube id, say. It is not escaped, since a spreadsheet can call nothing
# with it, and programs must be able to match it.
_SIGNED_WORD = re.compile(r"[+-][\w.-]*")

_MOST_PARTS_IN_A_NAME = 8


def read_text(path: str | Path, what: str) -> str:
    """Returns the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252.

    Every line end becomes a newline.

    Args:
        path: A local path or a URL.
        what: What error messages call the file, such as "manifest".
    """
    try:
        content = storage.read(path) if storage.is_url(path) else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    text = _decode(content)
    if text is None or "\0" in text:
        raise InputError(f"The {what} {path} is not text. Save it as plain text in UTF-8.")
    text = re.sub(r"\r+\n|\r", "\n", text)
    # Files that were joined with `cat` have byte-order marks in the middle.
    return text.replace(_BYTE_ORDER_MARK, "").rstrip(_DOS_END_OF_FILE)


def _decode(content: bytes) -> str | None:
    """Returns the bytes as text, or None if they are in none of the encodings that are read."""
    import chardet  # Commands that read no text, such as --help, need not wait for it.

    # To chardet, a stray control character such as Ctrl-Z makes a short file binary.
    sample = content.translate(_CONTROLS_TO_TABS)
    # It needs ten bytes to see UTF-16, and takes an accent in the last byte for UTF-8 that was cut
    # off. So the file is followed by its own start.
    sample += bytes(itertools.islice(itertools.cycle(sample), _REPEATED_BYTES))
    no_byte_limit = len(sample) + 1  # The only accent may be on the last line.
    detected = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=no_byte_limit)
    encoding = detected["encoding"]
    if encoding is None:
        return None
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        return None


def escape_formula(value: str) -> str:
    """Returns a CSV cell's text, prefixed with ' if a spreadsheet would run it as a formula."""
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    if is_formula and not _SIGNED_WORD.fullmatch(value):
        return f"'{value}"
    return value


def rejoin_names(parts: Sequence[str], mark: str, known: Callable[[str], object]) -> list[str]:
    """Repairs a split list of names, by rejoining the known names that contain the separator.

    If "Chirp, tweet" is known, ["Dog", "Chirp", "tweet"] becomes ["Dog", "Chirp, tweet"].

    Args:
        parts: The result of splitting a text at every `mark`.
        mark: The separator, such as a comma.
        known: Returns a true value for a name that exists, such as a class's name.
    """
    names = []
    start = 0
    while start < len(parts):
        name, part_count = _longest_leading_name(
            parts[start : start + _MOST_PARTS_IN_A_NAME], mark, known
        )
        names.append(name)
        start += part_count
    return names


def _longest_leading_name(
    parts: Sequence[str], mark: str, known: Callable[[str], object]
) -> tuple[str, int]:
    """Returns the longest known name that joins leading `parts`, and how many parts it uses.

    The parts are joined with the separator `mark`, with or without a space after it. If `known`
    accepts no such name, the result is `(parts[0], 1)`.
    """
    for part_count in range(len(parts), 1, -1):
        for separator in (mark, f"{mark} "):
            name = separator.join(parts[:part_count]).strip()
            if known(name):
                return name, part_count
    return parts[0], 1
