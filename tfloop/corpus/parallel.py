"""Maps a function over items in threads, keeping their order and bounding the memory used."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tfloop.errors import InputError, MissingPackage

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_BYTES_AHEAD = 256_000_000
_MOST_ITEMS_AHEAD_PER_WORKER = 4


def map_in_order(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    bytes_of: Callable[[Item], int] = lambda item: 0,
) -> Iterator[tuple[Item, Result | InputError]]:
    """Yields each item with the result of `work` on it, or with the InputError that it raised.

    Args:
        work: The function to run in the threads.
        items: Its arguments, in the order in which they are yielded.
        workers: The number of threads.
        bytes_of: Estimates the memory that an item takes. This limits how many are pending at once.
    """
    most_pending = _MOST_ITEMS_AHEAD_PER_WORKER * workers
    pending: deque[tuple[Item, Future[Result]]] = deque()

    def finish_oldest() -> tuple[Item, Result | InputError]:
        item, future = pending.popleft()
        try:
            return item, future.result()
        except MissingPackage:
            raise
        except InputError as error:
            return item, InputError(str(error))  # Without the traceback, which holds the samples.

    with ThreadPoolExecutor(workers) as pool:
        bytes_ahead = 0
        for item in items:
            bytes_ahead += bytes_of(item)
            while pending and (len(pending) >= most_pending or bytes_ahead > _MOST_BYTES_AHEAD):
                oldest_item = pending[0][0]
                bytes_ahead -= bytes_of(oldest_item)
                yield finish_oldest()
            pending.append((item, pool.submit(work, item)))
        while pending:
            yield finish_oldest()
