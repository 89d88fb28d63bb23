"""The clip, which every stage of `prepare` passes on to the next."""

import dataclasses
import hashlib
from collections.abc import Iterable, Set
from typing import NamedTuple

from tfloop.data.grouping import segment_id
from tfloop.data.records.keys import Annotation
from tfloop.data.split_names import TRAIN


class Line(NamedTuple):
    """A line of a manifest. Its `str` is "7" or "7 of a.csv", to follow the word "line".

    Attributes:
        file: The manifest's path.
        number: The line's number, counted from 1.
        show_file: Whether to print the file too, as is needed if there are several manifests.
    """

    file: str
    number: int
    show_file: bool = False

    def __str__(self) -> str:
        if self.show_file:
            return f"{self.number} of {self.file}"
        return str(self.number)


class Span(NamedTuple):
    """A stretch of a recording, in seconds from its beginning."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Stretch(NamedTuple):
    """A span of a recording, and what is known there of the class with this name."""

    span: Span
    name: str
    kind: Annotation

    @property
    def is_heard(self) -> bool:
        """Whether the class is heard in all of the span, or at least somewhere in it."""
        return self.kind in (Annotation.EVENT, Annotation.WEAK)


class Target(NamedTuple):
    """One value that a regression predicts, and its column's name. The value None is unknown."""

    name: str
    value: float | None


@dataclasses.dataclass(frozen=True, slots=True)
class Clip:
    """A recording, or a stretch of one, that becomes one record.

    Attributes:
        path: Where the recording can be opened.
        name: Its path from the data's own folder, with forward slashes.
        labels: The classes that are present.
        split: One of `split_names.SPLITS`.
        group: The name that the manifest gives to clips that must stay together, or "".
        span: Its start and end in the recording, or None for the whole recording.
        line: The row of the manifest that the clip comes from, if there is a manifest.
        fold: The manifest's fold for cross-validation, or "".
        targets: The numbers of a regression, which has no `labels`.
        unknown: The classes of which nobody has said whether they are present.
        absent: The classes that the manifest names as not present.
        complete: Whether the manifest has spoken of every class, as a row of 0 and 1 does. All that
            are in neither `labels` nor `unknown` are then stated to be absent.
        nothing_known: Whether its label is a placeholder such as "?", which leaves every class
            unknown, also those of other manifests.
        slack: If the recording is at most this many seconds longer than `span`, it counts as
            already cut, and is used whole. With None, `span` always applies.
        span_is_guessed: Whether `span` comes from columns that may instead tell where the recording
            was cut from.
        tag_columns: The classes that the manifest has a column of marks for, if it has such.
        other_groups: The further groups of a clip that is in several, such as a second speaker.
        stretches: For detection, the annotated stretches that reach into the clip; else None.
        probabilities: If the clip is model-labelled, its probability for each of `tag_columns`.
            `labels` then has the likely classes.
    """

    path: str
    name: str
    labels: tuple[str, ...]
    split: str = TRAIN
    group: str = ""
    span: Span | None = None
    line: Line | None = None
    fold: str = ""
    targets: tuple[Target, ...] = ()
    unknown: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    complete: bool = False
    nothing_known: bool = False
    slack: float | None = None
    span_is_guessed: bool = False
    tag_columns: tuple[str, ...] = ()
    other_groups: tuple[str, ...] = ()
    stretches: tuple[Stretch, ...] | None = None
    probabilities: tuple[float, ...] = ()

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of all the groups that the clip is in."""
        return (self.group, *self.other_groups) if self.group else ()

    def with_groups(self, groups: Iterable[str]) -> "Clip":
        """Returns a copy that is in just these groups. An empty name stands for no group."""
        first, *others = sorted(set(groups) - {""}, reverse=True) or [""]
        return dataclasses.replace(self, group=first, other_groups=tuple(others))

    @property
    def id(self) -> str:
        """The record's id: the clip's name, and for a segment its times, as in "a.wav@1.5-3"."""
        if self.span is None:
            return self.name
        return segment_id(self.name, self.span.start, self.span.end)

    def is_unlabelled(self, classes: Set[str]) -> bool:
        """Tells whether all of `classes` are unknown, as for a clip that nobody listened to."""
        if self.nothing_known:
            return True
        return bool(self.unknown) and not self.labels and classes <= set(self.unknown)

    def prefix_manifest_line(self, message: str) -> str:
        """Returns the message with a prefix such as "line 7: " if the clip has a manifest line."""
        if self.line:
            return f"line {self.line}: {message}"
        return message


def shuffle_key(seed: int, purpose: str, clip_id: str) -> bytes:
    """Returns a hash to sort by, which shuffles clips alike for any input order and machine.

    Each `purpose` gives an order of its own.
    """
    text = f"{seed}\0{purpose}\0{clip_id}"
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
