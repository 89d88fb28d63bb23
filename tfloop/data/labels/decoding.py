"""Checks the labels in the records, and decodes them into a sparse matrix [records, classes]."""

from collections.abc import Sequence

import numpy as np

from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels import label_formats, unknown
from tfloop.data.labels.labels import Labels
from tfloop.data.labels.unknown import Marks, Where
from tfloop.errors import InputError, listing


def decode(
    stored: StoredLabels,
    label_format: str,
    names: Sequence[str],
    *,
    marks: Marks,
    mask: StoredLabels | None,
    where: Where,
    skip_other_words: bool = False,
) -> Labels:
    """Decodes labels into a sparse matrix [records, classes]. Raises InputError for a bad label.

    Args:
        stored: Each record's list of labels, without the entries that equal `ignore_label`.
        label_format: How the lists are to be read: "index", "text", "multi_hot" or "values".
        names: The name of each column: all classes in the records, before a run merges or drops
            any.
        marks: Where `unknown.take_out_marks` removed `ignore_label`. Those labels become unknown.
        mask: Each record's --mask_key feature, with 1 for known labels and 0 for unknown, or None.
        where: Returns the file and position of the record with a given number, for error messages.
        skip_other_words: Whether a text label that is not in `names` is ignored. If not, it raises.
    """
    if stored.type and (label_format == label_formats.TEXT) != stored.is_text:
        raise InputError(f"{where(0)}: the labels are a {stored.type}, unlike the training data's.")
    if label_format in label_formats.PER_CLASS_FORMATS:
        _check_row_lengths(stored, len(names), where)
        if mask is not None:
            # What a mask hides may be anything, so it is taken out before the values are checked.
            unchecked = _rows_as_matrix(stored, len(names))
            hidden = unknown.unknown_cells(unchecked, marks, mask, where)
            stored = stored.zeroed_at(unchecked.entries_also_in(hidden))
        _check_row_values(stored, label_format, where)
        labels = _rows_as_matrix(stored, len(names))
    elif label_format == label_formats.TEXT:
        labels = _decode_text(stored, names, where, skip_other_words)
    else:
        labels = _decode_indices(stored, len(names), where)
    if not len(marks.rows) and mask is None:
        return labels
    hidden = unknown.unknown_cells(labels, marks, mask, where)
    return labels.without_cells_of(hidden).with_unknown(hidden)


def _rows_as_matrix(stored: StoredLabels, width: int) -> Labels:
    """Returns labels that have one value for each class as a sparse matrix [records, width]."""
    return Labels((len(stored.counts), width), stored.rows, stored.places, stored.values)


def _check_row_lengths(stored: StoredLabels, width: int, where: Where) -> None:
    """Raises InputError unless each record's list of labels has exactly `width` values."""
    record = _first_true(stored.counts != width)
    if record is not None:
        raise InputError(
            f"{where(record)}: the label row has {stored.counts[record]} values, not {width} "
            "(--num_classes)."
        )


def _check_row_values(stored: StoredLabels, label_format: str, where: Where) -> None:
    """Raises InputError for a regression label that is not finite, or another outside 0 to 1."""
    values = stored.values
    if label_format == label_formats.VALUES:
        valid = np.isfinite(values)
        rule = "finite values"
    else:
        valid = (values >= 0) & (values <= 1)
        rule = "values from 0 to 1"
    entry = _first_true(~valid)
    if entry is not None:
        raise InputError(
            f"{where(int(stored.rows[entry]))}: the label {values[entry]:g} is out of range: "
            f"a row holds {rule}. {_advice_on_unknown(values[entry])}"
        )


def _decode_text(
    stored: StoredLabels, names: Sequence[str], where: Where, skip_other_words: bool
) -> Labels:
    """Decodes lists of class names into a multi-hot sparse matrix [records, len(names)].

    A label that is not in `names` raises InputError, or is ignored with `skip_other_words`.
    """
    rows, word_numbers = stored.all_entries()
    class_of_name = {name: number for number, name in enumerate(names)}
    class_of_word = np.array([class_of_name.get(word, -1) for word in stored.words], int)
    classes = class_of_word[word_numbers.astype(int)]
    is_class = classes >= 0
    entry = _first_true(~is_class)
    if entry is not None and not skip_other_words:
        word = stored.words[int(word_numbers[entry])]
        raise InputError(
            f"{where(int(rows[entry]))}: the label {word!r} is not among the classes, "
            f"{listing(names)}. A new run can name all of them in --class_names."
        )
    return _ones_at((len(stored.counts), len(names)), rows[is_class], classes[is_class])


def _decode_indices(stored: StoredLabels, class_count: int, where: Where) -> Labels:
    """Decodes lists of class indices into a multi-hot matrix. Raises InputError for a bad index."""
    rows, indices = stored.all_entries()
    valid = (indices >= 0) & (indices < class_count) & (indices == np.floor(indices))
    entry = _first_true(~valid)
    if entry is not None:
        index = indices[entry]
        advice = "Check --num_classes." if index >= 0 else _advice_on_unknown(index)
        raise InputError(
            f"{where(int(rows[entry]))}: the label {index:.10g} is out of range for "
            f"{class_count} classes, 0 to {class_count - 1}. {advice}"
        )
    return _ones_at((len(stored.counts), class_count), rows, indices.astype(np.int64))


def _ones_at(shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray) -> Labels:
    return Labels.of(shape, rows, columns, np.ones(len(rows), np.float32))


def _first_true(mask: np.ndarray) -> int | None:
    """Returns the index of a mask's first true element, or None if it has none."""
    return int(mask.argmax()) if mask.any() else None


def _advice_on_unknown(value: float) -> str:
    return f"If it stands for unknown, give --ignore_label={value:g}."
