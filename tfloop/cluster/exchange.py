"""Messages between the hosts of the workers."""

import contextlib
import io
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cluster import lost_workers
from tfloop.errors import InputError
from tfloop.util.pools import Pool

Arrays = Mapping[str, np.ndarray]

# Our keys lie far above those that tf.distribute hands out.
_FIRST_KEY = 1 << 29
_KEYS_OF_A_GROUP = 256
# A key serves one kind of collective and one length for good, so each kind has its own range.
_KEY_OFFSETS = {"largest": 0, "total": 64, "bytes": 128, "gather": 192}
_LONGEST_PIECE = 1 << 21
_SHORTEST_PIECE = 8
_POLL_SECONDS = 1.0


class Exchange:
    """One worker's end of the messages between all workers.

    Every worker must call the same methods in the same order. With one worker they cost nothing.
    What a worker sends and receives does not grow with the number of workers, except in the
    methods that collect from all of them: `arrays_to_chief`, `json_to_chief` and `arrays_to_all`.

    Args:
        workers: How many workers there are.
        index: This worker's number. The chief is worker 0.
        host: A function that gives the name of this worker's CPU device.

    Attributes:
        seconds: The time spent in exchanges so far, most of which is waiting for slower workers.
    """

    def __init__(self, workers: int, index: int, host: Callable[[], str]) -> None:
        self._workers = workers
        self._index = index
        self._host = host
        self.seconds = 0.0

    def meet(self, complaint: str = lost_workers.LOST_WORKER) -> None:
        """Returns once every worker has come here. `complaint` is the message if one does not."""
        self.largest([0], complaint)

    def largest(
        self, numbers: Sequence[float], complaint: str = lost_workers.LOST_WORKER
    ) -> list[float]:
        """Returns, for each place in `numbers`, the largest value that any worker has there."""
        values = np.array(numbers, np.float64)
        return self._reduce(values, "largest", complaint=complaint).tolist()

    def smallest(self, number: float) -> float:
        """Returns the smallest `number` of any worker."""
        return -self.largest([-number])[0]

    def all_true(self, flag: bool) -> bool:
        """Tells whether `flag` is true on every worker."""
        return bool(self.smallest(int(flag)))

    def total(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of all workers' `values`, in float64."""
        flat = np.asarray(values, np.float64).ravel()
        return self._reduce(flat, "total").reshape(values.shape)

    def wait_for_all(self, is_done: Callable[[float], bool]) -> None:
        """Returns once `is_done(seconds)`, which may wait that long, is true on every worker.

        The waits are short, so that no worker takes a busy one for lost.
        """
        while not self.all_true(is_done(_POLL_SECONDS)):
            pass

    def json_from(self, sender: int, value: Any) -> Any:
        """Returns the `value` of the worker numbered `sender`, by way of JSON."""
        return json.loads(self._bytes_from(sender, json.dumps(value).encode()))

    def arrays_from_chief(self, arrays: Arrays) -> Arrays:
        """Returns the chief's `arrays`."""
        if self._workers == 1:
            return arrays
        return _unpack(self._bytes_from(0, _pack(arrays)))

    def first_complaint(self, complaint: str | None) -> str | None:
        """Returns the `complaint` of the first worker that has one, or None if none has."""
        sender = int(self.smallest(self._index if complaint else self._workers))
        if sender == self._workers:
            return None
        return self.json_from(sender, complaint)

    def run_on_chief(self, work: Callable[[], Any]) -> Any:
        """Has the chief alone do `work`, however long that takes.

        Every worker gets its result, by way of JSON, or its InputError.
        """
        if self._workers == 1:
            return work()
        pool = Pool(1)
        task = pool.submit(work if self._index == 0 else lambda: None)
        pool.shutdown(wait=False)
        self.wait_for_all(lambda seconds: bool(futures.wait([task], seconds).done))
        error = task.exception()
        if isinstance(error, InputError):
            outcome = {"refusal": str(error)}
        else:
            outcome = {"result": task.result()}
        outcome = self.json_from(0, outcome)
        if "refusal" in outcome:
            raise InputError(outcome["refusal"])
        return outcome["result"]

    def arrays_to_chief(self, arrays: Arrays) -> list[Arrays]:
        """Gives the chief every worker's `arrays`, in the workers' order. Others get no item."""
        if self._workers == 1:
            return [arrays]
        return [_unpack(data) for data in self._bytes_to_chief(_pack(arrays))]

    def json_to_chief(self, value: Any) -> list[Any]:
        """Gives the chief every worker's `value`, in the workers' order. Others get no item."""
        return [json.loads(data) for data in self._bytes_to_chief(json.dumps(value).encode())]

    def arrays_to_all(self, arrays: Arrays) -> list[Arrays]:
        """Gives every worker all workers' `arrays`, whose shapes may differ."""
        if self._workers == 1:
            return [arrays]
        words = self._as_words(_pack(arrays))
        pieces = [self._gather(piece) for piece in _pieces(words)]
        return [_unpack(_from_words(row)) for row in np.concatenate(pieces, axis=1)]

    def _bytes_from(self, sender: int, data: bytes) -> bytes:
        if self._workers == 1:
            return data
        # The sum of one message and many rows of zeros is that message.
        words = self._as_words(data if self._index == sender else b"")
        return _from_words(self._reduce(words, "bytes"))

    def _bytes_to_chief(self, data: bytes) -> list[bytes]:
        if self._workers == 1:
            return [data]
        words = self._as_words(data)
        if self._index != 0:
            self._reduce(words, "bytes", partner=self._index)
            return []
        received = [data]
        for worker in range(1, self._workers):
            theirs = self._reduce(np.zeros_like(words), "bytes", partner=worker)
            received.append(_from_words(theirs))
        return received

    def _as_words(self, data: bytes) -> np.ndarray:
        """Returns the length of `data` and then `data`, padded to the longest of any worker."""
        longest = int(self.largest([len(data)])[0])
        words = np.zeros(2 + longest // 8, np.int64)
        words[0] = len(data)
        words[1:].view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        return words

    def _reduce(
        self,
        values: np.ndarray,
        kind: str,
        partner: int = 0,
        complaint: str = lost_workers.LOST_WORKER,
    ) -> np.ndarray:
        """Reduces a vector over all workers.

        If `partner` is another worker than the chief, only those two take part.
        """
        if self._workers == 1 or not values.size:
            return values
        results = []
        for piece in _pieces(values):
            with self._talking(complaint):
                result = tf.raw_ops.CollectiveReduceV2(
                    input=piece,
                    group_size=2 if partner else self._workers,
                    group_key=_FIRST_KEY + partner,
                    instance_key=_instance_key(kind, len(piece), partner),
                    ordering_token=[],
                    merge_op="Max" if kind == "largest" else "Add",
                    final_op="Id",
                )
                results.append(result.numpy())
        return np.concatenate(results)[: len(values)]

    def _gather(self, piece: np.ndarray) -> np.ndarray:
        """Returns every worker's `piece` as a row, in the workers' order."""
        numbered = np.concatenate([[self._index], piece])
        with self._talking(lost_workers.LOST_WORKER):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=numbered[None],
                group_size=self._workers,
                group_key=_FIRST_KEY,
                instance_key=_instance_key("gather", len(piece), 0),
                ordering_token=[],
            ).numpy()
        return rows[np.argsort(rows[:, 0]), 1:]

    @contextlib.contextmanager
    def _talking(self, complaint: str) -> Iterator[None]:
        start = time.perf_counter()
        with lost_workers.watching_workers(complaint), tf.device(self._host()):
            yield
        self.seconds += time.perf_counter() - start


def _instance_key(kind: str, length: int, partner: int) -> int:
    return _FIRST_KEY + partner * _KEYS_OF_A_GROUP + _KEY_OFFSETS[kind] + length.bit_length()


def _pieces(values: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts a vector into pieces whose lengths are powers of two. The last is padded with zeros."""
    for start in range(0, len(values), _LONGEST_PIECE):
        piece = values[start : start + _LONGEST_PIECE]
        length = max(1 << (len(piece) - 1).bit_length(), _SHORTEST_PIECE)
        yield np.pad(piece, (0, length - len(piece)))


def _from_words(words: np.ndarray) -> bytes:
    return words[1:].tobytes()[: words[0]]


def _pack(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def _unpack(data: bytes) -> Arrays:
    return dict(np.load(io.BytesIO(data)))
