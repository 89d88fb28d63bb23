"""Divides clips so that groups stay whole and each class is shared out evenly.

Every function takes the clips in the same form:

- `groups` holds each clip's group, numbered from 0 without gaps.
- `labels` says which classes each clip has. Its values are not used.

`spread` deals the groups into equal parts, for cross-validation. Two rules set a share aside for
validation, with the same arguments and result. New code should use `hold_out_by_class`, which keeps
even rare classes on both sides. `hold_out_parts` does not, and rounds the share to whole parts; it
is the rule within a fold.

The random draws of `spread` and `hold_out_parts` must not change, or stored runs' splits would.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from tfloop.data.labels.labels import Labels


class _ClassCounts(NamedTuple):
    """A sparse [groups, classes] matrix of how many clips of each class a group holds.

    Attributes:
        classes: The class of each entry. Entries are sorted by group, and then by class.
        counts: The number of clips of each entry.
        edges: Where each group's entries start, and where the last group's end.
    """

    classes: np.ndarray
    counts: np.ndarray
    edges: np.ndarray

    def entries_of(self, group: int) -> slice:
        """Returns the slice of `classes` and `counts` that belongs to a group."""
        return slice(self.edges[group], self.edges[group + 1])


def _count_classes(
    groups: np.ndarray, clips: np.ndarray, classes: np.ndarray, num_classes: int
) -> _ClassCounts:
    """Counts labels by group and class. Label `i` says that `clips[i]` has `classes[i]`."""
    cells, counts = np.unique(groups[clips] * num_classes + classes, return_counts=True)
    cell_groups, cell_classes = np.divmod(cells, num_classes)
    num_groups = groups.max() + 1
    edges = np.searchsorted(cell_groups, np.arange(num_groups + 1))
    return _ClassCounts(cell_classes, counts, edges)


def spread(groups: np.ndarray, labels: Labels, parts: int) -> np.ndarray:
    """Divides groups of clips into parts of similar size and class mix. Returns each clip's part.

    Each group in turn goes to the part that so far has least of its classes and of all clips.
    """
    # One more class, which every clip has, evens out the sizes of the parts.
    size_class = labels.shape[1]
    num_classes = size_class + 1
    clips = np.concatenate([labels.rows, np.arange(len(groups))])
    classes = np.concatenate([labels.columns, np.full(len(groups), size_class)])
    matrix = _count_classes(groups, clips, classes, num_classes)

    class_totals = np.bincount(matrix.classes, weights=matrix.counts)
    shares = matrix.counts / class_totals[matrix.classes]

    # The groups that hold most of some class go first, while there is room to even them out.
    num_groups = groups.max() + 1
    largest_shares = np.maximum.reduceat(shares, matrix.edges[:-1])
    tie_breakers = np.random.RandomState(0).permutation(num_groups)
    order = np.lexsort((tie_breakers, -largest_shares))

    shares_in_parts = np.zeros((parts, num_classes))
    part_of_group = np.zeros(num_groups, int)
    for group in order.tolist():
        entries = matrix.entries_of(group)
        group_classes = matrix.classes[entries]
        group_shares = shares[entries]
        crowding = (shares_in_parts[:, group_classes] * group_shares).sum(axis=1)
        part = crowding.argmin()
        part_of_group[group] = part
        shares_in_parts[part, group_classes] += group_shares
    return part_of_group[groups]


def hold_out_parts(groups: np.ndarray, labels: Labels, fraction: float) -> np.ndarray:
    """Returns a mask of the clips to hold out for validation: about `fraction`, in whole groups.

    The groups are spread over about 1 / `fraction` equal parts, and the first is held out.
    """
    num_groups = groups.max() + 1
    parts = min(max(round(1 / fraction), 2), num_groups)
    held_parts = max(round(fraction * parts), 1)
    return spread(groups, labels, parts) < held_parts


def hold_out_by_class(groups: np.ndarray, labels: Labels, fraction: float) -> np.ndarray:
    """Returns a mask of the clips to set aside: about `fraction` of each class.

    At least one clip of each class is set aside if possible, but never all of them. Groups stay
    whole. Those with low numbers are preferred, so number them at random. A group with no label at
    all is never set aside.
    """
    matrix = _count_classes(groups, labels.rows, labels.columns, labels.shape[1])
    group_counts = []
    for group in range(groups.max() + 1):
        entries = matrix.entries_of(group)
        classes = matrix.classes[entries].tolist()
        counts = matrix.counts[entries].tolist()
        group_counts.append(dict(zip(classes, counts)))
    chosen_groups = _GreedyChoice(group_counts, fraction).choose()
    return np.isin(groups, list(chosen_groups))


class _GreedyChoice:
    """Picks groups of clips to hold out for validation, one class at a time.

    Args:
        group_counts: For each group, its number of clips by class.
        fraction: The share of each class's clips to hold out.
    """

    def __init__(self, group_counts: list[dict[int, int]], fraction: float) -> None:
        self._group_counts = group_counts
        self._class_totals = Counter[int]()
        self._groups_with_class = defaultdict[int, list[int]](list)
        for group, counts in enumerate(group_counts):
            self._class_totals.update(counts)
            for label in counts:
                self._groups_with_class[label].append(group)

        # A class may exceed its target, up to half of its clips, but is never held out entirely.
        self._targets = {}
        self._limits = {}
        for label, total in self._class_totals.items():
            self._targets[label] = max(1, round(fraction * total))
            self._limits[label] = min(total - 1, max(total // 2, self._targets[label]))

        self._chosen_groups = set[int]()
        self._clips_taken = Counter[int]()

    def choose(self) -> set[int]:
        """Returns the groups to hold out. Rare classes go first, as they have the least choice."""
        for label in sorted(self._class_totals, key=lambda c: (self._class_totals[c], c)):
            self._choose_for(label)
        return self._chosen_groups

    def _choose_for(self, label: int) -> None:
        """Holds out groups with this class until it reaches its target number of held-out clips.

        A group is passed over unless it brings its classes nearer to their targets overall.
        """
        candidates = self._groups_with_class[label]
        for group in candidates:
            if self._clips_taken[label] >= self._targets[label]:
                break
            if self._may_take(group) and self._harm(group) < 0:
                self._take(group)

        if not self._clips_taken[label]:  # Too large a share is better than none.
            allowed = [group for group in candidates if self._may_take(group)]
            if allowed:
                self._take(min(allowed, key=self._harm))

    def _may_take(self, group: int) -> bool:
        """Returns whether a group is not held out yet, and would put no class over its limit."""
        if group in self._chosen_groups:
            return False
        counts = self._group_counts[group]
        return all(self._clips_taken[c] + counts[c] <= self._limits[c] for c in counts)

    def _harm(self, group: int) -> float:
        """Returns how holding out a group would change its classes' distances from their targets.

        A target is the wanted number of held-out clips. The changes are relative to the targets,
        and summed. A negative result is an improvement.
        """
        changes = []
        for label, count in self._group_counts[group].items():
            target = self._targets[label]
            miss_now = abs(self._clips_taken[label] - target)
            miss_after = abs(self._clips_taken[label] + count - target)
            changes.append((miss_after - miss_now) / target)
        return sum(changes)

    def _take(self, group: int) -> None:
        self._chosen_groups.add(group)
        self._clips_taken.update(self._group_counts[group])
