"""The base class of gain, mixup and SpecAugment's draws, which share one random stream."""

from typing import ClassVar, NamedTuple

from tfloop.data.batch import Batch
from tfloop.data.transforms.base import Transform


class SharedDraws(NamedTuple):
    """A transform's part of the random stream from which a batch's crops are drawn too.

    Both numbers count the generator's 64-bit outputs for each example of the global batch.

    Attributes:
        start: How many outputs come before this part.
        length: How many this part takes.
    """

    start: int
    length: int


class SharingTransform(Transform):
    """A built-in transform that draws from the crops' random stream, and not from one of its own.

    Attributes:
        shared_draws: Its part of that stream.
        needs_floats: Whether `apply` needs `batch.x` as float32, as all other transforms get it.
            Otherwise `x` may still be as it is stored, to be multiplied by `batch.scale` later.
    """

    shared_draws: ClassVar[SharedDraws]
    needs_floats: ClassVar[bool] = True

    def spec_after(self, spec: Batch) -> Batch:
        """Returns the tensor specs of what `apply` returns, given those of what it gets."""
        return spec
