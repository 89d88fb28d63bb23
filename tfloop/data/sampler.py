"""Which examples are in which batch: a function of the seed and the batch's number alone.

Changing any random draw in this module would change the batches of resumed runs.
"""

import dataclasses
import functools
import threading
import zlib
from typing import NamedTuple

import numpy as np

from tfloop.data.rounding import divide_up

# Each use of random numbers has a stream of its own, which one of these numbers picks.
_ORDER_STREAM = 0
_CROP_STREAM = 1
_BLOCK_ORDER_STREAM = 2
_NAMED_STREAM = 3

# In a block shuffle, up to this many workers download different blocks.
_MOST_SECTIONS = 8


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where this worker's replicas lie among those of all workers.

    Attributes:
        replicas: How many replicas all workers have together.
        first: The number of this worker's first replica.
        local: How many replicas this worker has.
    """

    replicas: int = 1
    first: int = 0
    local: int = 1

    def rows(self, total: int) -> slice:
        """Returns the rows that this worker loads of a global batch of `total` rows.

        The batch is divided among the replicas as `np.array_split` would. A worker that gets no
        row loads row 0 as a dummy, so that its replicas have something to run on.
        """
        per_replica, left_over = divmod(total, self.replicas)
        end_replica = self.first + self.local
        start = self.first * per_replica + min(self.first, left_over)
        stop = end_replica * per_replica + min(end_replica, left_over)
        if start == stop:
            return slice(0, 1)
        return slice(start, stop)


class BlockShuffle(NamedTuple):
    """The sizes of a shuffle that keeps neighbouring records together, to need fewer downloads.

    Attributes:
        size: The number of consecutive records in a block.
        at_once: About how many blocks are mixed, and so are in use, at any time.
    """

    size: int
    at_once: int


class Sampler:
    """Divides examples into global batches, pass after pass.

    Batches are numbered from 0, and the numbers run on from one pass into the next.

    Args:
        size: The number of examples.
        batch_size: The number of examples in each batch but the last of a pass.
        seed: The seed of each pass's shuffle, or None to keep the input order.
        weights: If given, each pass draws its examples in proportion to them, with repeats.
        blocks: If given, the shuffle keeps neighbours close together. It is ignored with `weights`.

    Attributes:
        batches: How many batches a pass has.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int | None,
        weights: np.ndarray | None = None,
        blocks: BlockShuffle | None = None,
    ) -> None:
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.batches = divide_up(size, batch_size)
        self.blocks = None
        if weights is None and seed is not None:
            self.blocks = blocks
        if self.blocks:
            draw_order = functools.partial(_block_order, size, seed or 0, batch_size, self.blocks)
        else:
            draw_order = functools.partial(_random_order, size, seed or 0, weights)
        # Two orders are kept, since prefetching runs into the next pass while this one is read.
        self._order_of_pass = functools.lru_cache(2)(draw_order)
        self._order_lock = threading.Lock()

    def rows(self, number: int) -> int:
        """Returns the size of the global batch with this number."""
        start = (number % self.batches) * self.batch_size
        return min(self.batch_size, self.size - start)

    def examples(self, number: int) -> np.ndarray:
        """Returns the indices of the examples in the global batch with this number."""
        pass_number, batch_in_pass = divmod(number, self.batches)
        start = batch_in_pass * self.batch_size
        stop = min(start + self.batch_size, self.size)
        if self.seed is None:
            return np.arange(start, stop)
        with self._order_lock:  # Otherwise each thread would compute the same order.
            return self._order_of_pass(pass_number)[start:stop]

    def crop_random(self, number: int) -> np.random.Generator:
        """Returns the random generator for a batch's crops and for its built-in transforms."""
        pass_number, batch_in_pass = divmod(number, self.batches)
        return np.random.default_rng([self.seed or 0, _CROP_STREAM, pass_number, batch_in_pass])

    def named_random(self, number: int, name: str) -> np.random.Generator:
        """Returns a random generator for this batch and name. Each name has a stream of its own."""
        pass_number, batch_in_pass = divmod(number, self.batches)
        name_code = zlib.crc32(name.encode())
        return np.random.default_rng(
            [self.seed or 0, _NAMED_STREAM, pass_number, batch_in_pass, name_code]
        )


def _random_order(size: int, seed: int, weights: np.ndarray | None, pass_number: int) -> np.ndarray:
    """Returns the shuffled example indices of one pass. With `weights`, examples may repeat."""
    random = np.random.default_rng([seed, _ORDER_STREAM, pass_number])
    if weights is None:
        return random.permutation(size)
    # Evenly spaced draws: each example comes as often as its weight says, give or take one.
    points = (np.arange(size) + random.random()) * (weights.sum() / size)
    examples = np.minimum(np.searchsorted(weights.cumsum(), points), size - 1)
    return random.permutation(examples)


def _block_order(
    size: int, seed: int, batch_size: int, blocks: BlockShuffle, pass_number: int
) -> np.ndarray:
    """Returns the examples of one pass, in an order that needs only a few blocks at a time.

    It shuffles the blocks, and then moves each example to a random position near its block's. A
    block is a run of consecutive examples. Each eighth of a batch's rows is a section with blocks
    of its own, so that up to eight workers download different ones.
    """
    random = np.random.default_rng([seed, _BLOCK_ORDER_STREAM, pass_number])
    block_ranks = random.permutation(divide_up(size, blocks.size))
    rank_of_example = block_ranks[np.arange(size) // blocks.size]
    examples_by_rank = np.argsort(rank_of_example, kind="stable")

    sections = min(_MOST_SECTIONS, batch_size)
    row_in_batch = np.arange(size) % batch_size
    section_of_position = row_in_batch * sections // batch_size
    section_ends = np.bincount(section_of_position).cumsum()
    reach = blocks.at_once / sections / 2  # How far an example may move, in blocks.

    order = np.empty(size, np.int64)
    for section, examples in enumerate(np.split(examples_by_rank, section_ends[:-1])):
        ranks = rank_of_example[examples]
        earliest = np.maximum(ranks - reach, ranks[0])
        latest = np.minimum(ranks + reach, ranks[-1] + 1)
        moved_ranks = random.uniform(earliest, latest)
        order[section_of_position == section] = examples[np.argsort(moved_ranks)]
    return order
