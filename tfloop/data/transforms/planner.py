"""The host's half of a chain of transforms: all of their random choices for a batch."""

import numpy as np

from tfloop.data.sampler import Sampler
from tfloop.data.transforms.base import Transform
from tfloop.data.transforms.chain import TransformChain
from tfloop.data.transforms.sharing import SharingTransform


class Planner:
    """Gives each transform of a chain its random stream, and joins their plans in one array."""

    def __init__(self, chain: TransformChain, sampler: Sampler) -> None:
        self._sampler = sampler
        self._plan_width = sum(chain.plan_widths)
        self._sharing: list[tuple[SharingTransform, slice]] = []
        self._independent: list[tuple[Transform, slice]] = []
        first_column = 0
        for transform, width in zip(chain.transforms, chain.plan_widths):
            columns = slice(first_column, first_column + width)
            first_column += width
            if isinstance(transform, SharingTransform):
                self._sharing.append((transform, columns))
            else:
                self._independent.append((transform, columns))
        self._sharing.sort(key=lambda pair: pair[0].shared_draws.start)

    def plan(
        self, number: int, size: int, rows: np.ndarray, shared: np.random.Generator, used: int
    ) -> np.ndarray:
        """Draws the plans for a whole global batch, and returns some of their rows as float32.

        Args:
            number: The batch's number.
            size: How many examples it has.
            rows: The indices of the examples whose plans are wanted.
            shared: The generator from which its crops were drawn.
            used: How many outputs of that generator the crops took for each example.
        """
        plans = np.empty((len(rows), self._plan_width), np.float32)
        for sharing, columns in self._sharing:
            draws = sharing.shared_draws
            if draws.start != used:  # Skips the draws of a transform that is turned off.
                shared.bit_generator.advance((draws.start - used) * size)  # type: ignore[attr-defined]
            plans[:, columns] = sharing.plan(shared, size)[rows].reshape(len(rows), -1)
            used = draws.start + draws.length
        for transform, columns in self._independent:
            random = self._sampler.named_random(number, transform.name)
            loaded = transform.load(transform.plan(random, size)[rows])
            plans[:, columns] = loaded.reshape(len(rows), -1)
        return plans
