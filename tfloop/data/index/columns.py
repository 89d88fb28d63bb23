"""The columns of an index, and how to cut and join them.

Their names are a stored format. Most columns have one value for each record:

    file, offset, size   the number of the record's file, where its header begins there, and the
                         length of its content
    checksum             the checksum in its footer
    frames, rate, content, peak, level, start, span, stride
                         its audio; see `audio_columns.AudioColumns`
    length               its frames after resampling; `Index` adds this, and it is not stored
    label_kind           the type of its list of labels; see `label_columns`
    label_count          how many numbers that list has
    label_set            how many of those are not zero
    word_count           how many strings that list has
    id_size              how many bytes its id has

The others hold a list for each record, with all lists end to end:

    label_place          for each number that is not zero, its position in the record's list
    label_value          the number itself
    word                 for each string, its index in the vocabulary (the column "words")
    ids                  the bytes of the id

An index without a schema has only the first four. Without records there are no columns at all.
"""

from collections.abc import Sequence

import numpy as np

from tfloop.data.records import ragged

Columns = dict[str, np.ndarray]

PLACE_COLUMNS = ("file", "offset", "size", "checksum")
VOCABULARY = "words"  # The distinct strings among the labels. All records share it.
# For each column of lists, the column that has the lists' lengths.
_LENGTHS_OF = {
    "label_place": "label_set",
    "label_value": "label_set",
    "word": "word_count",
    "ids": "id_size",
}


def take(columns: Columns, records: np.ndarray) -> Columns:
    """Returns the columns of the records that have these numbers."""
    taken = {}
    for name, column in columns.items():
        if name == VOCABULARY:
            taken[name] = column
        elif name in _LENGTHS_OF:
            counts = columns[_LENGTHS_OF[name]].astype(np.int64)
            starts = ragged.list_starts(counts)
            taken[name] = column[ragged.ranges(starts[records], counts[records])]
        else:
            taken[name] = column[records]
    return taken


def concatenate(parts: Sequence[Columns]) -> Columns:
    """Concatenates the columns of several sets of records. It may empty them, to save memory."""
    parts = [part for part in parts if part]
    if not parts:
        return {}
    if len(parts) == 1:
        return parts[0]
    whole = {}
    if VOCABULARY in parts[0]:
        whole[VOCABULARY] = _merge_vocabularies(parts)
    for name in list(parts[0]):
        whole[name] = np.concatenate([part.pop(name) for part in parts])
    return whole


def _merge_vocabularies(parts: Sequence[Columns]) -> np.ndarray:
    """Returns the distinct label strings of all parts, and renumbers the parts' labels to match.

    It changes the parts in place, and removes their own vocabularies.
    """
    numbers: dict[str, int] = {}
    for part in parts:
        words = part.pop(VOCABULARY).tolist()
        new_numbers = [numbers.setdefault(word, len(numbers)) for word in words]
        part["word"] = np.array(new_numbers, np.int32)[part["word"]]
    return np.array(list(numbers), str)
