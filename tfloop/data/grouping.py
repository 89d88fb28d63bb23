"""Finds the clips that must stay on one side of every split."""

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

# The end of an id such as "a.wav@1.5-3".
_SEGMENT_TIMES = re.compile(r"@(?P<start>[\d.]+)-(?P<end>[\d.]+)$")


def segment_id(recording: str, start: float, end: float) -> str:
    """Returns the id of a recording's segment, such as "a.wav@1.5-3". The times are in seconds."""
    return f"{recording}@{_short_decimal(start)}-{_short_decimal(end)}"


def recording_of(clip_id: str) -> str:
    """Returns the recording in a clip's id: "a.wav" for the segment "a.wav@1.5-3"."""
    return _SEGMENT_TIMES.sub("", clip_id)


def times_in(clip_id: str) -> tuple[str, str]:
    """Returns the start and the end in a segment's id as text, which is empty for any other id."""
    match = _SEGMENT_TIMES.search(clip_id)
    if not match:
        return "", ""
    return match["start"], match["end"]


def _short_decimal(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".")


def linked_groups(
    recordings: Sequence[Hashable], named_groups: Sequence[Iterable[str]] = ()
) -> np.ndarray:
    """Returns a number for each clip, which it shares with all clips that must stay with it.

    Two clips are linked if they have the same recording, or a named group in common. Clips share a
    number if a chain of links joins them. The numbers count from 0, in order of first appearance.

    Args:
        recordings: Anything that identifies each clip's recording.
        named_groups: The names of each clip's groups, such as its speakers, if there are any.
    """
    links = _DisjointSets()
    first_recording_of_group: dict[str, Hashable] = {}
    for recording, names in zip(recordings, named_groups):
        for name in names:
            links.join(recording, first_recording_of_group.setdefault(name, recording))
    number_of_root: dict[Hashable, int] = {}
    numbers = []
    for recording in recordings:
        numbers.append(number_of_root.setdefault(links.root(recording), len(number_of_root)))
    return np.array(numbers, int)


class _DisjointSets:
    """A union-find structure. Each key is in a set of its own until it is joined to another."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self.root(first)] = self.root(second)

    def root(self, key: Hashable) -> Hashable:
        """Returns the key that stands for all the keys in the same set."""
        parent = self._parents.get(key, key)
        while parent != key:
            self._parents[key] = self._parents.get(parent, parent)  # Shortens the next search.
            key = parent
            parent = self._parents.get(key, key)
        return key
