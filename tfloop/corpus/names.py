"""Cleans, sorts and describes the names of files, classes and splits."""

import unicodedata
from collections.abc import Iterable, Mapping

from tfloop.data.paths import natural_key

_ZERO_WIDTH_SPACE = "\u200b"


def tidy(name: str) -> str:
    """Normalizes a name: composes its accents (NFC), and strips and collapses its white space."""
    visible = printable(name).replace(_ZERO_WIDTH_SPACE, "")
    composed = unicodedata.normalize("NFC", visible)
    return " ".join(composed.split())


def printable(name: str) -> str:
    """Returns a file name as valid Unicode, with escapes for bytes that are not UTF-8."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def sorted_names(names: Iterable[str]) -> list[str]:
    """Returns the distinct names in order, with 2 before 10."""
    return sorted(set(names), key=natural_key)


def describe_splits(split_of_name: Mapping[str, str]) -> list[str]:
    """Returns a message such as ["Splits: read 'dev' as valid."], for the user.

    It lists the names that differ from the split that they mean. If none does, the list is empty.
    """
    readings = []
    for name in sorted_names(split_of_name):
        if name != split_of_name[name]:
            readings.append(f"{name!r} as {split_of_name[name]}")
    if not readings:
        return []
    return [f"Splits: read {', '.join(readings)}."]
