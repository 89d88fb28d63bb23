"""What a set's metadata, or a user, states about some records."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tfloop import storage
from tfloop.errors import InputError

NO_MASK = "none"  # As a `mask_key`, it says that all labels are known.


@dataclasses.dataclass(frozen=True)
class StatedLabels:
    """How some records' labels are to be read. A field that is None states nothing.

    Attributes:
        names: The class at each position of a row or a mask, and of each class index.
        format: One of the formats in `label_formats`.
        mask_key: The feature that says which labels are known, or `NO_MASK`.
        ignore_label: The stored value that marks a label as unknown.
        tag_columns: The only classes that were judged, if the labels come from a column for each.
        model_labelled: Whether the records hold a model's probability for each of `names`.
    """

    names: list[str] | None = None
    format: str | None = None
    mask_key: str | None = None
    ignore_label: str | None = None
    tag_columns: list[str] | None = None
    model_labelled: bool = False


class StatedAudio(NamedTuple):
    """How the raw samples in some records are to be read.

    Attributes:
        channels: How many channels are interleaved.
        sample_rate: Their rate, if it is stated.
    """

    channels: int
    sample_rate: int | None


def is_renaming(old: Sequence[str], new: Sequence[str]) -> bool:
    """Tells whether two lists of names are equally long, and no name has changed its place."""
    if len(old) != len(new):
        return False
    replaced = {was.casefold() for was, now in zip(old, new) if was.casefold() != now.casefold()}
    return not any(now.casefold() in replaced for was, now in zip(old, new) if was != now)


def read_if_present(path: str) -> str:
    """Returns the text of a UTF-8 file or object, or "" if it cannot be read."""
    try:
        return storage.read(path).decode(errors="replace")
    except InputError:
        return ""
