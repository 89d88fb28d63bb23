"""Which examples are in which batch: a function of the seed and the batch's number alone."""

import dataclasses
import functools
import threading
from typing import NamedTuple

import numpy as np

_LANES = 8


@dataclasses.dataclass(frozen=True)
class Placement:
    """This worker's replicas among all."""

    replicas: int = 1
    first: int = 0
    local: int = 1

    def rows(self, total: int) -> slice:
        """The rows of a global batch that this worker loads, as `np.array_split` cuts them.

        A worker with none of its own takes the first, as a stand-in for its replicas.
        """
        each, spare = divmod(total, self.replicas)
        start, stop = (r * each + min(r, spare) for r in (self.first, self.first + self.local))
        return slice(start, stop) if stop > start else slice(0, 1)


class BlockShuffle(NamedTuple):
    """An order for data that is read in blocks of `size` neighbours, `at_once` at a time."""

    size: int
    at_once: int


class Sampler:
    """Global batches of example numbers, pass after pass. Without a seed, in input order.

    With `weights`, each pass draws its examples in proportion to them, with repeats.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int | None,
        weights: np.ndarray | None = None,
        blocks: BlockShuffle | None = None,
    ) -> None:
        self.size, self.batch_size, self.seed = size, batch_size, seed
        self.blocks = blocks if weights is None and seed is not None else None
        self.batches = -(-size // batch_size)
        draw = functools.partial(_draw, size, seed, weights)
        if self.blocks:
            draw = functools.partial(_draw_by_blocks, size, seed, batch_size, self.blocks)
        # Prefetching runs into the next pass while this one is still being read.
        self._permutation, self._drawing = functools.lru_cache(2)(draw), threading.Lock()

    def rows(self, number: int) -> int:
        """The size of a batch."""
        return min(self.batch_size, self.size - number % self.batches * self.batch_size)

    def examples(self, number: int) -> np.ndarray:
        lap, place = divmod(number, self.batches)
        start, stop = place * self.batch_size, min((place + 1) * self.batch_size, self.size)
        if self.seed is None:
            return np.arange(start, stop)
        with self._drawing:  # Or each reading thread would draw the pass for itself.
            return self._permutation(lap)[start:stop]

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


def _draw_by_blocks(
    size: int, seed: int | None, batch_size: int, blocks: BlockShuffle, lap: int
) -> np.ndarray:
    """Shuffles the blocks, and then moves each example to a random place near its block's.

    Each eighth of a batch's rows is a lane with blocks of its own, so that up to eight workers
    download different ones.
    """
    random = np.random.default_rng([seed or 0, 2, lap])
    places = random.permutation(-(-size // blocks.size))[np.arange(size) // blocks.size]
    stream, order = np.argsort(places, kind="stable"), np.empty(size, np.int64)
    count = min(_LANES, batch_size)
    lanes, reach = np.arange(size) % batch_size * count // batch_size, blocks.at_once / count / 2
    for lane, examples in enumerate(np.split(stream, np.bincount(lanes).cumsum()[:-1])):
        own = places[examples]
        low, high = np.maximum(own - reach, own[0]), np.minimum(own + reach, own[-1] + 1)
        order[lanes == lane] = examples[np.argsort(random.uniform(low, high))]
    return order
