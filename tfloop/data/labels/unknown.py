"""Finds the labels that are unknown: those that equal `ignore_label`, or that a mask hides.

A *mark* is an entry in a record's labels that equals `ignore_label`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels.labels import Labels
from tfloop.data.records import ragged
from tfloop.errors import InputError

# Returns the file and position of the record with a given number, for an error message.
Where = Callable[[int], str]

# In `Marks.places`: the record lists its classes, and all those that it does not list are unknown.
_ALL_UNLISTED = -1


class Marks(NamedTuple):
    """The entries of the records' labels that equal `ignore_label`, and so mean "unknown"."""

    rows: np.ndarray  # The number of each entry's record.
    places: np.ndarray  # The class that each entry makes unknown, or `_ALL_UNLISTED`.


def equals_ignore_label(
    labels: StoredLabels, values: np.ndarray, ignore_label: str | None
) -> np.ndarray:
    """Returns a mask of the `values` that equal `ignore_label`.

    `values` are taken from `labels`, so for text they are indices into `labels.words`. Raises
    InputError if `ignore_label` is text but the labels are numbers.
    """
    none_marked = np.zeros(len(values), bool)
    if ignore_label is None or not labels.type:
        return none_marked
    if labels.is_text:
        if ignore_label not in labels.words:
            return none_marked
        return values == labels.words.index(ignore_label)
    try:
        number = float(ignore_label)
    except ValueError:
        raise InputError(
            f"--ignore_label={ignore_label} is text, but the labels are numbers."
        ) from None
    if math.isnan(number):
        return np.isnan(values)
    return values == np.float32(number)


def take_out_marks(
    labels: StoredLabels, ignore_label: str | None, *, in_rows: bool
) -> tuple[StoredLabels, Marks]:
    """Returns the labels without the entries that equal `ignore_label`, and where those were.

    Args:
        labels: The labels as they are stored.
        ignore_label: The value that marks an unknown label, if any does.
        in_rows: Whether a record has a value for every class, so that such an entry becomes 0.
            Otherwise it lists its classes, and the entry is removed from the list.
    """
    if ignore_label is None:
        return labels, Marks(rows=np.zeros(0, int), places=np.zeros(0, int))
    rows, values = labels.all_entries()
    marked = equals_ignore_label(labels, values, ignore_label)
    if in_rows:
        counts = labels.counts
        places = np.arange(len(rows)) - ragged.list_starts(counts)[rows]
        marks = Marks(rows[marked], places[marked])
    else:
        counts = np.bincount(rows[~marked], minlength=len(labels.counts))
        index_among_unmarked = np.cumsum(~marked) - 1
        places = index_among_unmarked - ragged.list_starts(counts)[rows]
        marks = Marks(rows[marked], np.full(marked.sum(), _ALL_UNLISTED))
    words = labels.words
    if ignore_label in words:
        # `ignore_label` leaves the vocabulary, so the indices of later strings fall by one.
        values = np.where(values > words.index(ignore_label), values - 1, values)
        words = [word for word in words if word != ignore_label]
    kept = ~marked & (values != 0)
    unmarked = dataclasses.replace(
        labels,
        counts=counts,
        rows=rows[kept],
        places=places[kept],
        values=values[kept],
        words=words,
    )
    return unmarked, marks


def unknown_cells(labels: Labels, marks: Marks, mask: StoredLabels | None, where: Where) -> Labels:
    """Returns a sparse matrix of the shape of `labels`, with ones where a label is unknown.

    Args:
        labels: The decoded labels, [records, classes].
        marks: Where `ignore_label` stood. In a list of classes it makes all unlisted ones unknown.
        mask: Each record's --mask_key feature, in which 0 means unknown, or None.
        where: Returns the file and position of the record with a given number, for error messages.
    """
    in_list = marks.places == _ALL_UNLISTED
    rows = [marks.rows[~in_list]]
    columns = [marks.places[~in_list]]

    clips_with_marked_list = np.unique(marks.rows[in_list])
    indices_among_those, unlisted_classes = np.nonzero(labels.dense(clips_with_marked_list) == 0)
    rows.append(clips_with_marked_list[indices_among_those])
    columns.append(unlisted_classes)

    if mask is not None:
        hidden_rows, hidden_columns = np.nonzero(_hidden_by(mask, labels.shape, where))
        rows.append(hidden_rows)
        columns.append(hidden_columns)
    all_rows = np.concatenate(rows)
    ones = np.ones(len(all_rows), np.float32)
    return Labels.of(labels.shape, all_rows, np.concatenate(columns), ones)


def _hidden_by(mask: StoredLabels, shape: tuple[int, int], where: Where) -> np.ndarray:
    """Returns a boolean array [clips, classes] that is true where the --mask_key feature is 0.

    A record's mask has a number for each class, or one for all. Any other raises InputError.
    """
    width = shape[1]
    misfits = ~np.isin(mask.counts, (1, width)) | mask.is_text
    if misfits.any():
        raise InputError(
            f"{where(int(misfits.argmax()))}: the mask (--mask_key) needs a number for each of "
            f"the {width} labels, or one for all: 1 for known and 0 for unknown."
        )
    hidden = np.ones(shape, bool)
    hidden[mask.rows, mask.places] = False
    one_for_all = mask.counts == 1
    hidden[one_for_all] = hidden[one_for_all, :1]
    return hidden
