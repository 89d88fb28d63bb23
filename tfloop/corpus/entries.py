"""The clip, which every stage of `prepare` passes on, and the names of classes and splits."""

import dataclasses
import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from tfloop.data.paths import natural_key

SPLITS = ("train", "valid", "test")

_SPELLINGS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "validate", "validating"), "valid"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
    **dict.fromkeys(("dev", "devel", "development"), "dev"),
    **dict.fromkeys(("eval", "evaluation", "evaluate"), "eval"),
}


class Line(NamedTuple):
    """A place in a manifest. It is `named` if there are several."""

    file: str
    number: int
    named: bool = False

    def __str__(self) -> str:
        return f"{self.number} of {self.file}" if self.named else str(self.number)


@dataclasses.dataclass(frozen=True, slots=True)
class Clip:
    """A recording, or a stretch of one, that becomes one record."""

    path: str
    name: str  # The path from the data's own folder, with forward slashes.
    labels: tuple[str, ...]
    split: str = "train"
    group: str = ""
    span: tuple[float, float] | None = None  # Start and end in seconds.
    line: Line | None = None  # In the manifest, if there is one.
    fold: str = ""
    values: tuple[tuple[str, float | None], ...] = ()  # Of a regression, by name; None if unknown.
    unknown: tuple[str, ...] = ()  # Classes.
    # A recording that is at most this many seconds longer than `span` is the clip itself.
    slack: float | None = None

    @property
    def id(self) -> str:
        if self.span is None:
            return self.name
        start, end = (f"{time:.6f}".rstrip("0").rstrip(".") for time in self.span)
        return f"{self.name}@{start}-{end}"

    def about(self, message: str) -> str:
        return f"line {self.line}: {message}" if self.line else message


def tidy(name: str) -> str:
    """A name without the differences that cannot be seen."""
    visible = printable(name).replace("\u200b", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def printable(name: str) -> str:
    """A file's name as valid Unicode, even if the file system holds it in another encoding."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def natural(names: Iterable[str]) -> list[str]:
    """The distinct names in order, with 2 before 10."""
    return sorted(set(names), key=natural_key)


def lot(seed: int, *words: str) -> bytes:
    """A key that sorts at random, yet the same for any order of input and on any machine."""
    return hashlib.blake2b("\0".join((str(seed), *words)).encode(), digest_size=8).digest()


def splits_named(names: Iterable[str]) -> dict[str, str]:
    """The split that each name means. Names that mean none are left out."""
    words = {name: re.sub(r"[-_ ]?(set|data)$", "", name.casefold()) for name in names}
    kinds = {name: _SPELLINGS[word] for name, word in words.items() if word in _SPELLINGS}
    present = set(kinds.values())
    # Data sets come as train/dev/test, dev/eval, train/eval and train/eval/test.
    meaning = {
        "dev": "valid" if "train" in present else "train",
        "eval": "valid" if present - {"train"} == {"eval", "test"} else "test",
    }
    return {name: meaning.get(kind, kind) for name, kind in kinds.items()}


def describe_splits(splits: dict[str, str]) -> list[str]:
    """A line on the names that were read as another split's, if there are any."""
    read = [f"{name!r} as {splits[name]}" for name in natural(splits) if name != splits[name]]
    return [f"Splits: read {', '.join(read)}."] if read else []
