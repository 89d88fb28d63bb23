"""Chooses a run's classes among the stored ones: --merge_labels, --keep_labels, --top_labels."""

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
        targets: For each stored class, the number of the run's class that it counts as, or
            `DROPPED`.
    """

    names: list[str]
    targets: list[int]


def select(stored_names: list[str], training: Labels, settings: DataSettings) -> Selection:
    """Merges the stored classes, then keeps the named ones, and of those the most frequent.

    Args:
        stored_names: The names of the classes in the records.
        training: The training clips' labels over those classes, by which frequency is judged.
        settings: The flags that choose classes. Without any, all stored classes are used.
    """
    if not settings.chooses_classes:
        return Selection(stored_names, list(range(len(stored_names))))
    merged_names = _merged_names(stored_names, settings.merge_labels)
    kept = []
    # A name may hold the commas at which the flag's value was cut.
    for word in rejoin_names(settings.keep_labels, ",", lambda name: name in merged_names):
        kept.append(merged_names[_find_class(word, merged_names, "keep_labels")])
    names = list(dict.fromkeys(kept or merged_names))
    if settings.top_labels:
        counts = training.mapped(_targets(merged_names, names), len(names)).per_class()
        most_frequent = np.argsort(-counts, kind="stable")[: settings.top_labels]
        names = [names[number] for number in most_frequent]
    return Selection(names, _targets(merged_names, names))


def _merged_names(stored_names: list[str], merge_labels: Sequence[str]) -> list[str]:
    """Returns the name that each stored class has after merging groups such as dog=bark+howl."""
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
    """Tells whether all that follows the "=" in `text` are stored classes, by name or number."""
    _, _, members = text.partition("=")
    return all(
        member in stored_names or member.isdigit()
        for member in _split_members(members, stored_names)
    )


def _split_members(members: str, stored_names: list[str]) -> list[str]:
    """Splits "bark+howl" at each plus sign that is no part of a stored class's name."""
    parts = rejoin_names(members.split("+"), "+", lambda name: name in stored_names)
    return [part.strip() for part in parts]


def _find_class(word: str, names: list[str], flag: str) -> int:
    """Returns the number of the class that a word of a flag gives, by its name or its number."""
    if word in names:
        return names.index(word)
    if word.isdigit() and int(word) < len(names):
        return int(word)
    raise InputError(f"--{flag}: there is no class {word!r}.{did_you_mean(word, names)}")


def _targets(merged_names: list[str], chosen_names: list[str]) -> list[int]:
    """Returns each stored class's place among the chosen names, or `DROPPED`."""
    places = {name: place for place, name in enumerate(chosen_names)}
    return [places.get(name, DROPPED) for name in merged_names]
