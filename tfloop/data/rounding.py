"""Integer division that rounds up."""

from typing import TypeVar

import numpy as np

Integers = TypeVar("Integers", int, np.ndarray)


def divide_up(dividend: Integers, divisor: int) -> Integers:
    """Returns the quotient rounded up, exactly, for an integer or for an array of them."""
    return -(-dividend // divisor)
