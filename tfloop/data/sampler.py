"""Which examples are in which batch: a function of the seed and the batch's number alone."""

import dataclasses
import functools

import numpy as np


@dataclasses.dataclass(frozen=True)
class Placement:
    """This worker's replicas among all."""

    replicas: int = 1
    first: int = 0
    local: int = 1

    def rows(self, total: int) -> slice:
        """The rows of a global batch that this worker loads, as `np.array_split` cuts them."""
        each, spare = divmod(total, self.replicas)
        return slice(*(r * each + min(r, spare) for r in (self.first, self.first + self.local)))


class Sampler:
    """Global batches of example numbers, pass after pass. Without a seed, in input order.

    With `weights`, each pass draws its examples in proportion to them, with repeats.
    """

    def __init__(
        self, size: int, batch_size: int, seed: int | None, weights: np.ndarray | None = None
    ) -> None:
        self.size, self.batch_size, self.seed = size, batch_size, seed
        self.batches = -(-size // batch_size)
        # Prefetching runs into the next pass while this one is still being read.
        self._permutation = functools.lru_cache(2)(functools.partial(_draw, size, seed, weights))

    def rows(self, number: int) -> int:
        """The size of a batch."""
        return min(self.batch_size, self.size - number % self.batches * self.batch_size)

    def examples(self, number: int) -> np.ndarray:
        lap, place = divmod(number, self.batches)
        start, stop = place * self.batch_size, min((place + 1) * self.batch_size, self.size)
        return np.arange(start, stop) if self.seed is None else self._permutation(lap)[start:stop]

    def random(self, number: int) -> np.random.Generator:
        """The source of a batch's crops and augmentation."""
        return np.random.default_rng([self.seed or 0, 1, *divmod(number, self.batches)])


def _draw(size: int, seed: int | None, weights: np.ndarray | None, lap: int) -> np.ndarray:
    random = np.random.default_rng([seed or 0, 0, lap])
    if weights is None:
        return random.permutation(size)
    # Evenly spaced draws: each example comes as often as its weight says, give or take one.
    marks = (np.arange(size) + random.random()) * (weights.sum() / size)
    return random.permutation(np.minimum(np.searchsorted(weights.cumsum(), marks), size - 1))
