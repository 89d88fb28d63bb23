"""An index's notes: columns with a value for each record, and lists of any length beside them."""

from collections.abc import Sequence

import numpy as np

Columns = dict[str, np.ndarray]

# Columns that hold all records' lists end to end, and the column with the lists' lengths.
_LISTS = {"label_place": "label_set", "label_value": "label_set", "word": "word_count"}
_LISTS["ids"] = "id_size"
VOCABULARY = "words"  # What the numbers in "word" stand for.


def ranges(starts: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """`counts` numbers from each start on, end to end."""
    before = counts.cumsum() - counts
    return np.repeat(starts - step * before, counts) + np.arange(0, step * counts.sum(), step)


def taken(notes: Columns, records: np.ndarray) -> Columns:
    """The notes of some records, by their numbers."""
    part = {}
    for name, column in notes.items():
        if name in _LISTS:
            counts = notes[_LISTS[name]].astype(np.int64)
            part[name] = column[ranges((counts.cumsum() - counts)[records], counts[records])]
        else:
            part[name] = column if name == VOCABULARY else column[records]
    return part


def joined(parts: Sequence[Columns]) -> Columns:
    """The parts' records one after another. It empties the parts, to save memory."""
    parts = [part for part in parts if part]
    if len(parts) < 2:
        return parts[0] if parts else {}
    whole = {}
    if VOCABULARY in parts[0]:
        numbers: dict[str, int] = {}
        for part in parts:
            new = [numbers.setdefault(word, len(numbers)) for word in part.pop(VOCABULARY).tolist()]
            part["word"] = np.array(new, np.int32)[part["word"]]
        whole[VOCABULARY] = np.array(list(numbers), str)
    for name in list(parts[0]):
        whole[name] = np.concatenate([part.pop(name) for part in parts])
    return whole
