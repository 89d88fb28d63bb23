"""Decodes labels as they are stored into a matrix over the stored classes, and checks them."""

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
    """Returns every record's labels over the stored classes. Raises InputError for a bad label.

    Args:
        stored: The labels, after `unknown.take_out_marks`.
        label_format: One of the formats in `label_formats`.
        names: The names of the stored classes.
        marks: Where the marks of unknown labels stood.
        mask: The feature that says which labels are known, if there is one.
        where: Words a record's place, for messages.
        skip_other_words: Whether text that names none of the classes is passed over, or refused.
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
    """Returns rows with a value for every class as a matrix: an entry's place is its class."""
    return Labels((len(stored.counts), width), stored.rows, stored.places, stored.values)


def _check_row_lengths(stored: StoredLabels, width: int, where: Where) -> None:
    """Refuses a record that has not one value for every class."""
    record = _first(stored.counts != width)
    if record is not None:
        raise InputError(
            f"{where(record)}: the label row has {stored.counts[record]} values, not {width} "
            "(--num_classes)."
        )


def _check_row_values(stored: StoredLabels, label_format: str, where: Where) -> None:
    """Refuses a measured value that is not finite, and a class's label outside 0 to 1."""
    values = stored.values
    if label_format == label_formats.VALUES:
        valid = np.isfinite(values)
        rule = "finite values"
    else:
        valid = (values >= 0) & (values <= 1)
        rule = "values from 0 to 1"
    entry = _first(~valid)
    if entry is not None:
        raise InputError(
            f"{where(int(stored.rows[entry]))}: the label {values[entry]:g} is out of range: "
            f"a row holds {rule}. {_advice_on_unknown(values[entry])}"
        )


def _decode_text(
    stored: StoredLabels, names: Sequence[str], where: Where, skip_other_words: bool
) -> Labels:
    """Decodes lists of the classes' names."""
    rows, word_numbers = stored.all_entries()
    class_of_name = {name: number for number, name in enumerate(names)}
    class_of_word = np.array([class_of_name.get(word, -1) for word in stored.words], int)
    classes = class_of_word[word_numbers.astype(int)]
    is_class = classes >= 0
    entry = _first(~is_class)
    if entry is not None and not skip_other_words:
        word = stored.words[int(word_numbers[entry])]
        raise InputError(
            f"{where(int(rows[entry]))}: the label {word!r} is not among the classes, "
            f"{listing(names)}. A new run can name all of them in --class_names."
        )
    return _ones_at((len(stored.counts), len(names)), rows[is_class], classes[is_class])


def _decode_indices(stored: StoredLabels, class_count: int, where: Where) -> Labels:
    """Decodes lists of the classes' numbers."""
    rows, indices = stored.all_entries()
    valid = (indices >= 0) & (indices < class_count) & (indices == np.floor(indices))
    entry = _first(~valid)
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


def _first(mask: np.ndarray) -> int | None:
    """Returns the place of a mask's first true element, or None if it has none."""
    return int(mask.argmax()) if mask.any() else None


def _advice_on_unknown(value: float) -> str:
    return f"If it stands for unknown, give --ignore_label={value:g}."
