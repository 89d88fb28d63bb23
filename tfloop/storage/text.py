"""Reads text files in the common encodings, escapes CSV cells, and rejoins split names."""

import codecs
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfloop import storage
from tfloop.errors import InputError, listing, log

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
# Nearly any bytes are text in this encoding, so finding it proves nothing.
_GUESSED_ENCODING = "cp1252"
_WORD_BEYOND_ASCII = re.compile(r"[A-Za-z]{0,20}[^\x00-\x7f][^\s,;\"]{0,20}")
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


class Decoded(NamedTuple):
    """A file's text, with newlines as line ends, and Python's name for the encoding it was in."""

    text: str
    encoding: str


def read_text(path: str | Path, what: str, encoding: str | None = None) -> str:
    """Returns the text of a file, with newlines as line ends. It warns if the encoding is a guess.

    Args:
        path: A local path or a URL.
        what: What messages call the file, such as "manifest".
        encoding: The value of --encoding. By default it is UTF-8, UTF-16, UTF-32 or Windows-1252.
    """
    decoded = decode(read_bytes(path, what), f"{what} {path}", encoding)
    if encoding is None:
        warn_of_guessed_encodings({str(path): decoded})
    return decoded.text


def read_bytes(path: str | Path, what: str) -> bytes:
    """Returns the content at a local path or URL, or raises an InputError that calls it `what`."""
    try:
        return storage.read(path) if storage.is_url(path) else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error


def decode(content: bytes, name: str, encoding: str | None) -> Decoded:
    """Turns a file's bytes into text, or raises an InputError.

    Args:
        content: The bytes.
        name: What messages call the file, such as "manifest a.csv".
        encoding: The value of --encoding, or None to detect it.
    """
    if encoding is None:
        encoding = _detect_encoding(content)
        fault = f"The {name} is not text. Save it in UTF-8, or give prepare its --encoding."
    else:
        fault = f"The {name} is not text in --encoding={encoding}."
    if encoding is None:
        raise InputError(fault)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise InputError(
            f"--encoding={encoding} is not known. Give a name such as cp1251, shift_jis or gbk."
        ) from None
    except ValueError:
        raise InputError(fault) from None
    if "\0" in text:
        raise InputError(fault)
    text = re.sub(r"\r+\n|\r", "\n", text)
    # Files that were joined with `cat` have byte-order marks in the middle.
    text = text.replace(_BYTE_ORDER_MARK, "").rstrip(_DOS_END_OF_FILE)
    return Decoded(text, codecs.lookup(encoding).name)


def warn_of_guessed_encodings(decoded_by_path: Mapping[str, Decoded]) -> None:
    """Logs one warning for the files that were taken for Windows-1252, with a word to judge by."""
    word_by_path = {}
    for path, decoded in decoded_by_path.items():
        word = decoded.encoding == _GUESSED_ENCODING and _WORD_BEYOND_ASCII.search(decoded.text)
        if word:
            word_by_path[path] = word[0]
    if word_by_path:
        example = next(iter(word_by_path.values()))
        log.warning(
            f"Not in UTF-8, and so read as Windows-1252: {listing(list(word_by_path), 3)}. If "
            f"{example!r} looks wrong, save the text in UTF-8, or give prepare its --encoding."
        )


def _detect_encoding(content: bytes) -> str | None:
    """Returns which of the usual encodings the bytes are in, or None."""
    import chardet  # Commands that read no text, such as --help, need not wait for it.

    # To chardet, a stray control character such as Ctrl-Z makes a short file binary.
    sample = content.translate(_CONTROLS_TO_TABS)
    # It needs ten bytes to see UTF-16, and takes an accent in the last byte for UTF-8 that was cut
    # off. So the file is followed by its own start.
    sample += bytes(itertools.islice(itertools.cycle(sample), _REPEATED_BYTES))
    no_byte_limit = len(sample) + 1  # The only accent may be on the last line.
    detected = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=no_byte_limit)
    return detected["encoding"]


def escape_formula(value: str) -> str:
    """Returns a CSV cell's text, prefixed with ' if a spreadsheet would run it as a formula."""
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    if is_formula and not _SIGNED_WORD.fullmatch(value):
        return f"'{value}"
    return value


def unescape_formula(cell: str) -> str:
    """Returns the text that `escape_formula` has turned into this cell."""
    value = cell.removeprefix("'")
    return value if escape_formula(value) == cell else cell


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
