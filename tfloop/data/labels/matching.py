"""Matches the classes of each set of records to those of a run, by name.

A set may name its own classes, in any order. It is decoded in that order, and its columns are then
moved to the run's. Positions count only where one side has no names, or has renamed the other's.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfloop.data.labels import decoding, label_formats
from tfloop.data.labels.label_set import LabelSet
from tfloop.data.labels.labels import Labels
from tfloop.data.labels.selection import DROPPED
from tfloop.data.labels.unknown_cells import UnknownCells
from tfloop.data.metadata.stated import is_renaming
from tfloop.errors import InputError, listing, log


@dataclasses.dataclass(frozen=True)
class StoredClasses:
    """The classes into which labels are decoded, before a run merges or drops any.

    Attributes:
        names: The name of each.
        format: The format of the training data's labels, which serves if a set states none.
        stated: What the training data's own metadata calls each, or None if it names none.
        used: The indices of those that the run needs. A set that lacks one causes a warning.
        allows_others: Whether labels of other classes are ignored. If not, they are refused.
        exclusive: Whether each clip has one class, so that a set need not name the others.
    """

    names: list[str]
    format: str
    stated: list[str] | None = None
    used: Sequence[int] = ()
    allows_others: bool = False
    exclusive: bool = False


def decode(label_sets: Sequence[LabelSet], columns: StoredClasses) -> Labels:
    """Decodes the labels of several sets into one matrix [records, columns]."""
    return Labels.stacked([_decode_set(label_set, columns) for label_set in label_sets])


def warn_of_renaming(place: str, old: Sequence[str], new: Sequence[str]) -> None:
    """Warns that the classes of the set at `place` are taken, by position, for others."""
    pairs = []
    for number, (old_name, new_name) in enumerate(zip(old, new)):
        if old_name != new_name and str(number) not in (old_name, new_name):
            pairs.append(f"{old_name!r} for {new_name!r}")
    if pairs:
        log.warning(f"In {place}, labels are matched by position, which takes {listing(pairs)}.")


def _are_numbers(names: Sequence[str]) -> bool:
    """Tells whether names are "0", "1" and so on, as those of unnamed classes are."""
    return all(name == str(number) for number, name in enumerate(names))


def _decode_set(label_set: LabelSet, columns: StoredClasses) -> Labels:
    """Decodes one set's labels into a matrix [records, columns]."""
    if label_set.probabilities:
        label_set = dataclasses.replace(
            label_set, stored=label_set.probabilities, format=label_formats.MULTI_HOT
        )
    label_format = _format_of(label_set, columns)
    own_names = label_set.names
    is_binary_index = label_format == label_formats.INDEX and len(own_names or ()) == 1
    if is_binary_index and len(columns.names) == 2:
        own_names = None  # The one name is that of the index 1.
    if label_set.format and not label_formats.are_alike(label_set.format, label_format):
        own_names = None  # They name something else, such as the classes whose numbers are values.
    targets = _targets(label_set, own_names, label_format, columns) if own_names else None
    if own_names is None or targets is None:
        return decoding.decode(
            label_set, label_format, columns.names, skip_other_words=columns.allows_others
        )

    if label_format == label_formats.TEXT and label_set.mask is None:
        # Words need no order, and the set's list of classes may have been edited.
        labels = decoding.decode(
            label_set, label_format, columns.names, skip_other_words=columns.allows_others
        )
    else:
        own_labels = decoding.decode(label_set, label_format, own_names)
        if label_format != label_formats.VALUES and not columns.allows_others:
            _refuse_other_classes(label_set, own_labels, own_names, targets, columns)
        labels = own_labels.mapped(targets, len(columns.names))
    return _with_lacking_classes(label_set, labels, label_format, targets, columns)


def _format_of(label_set: LabelSet, columns: StoredClasses) -> str:
    """Returns the format in which a set is read. Its classes may be stored unlike the run's."""
    if columns.format == label_formats.VALUES:
        return columns.format
    if not set(label_set.stored.words).isdisjoint(columns.names):
        return label_formats.TEXT
    if label_set.format in (label_formats.INDEX, label_formats.MULTI_HOT):
        return label_set.format
    return columns.format


def _targets(
    label_set: LabelSet, own_names: list[str], label_format: str, columns: StoredClasses
) -> list[int] | None:
    """Returns the column of each of a set's classes, or `DROPPED`. None means by position.

    Raises InputError if the set and the training data both name their columns, and share none.
    """
    if own_names in (columns.names, columns.stated):
        return None
    if label_formats.TEXT in (label_format, columns.format):
        places = _places(columns.names)
        return [places.get(name, DROPPED) for name in own_names]
    if sorted(own_names) != sorted(columns.names):
        are_unnamed = _are_numbers(columns.names) and not columns.stated
        names_may_differ = not columns.stated or len(own_names) == 1
        if are_unnamed or (names_may_differ and is_renaming(own_names, columns.names)):
            if not label_set.quiet:
                warn_of_renaming(label_set.place, own_names, columns.names)
            return None

    choices = [_find(own_names, names) for names in (columns.stated, columns.names) if names]
    targets = min(choices, key=lambda choice: choice.count(DROPPED))
    if set(targets) == {DROPPED}:
        raise InputError(
            f"The labels in {label_set.place} are for {listing(own_names)}, but the run's are for "
            f"{listing(columns.names)}. Labels are matched by name, so give both the same names."
        )
    return targets


def _find(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the index in `names` of each wanted name, or `DROPPED`.

    A name that is not there may match one that differs in letter case, unless that one is wanted.
    """
    places = _places(names)
    taken = set(wanted)
    folded_places = {name.casefold(): place for name, place in places.items() if name not in taken}
    targets = []
    for name in wanted:
        if name in places:
            targets.append(places[name])
        else:
            targets.append(folded_places.pop(name.casefold(), DROPPED))
    return targets


def _places(names: Sequence[str]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}


def _refuse_other_classes(
    label_set: LabelSet,
    labels: Labels,
    own_names: list[str],
    targets: list[int],
    columns: StoredClasses,
) -> None:
    """Raises InputError if a record has one of the set's classes that is none of the columns."""
    is_other = np.asarray(targets)[labels.columns] == DROPPED
    if is_other.any():
        entry = int(is_other.argmax())
        place = label_set.where(int(labels.rows[entry]))
        raise decoding.foreign_class_error(place, own_names[labels.columns[entry]], columns.names)


def _with_lacking_classes(
    label_set: LabelSet,
    labels: Labels,
    label_format: str,
    targets: list[int],
    columns: StoredClasses,
) -> Labels:
    """Returns a set's labels, completed for the columns that it does not name, and warns of those.

    A row with a value for each class says nothing of other classes, so those become unknown. So it
    is with a manifest's tag columns. A list of the classes that are present rules out the others.
    """
    is_lacking = ~np.isin(np.arange(len(columns.names)), targets) & (labels.per_class() == 0)
    if label_set.tag_columns:  # A column of zeros is none of the set's classes, but it was judged.
        is_lacking &= ~np.isin(columns.names, label_set.tag_columns)
    if columns.exclusive or not is_lacking.any():
        return labels
    has_rows = label_format in label_formats.PER_CLASS_FORMATS or bool(label_set.tag_columns)
    missed = [columns.names[column] for column in columns.used if is_lacking[column]]
    if missed and not label_set.quiet:
        meaning = "unknown" if has_rows else "absent"
        log.warning(
            f"{label_set.place} has no labels for {listing(missed)}. In its clips, they count as "
            f"{meaning}."
        )
    if not has_rows and not labels.unknown:
        return labels
    named_count = np.sum(~is_lacking)

    def unknown_rows(records: np.ndarray) -> np.ndarray:
        is_unknown = np.isnan(labels.dense(records))
        # A record of which nothing is known rules out nothing.
        says_nothing = has_rows | (is_unknown.sum(axis=1) >= named_count)
        return is_unknown | (says_nothing[:, None] & is_lacking)

    records = np.arange(labels.shape[0])
    return labels.with_unknown(UnknownCells.of(labels.shape, records, unknown_rows))
