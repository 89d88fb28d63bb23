"""Memory for batches. It is used again, since the kernel would clear each fresh page first."""

import collections
import math
import weakref
from collections.abc import Sequence

import numpy as np

_ALIGNMENT = 64  # TensorFlow copies an array that does not begin on such a boundary.
_MOST_SPARE = 8


class Buffers:
    """A thread-safe pool that allocates arrays, and reuses the memory of those that are freed."""

    def __init__(self) -> None:
        self._spare: collections.deque[np.ndarray] = collections.deque(maxlen=_MOST_SPARE)

    def array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialized array, whose memory rejoins the pool once it is unreferenced."""
        size = math.prod(shape) * dtype.itemsize
        memory = self._memory_for(size + _ALIGNMENT)
        address = memory.__array_interface__["data"][0]
        start = -address % _ALIGNMENT
        # Views of this array keep it alive, whereas those of a slice would refer to `memory`.
        lent = np.frombuffer(memory.data[start : start + size], dtype)
        weakref.finalize(lent, self._spare.append, memory)
        return lent.reshape(shape)

    def _memory_for(self, size: int) -> np.ndarray:
        """Returns the buffer that was freed last if it can hold `size` bytes, else a new one."""
        try:
            memory = self._spare.pop()
        except IndexError:
            return np.empty(size, np.uint8)
        if len(memory) < size:
            return np.empty(size, np.uint8)
        return memory
