"""Finds the stored labels that are unknown: those that `ignore_label` marks or a mask hides."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels.labels import Labels
from tfloop.data.records import ragged
from tfloop.errors import InputError

# Words where the record of a given number lies, for a message.
Where = Callable[[int], str]

# The place of a mark in a list of classes, where it stands for all classes that are not listed.
_ALL_UNLISTED = -1


class Marks(NamedTuple):
    """Where `ignore_label` stood among the stored labels."""

    rows: np.ndarray  # Each mark's record.
    places: np.ndarray  # Each mark's class, or `_ALL_UNLISTED`.


def is_marked(labels: StoredLabels, values: np.ndarray, ignore_label: str | None) -> np.ndarray:
    """Tells which of some `values`, which are taken from `labels`, stand for `ignore_label`."""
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
    """Separates the entries that equal `ignore_label` from the other labels.

    Args:
        labels: The labels as they are stored.
        ignore_label: The value that marks an unknown label, if any does.
        in_rows: Whether a record has a value for every class, so that a mark leaves a zero.
            Otherwise it lists its classes, and a mark is taken out of the list.
    """
    if ignore_label is None:
        return labels, Marks(rows=np.zeros(0, int), places=np.zeros(0, int))
    rows, values = labels.all_entries()
    marked = is_marked(labels, values, ignore_label)
    if in_rows:
        counts = labels.counts
        places = np.arange(len(rows)) - ragged.list_starts(counts)[rows]
        marks = Marks(rows[marked], places[marked])
    else:
        counts = np.bincount(rows[~marked], minlength=len(labels.counts))
        place_among_unmarked = np.cumsum(~marked) - 1
        places = place_among_unmarked - ragged.list_starts(counts)[rows]
        marks = Marks(rows[marked], np.full(marked.sum(), _ALL_UNLISTED))
    words = labels.words
    if ignore_label in words:
        # The mark leaves the vocabulary, so the words after it move up by one.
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
    """Returns a matrix like `labels`, with ones where a mark or the mask makes a label unknown."""
    in_list = marks.places == _ALL_UNLISTED
    rows = [marks.rows[~in_list]]
    columns = [marks.places[~in_list]]

    clips_with_marked_list = np.unique(marks.rows[in_list])
    places_among_those, unlisted_classes = np.nonzero(labels.dense(clips_with_marked_list) == 0)
    rows.append(clips_with_marked_list[places_among_those])
    columns.append(unlisted_classes)

    if mask is not None:
        hidden_rows, hidden_columns = np.nonzero(_hidden_by(mask, labels.shape, where))
        rows.append(hidden_rows)
        columns.append(hidden_columns)
    all_rows = np.concatenate(rows)
    ones = np.ones(len(all_rows), np.float32)
    return Labels.of(labels.shape, all_rows, np.concatenate(columns), ones)


def _hidden_by(mask: StoredLabels, shape: tuple[int, int], where: Where) -> np.ndarray:
    """Returns an array [clips, classes] that is true where a stored mask has a zero."""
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
