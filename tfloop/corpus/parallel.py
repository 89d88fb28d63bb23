"""Work spread over threads, in order and in bounded memory, and its progress."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tfloop.errors import InputError
from tfloop.util import startup
from tfloop.util.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_BYTES_AHEAD = 256_000_000


def attempt(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    size: Callable[[Item], int] = lambda item: 0,
) -> Iterator[tuple[Item, Result | InputError]]:
    """Each item with its result or its InputError. `size` is the memory that an item takes."""
    pending: deque[tuple[Item, Future[Result]]] = deque()

    def oldest() -> tuple[Item, Result | InputError]:
        item, future = pending.popleft()
        try:
            return item, future.result()
        except InputError as error:
            return item, InputError(str(error))  # Without the traceback, which holds the samples.

    with ThreadPoolExecutor(workers) as pool:
        held = 0
        for item in items:
            held += size(item)
            while pending and (len(pending) >= 4 * workers or held > _BYTES_AHEAD):
                held -= size(pending[0][0])
                yield oldest()
            pending.append((item, pool.submit(work, item)))
        while pending:
            yield oldest()


def bar(total: int) -> Callable[[int], None]:
    """A progress bar on a terminal, and plain lines in a log."""
    if not sys.stdout.isatty():
        return progress(total, "clips")
    startup.load_tensorflow()
    import tensorflow as tf

    return tf.keras.utils.Progbar(total, unit_name="clip").update
