"""A validation split, carved from the training clips by class and in whole groups."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tfloop.corpus.entries import Clip, lot
from tfloop.corpus.inspection import Recording


def carve(
    clips: Sequence[Clip], recordings: Mapping[str, Recording], fraction: float, seed: int
) -> list[Clip]:
    """The clips, with about `fraction` of each class's training clips moved to validation."""
    units = _units([clip for clip in clips if clip.split == "train"], recordings)
    units.sort(key=lambda unit: lot(seed, "valid", min(clip.id for clip in unit)))
    # Clips with no label are shared out like a class.
    counts = [Counter(label for clip in unit for label in clip.labels or ("",)) for unit in units]
    chosen = {clip for index in _choose(counts, fraction) for clip in units[index]}
    return [dataclasses.replace(c, split="valid") if c in chosen else c for c in clips]


def group_names(clips: Sequence[Clip], recordings: Mapping[str, Recording]) -> dict[Clip, str]:
    """A name that clips share if they must stay together."""
    units = _units(clips, recordings)
    names = (max(clip.group for clip in unit) or min(clip.name for clip in unit) for unit in units)
    return {clip: name for unit, name in zip(units, names) for clip in unit}


def _units(clips: Sequence[Clip], recordings: Mapping[str, Recording]) -> list[list[Clip]]:
    """Sets of clips that must stay together: of one group, one recording or copies of it."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)
            key = parent
        return key

    for clip in clips:
        if clip.group:
            parents[root(recordings[clip.path].fingerprint)] = root(clip.group)
    units = defaultdict(list)
    for clip in clips:
        units[root(recordings[clip.path].fingerprint)].append(clip)
    return list(units.values())


def _choose(units: Sequence[Counter[str]], fraction: float) -> set[int]:
    """Greedy stratification. The rarest class goes first, as it has the fewest units to pick."""
    totals, holders = Counter[str](), defaultdict(list)
    for index, unit in enumerate(units):
        totals.update(unit)
        for label in unit:
            holders[label].append(index)
    wanted = {label: max(1, round(fraction * total)) for label, total in totals.items()}
    most = {label: min(n - 1, max(n // 2, wanted[label])) for label, n in totals.items()}
    taken, chosen = Counter[str](), set[int]()

    def allowed(index: int) -> bool:
        return index not in chosen and all(taken[c] + n <= most[c] for c, n in units[index].items())

    def harm(index: int) -> float:
        """How much further from their shares the classes would be with this unit."""
        return sum(
            (abs(taken[c] + n - wanted[c]) - abs(taken[c] - wanted[c])) / wanted[c]
            for c, n in sorted(units[index].items())
        )

    def take(index: int) -> None:
        chosen.add(index)
        taken.update(units[index])

    for label in sorted(totals, key=lambda label: (totals[label], label)):
        for index in holders[label]:
            if taken[label] < wanted[label] and allowed(index) and harm(index) < 0:
                take(index)
        # Too large a share is better than none.
        if not taken[label] and (spare := [index for index in holders[label] if allowed(index)]):
            take(min(spare, key=harm))
    return chosen
