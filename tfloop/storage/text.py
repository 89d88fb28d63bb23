"""Text files as people save them, and text that must stay text in a CSV file."""

import codecs
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfloop import storage
from tfloop.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MOST_PARTS = 8
# Such as a number or a YouTube id: it can call nothing, and programs must be able to match it.
_WORD = re.compile(r"[+-][\w.-]*")


def read_text(path: str | Path, what: str) -> str:
    """A file in UTF-8, UTF-16, UTF-32 or Windows-1252, with every line end as a newline."""
    try:
        raw = storage.read(path) if storage.is_url(path) else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    for encoding in _encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Files joined with `cat` carry marks in the middle; DOS tools end on Ctrl-Z.
            return re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")
    raise InputError(f"The {what} {path} is not text. Save it as plain text in UTF-8.")


def _encodings(raw: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return [encoding]
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    even, odd = raw[0::2].count(0), raw[1::2].count(0)
    if max(even, odd) > len(raw) // 4:
        return ["utf-16-le" if odd > even else "utf-16-be"]
    return ["utf-8", "cp1252"]


def csv_text(value: str) -> str:
    """`value`, behind an apostrophe if a spreadsheet would run it as a formula."""
    risky = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if risky and not _WORD.fullmatch(value) else value


def rejoined(parts: Sequence[str], mark: str, known: Callable[[str], Any]) -> list[str]:
    """Puts together again the known names that were cut at their own `mark`."""
    names, at = [], 0
    while at < len(parts):
        stops = range(min(len(parts), at + _MOST_PARTS), at + 1, -1)
        joined = ((s, m.join(parts[at:s]).strip()) for s in stops for m in (mark, f"{mark} "))
        at, name = next((pair for pair in joined if known(pair[1])), (at + 1, parts[at]))
        names.append(name)
    return names
