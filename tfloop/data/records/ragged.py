"""Arithmetic for lists of unequal length that lie end to end in one array."""

import numpy as np


def list_starts(counts: np.ndarray) -> np.ndarray:
    """Returns where each list begins, from the lists' lengths: [2, 0, 3] gives [0, 2, 2]."""
    return counts.cumsum() - counts


def ranges(starts: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """Concatenates ranges: starts [10, 20] and counts [2, 1] give [10, 11, 20].

    Args:
        starts: The first number of each range.
        counts: How many numbers each range has.
        step: The distance between a range's numbers.
    """
    one_long_range = np.arange(0, step * counts.sum(), step)
    shifts = starts - step * list_starts(counts)
    return np.repeat(shifts, counts) + one_long_range


def value_at_each_byte(data: bytes, dtype: np.dtype) -> np.ndarray:
    """Returns a view of `data` whose element n is the value that begins at byte n.

    Indexing it gathers values from any byte offsets, aligned or not.
    """
    return np.ndarray(len(data) - dtype.itemsize + 1, dtype, buffer=data, strides=1)
