"""Memory for batches. It is used again, since the kernel would clear each fresh page first."""

import collections
import contextlib
import math
import weakref
from collections.abc import Sequence

import numpy as np

_ALIGNMENT = 64  # TensorFlow copies an array that does not begin on such a boundary.
_MOST_SPARE = 8


class Buffers:
    def __init__(self) -> None:
        self._spare: collections.deque[np.ndarray] = collections.deque(maxlen=_MOST_SPARE)

    def array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """An array that is not yet filled. Its memory comes back once no view or tensor has it."""
        size, space = math.prod(shape) * dtype.itemsize, np.empty(0, np.uint8)
        with contextlib.suppress(IndexError):
            space = self._spare.pop()
        if len(space) < size + _ALIGNMENT:
            space = np.empty(size + _ALIGNMENT, np.uint8)
        skip = -space.__array_interface__["data"][0] % _ALIGNMENT
        # Views of this array keep it alive, whereas those of a slice would refer to `space`.
        lent = np.frombuffer(space.data[skip : skip + size], dtype)
        weakref.finalize(lent, self._spare.append, space)
        return lent.reshape(shape)
