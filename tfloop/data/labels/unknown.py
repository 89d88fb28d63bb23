"""Which stored labels are unknown: those that `ignore_label` marks or a mask hides."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from tfloop.data.index.record_columns import StoredLabels
from tfloop.data.labels.labels import Labels
from tfloop.errors import InputError


def marked(labels: StoredLabels, values: np.ndarray, ignore_label: str | None) -> np.ndarray:
    """Which of some entries of `labels` have that value."""
    if ignore_label is None or not labels.type:
        return np.zeros(len(values), bool)
    if labels.type == "bytes_list":
        return values == (labels.words.index(ignore_label) if ignore_label in labels.words else -1)
    try:
        number = float(ignore_label)
    except ValueError:
        raise InputError(
            f"--ignore_label={ignore_label} is text, but the labels are numbers."
        ) from None
    return np.isnan(values) if math.isnan(number) else values == np.float32(number)


def without_marks(
    labels: StoredLabels, in_rows: bool, ignore_label: str | None
) -> tuple[StoredLabels, np.ndarray, np.ndarray]:
    """The other labels; and each mark's record and place, which in a list of classes is -1."""
    if ignore_label is None:
        return labels, labels.rows[:0], labels.rows[:0]
    rows, values = labels.listed()
    marks, counts, words = marked(labels, values, ignore_label), labels.counts, labels.words
    places = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    found = rows[marks], places[marks] if in_rows else np.full(marks.sum(), -1)
    if not in_rows:
        counts = np.bincount(rows[~marks], minlength=len(counts))
        places = np.cumsum(~marks) - 1 - (counts.cumsum() - counts)[rows]
    if ignore_label in words:
        values = values - (values > words.index(ignore_label))
        words = [word for word in words if word != ignore_label]
    kept = ~marks & (values != 0)
    entries = {"rows": rows[kept], "places": places[kept], "values": values[kept]}
    return dataclasses.replace(labels, counts=counts, words=words, **entries), *found


def cells(
    known: Labels,
    rows: np.ndarray,
    places: np.ndarray,
    mask: StoredLabels | None,
    where: Callable[[int], str],
) -> Labels:
    """Ones at the unknown labels. A mark in a list of classes stands for all that it lacks."""
    width, whole = known.shape[1], np.unique(rows[places < 0])
    unlisted = np.nonzero(known.dense(whole) == 0)
    parts = [(rows[places >= 0], places[places >= 0]), (whole[unlisted[0]], unlisted[1])]
    if mask:
        if (wrong := ~np.isin(mask.counts, (1, width)) | (mask.type == "bytes_list")).any():
            raise InputError(
                f"{where(int(wrong.argmax()))}: the mask (--mask_key) needs a number for each of "
                f"the {width} labels, or one for all: 1 for known and 0 for unknown."
            )
        hidden = np.ones(known.shape, bool)
        hidden[mask.rows, mask.places] = False
        hidden[mask.counts == 1] = hidden[mask.counts == 1, :1]
        parts.append(np.divmod(np.flatnonzero(hidden), width))
    rows, places = map(np.concatenate, zip(*parts))
    return Labels.of(known.shape, rows, places, np.ones(len(rows), np.float32))
