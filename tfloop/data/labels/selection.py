"""Chooses a run's classes among those in the records: merges some, and keeps all or a subset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfloop.data.labels.labels import Labels
from tfloop.data.settings import DataSettings
from tfloop.errors import InputError, did_you_mean
from tfloop.storage.text import rejoin_names

DROPPED = -1  # The target of a stored class that the run does not use.


class Selection(NamedTuple):
    """The classes that a run uses.

    Attributes:
        names: The names of the run's classes.
        targets: For each class in the records, the index in `names` of the class that it maps to,
            or `DROPPED`.
    """

    names: list[str]
    targets: list[int]


def select(stored_names: list[str], training: Labels, settings: DataSettings) -> Selection:
    """Chooses a run's classes by applying --merge_labels, --keep_labels and then --top_labels.

    Args:
        stored_names: The names of the classes in the records.
        training: The training clips' labels over those classes, by which frequency is judged.
        settings: The flags that choose classes. Without any, all of `stored_names` are used.
    """
    if not settings.chooses_classes:
        return Selection(stored_names, list(range(len(stored_names))))
    merged_names = _merged_names(stored_names, settings.merge_labels)
    kept = []
    # A name may hold the commas at which the flag's value was cut.
    for name_or_number in rejoin_names(
        settings.keep_labels, ",", lambda name: name in merged_names
    ):
        kept.append(merged_names[_find_class(name_or_number, merged_names, "keep_labels")])
    names = list(dict.fromkeys(kept or merged_names))
    if settings.top_labels:
        counts = training.mapped(_targets(merged_names, names), len(names)).per_class()
        most_frequent = np.argsort(-counts, kind="stable")[: settings.top_labels]
        names = [names[number] for number in most_frequent]
    return Selection(names, _targets(merged_names, names))


def _merged_names(stored_names: list[str], merge_labels: Sequence[str]) -> list[str]:
    """Returns each class's name after --merge_labels: with dog=bark+howl, "bark" becomes "dog"."""
    names = list(stored_names)
    # A name may hold the commas at which the flag's value was cut.
    for group in rejoin_names(merge_labels, ",", lambda text: _is_group(text, stored_names)):
        new_name, _, members = group.partition("=")
        if not new_name.strip() or not members:
            raise InputError(f"--merge_labels takes groups such as dog=bark+howl, not {group!r}.")
        for member in _split_members(members, stored_names):
            names[_find_class(member, stored_names, "merge_labels")] = new_name.strip()
    return names


def _is_group(text: str, stored_names: list[str]) -> bool:
    """Tells whether all members of a group such as "dog=bark+howl" are class names or numbers."""
    _, _, members = text.partition("=")
    return all(
        member in stored_names or member.isdigit()
        for member in _split_members(members, stored_names)
    )


def _split_members(members: str, stored_names: list[str]) -> list[str]:
    """Splits "bark+howl" at each plus sign that is no part of a stored class's name."""
    parts = rejoin_names(members.split("+"), "+", lambda name: name in stored_names)
    return [part.strip() for part in parts]


def _find_class(wanted: str, names: list[str], flag: str) -> int:
    """Returns the index in `names` of a class that --`flag` gives by its name or its number.

    Raises InputError if there is no such class.
    """
    if wanted in names:
        return names.index(wanted)
    if wanted.isdigit() and int(wanted) < len(names):
        return int(wanted)
    raise InputError(f"--{flag}: there is no class {wanted!r}.{did_you_mean(wanted, names)}")


def _targets(merged_names: list[str], chosen_names: list[str]) -> list[int]:
    """Returns the index of each of `merged_names` in `chosen_names`, or `DROPPED` if absent."""
    indices = {name: index for index, name in enumerate(chosen_names)}
    return [indices.get(name, DROPPED) for name in merged_names]
