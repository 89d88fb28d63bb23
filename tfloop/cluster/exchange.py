"""Sends messages between the hosts of the workers, by way of TensorFlow's collectives.

A collective takes a vector of the same length from every worker. So a message of bytes travels as
int64 *words*, padded with zeros, and a long vector travels in *pieces*.
"""

import contextlib
import io
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfloop.cluster import lost_workers
from tfloop.errors import InputError
from tfloop.util.pools import Pool

Arrays: TypeAlias = Mapping[str, np.ndarray]

_CHIEF = 0

# Our keys lie far above those that tf.distribute hands out.
_FIRST_KEY = 1 << 29
_KEYS_OF_A_GROUP = 256
# A key serves one kind of collective and one length for good, so each kind has its own range.
_KEY_OFFSETS = {"largest": 0, "total": 64, "bytes": 128, "gather": 192}
_LONGEST_PIECE = 1 << 21
_SHORTEST_PIECE = 8
_BYTES_IN_A_WORD = 8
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
        """Returns once every worker has finished some work, however long that takes.

        It waits in short turns, so that no worker takes a busy one for lost.

        Args:
            is_done: Waits for this worker's work for at most the given seconds, and tells whether
                it is finished.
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
        return _unpack_arrays(self._bytes_from(_CHIEF, _pack_arrays(arrays)))

    def first_complaint(self, complaint: str | None) -> str | None:
        """Returns the `complaint` of the first worker that has one, or None if none has."""
        nobody = self._workers  # A number above that of every worker.
        sender = int(self.smallest(self._index if complaint else nobody))
        if sender == nobody:
            return None
        return self.json_from(sender, complaint)

    def run_on_chief(self, work: Callable[[], Any]) -> Any:
        """Has the chief alone do `work`, however long that takes.

        Every worker gets its result, by way of JSON, or its InputError.
        """
        if self._workers == 1:
            return work()
        # The work gets a thread, so that the chief can go on answering the others.
        pool = Pool(1)
        future = pool.submit(work if self._index == _CHIEF else _do_nothing)
        pool.shutdown(wait=False)
        self.wait_for_all(lambda seconds: bool(futures.wait([future], seconds).done))
        error = future.exception()
        if isinstance(error, InputError):
            outcome = {"refusal": str(error)}
        else:
            outcome = {"result": future.result()}
        outcome = self.json_from(_CHIEF, outcome)
        if "refusal" in outcome:
            raise InputError(outcome["refusal"])
        return outcome["result"]

    def arrays_to_chief(self, arrays: Arrays) -> list[Arrays]:
        """Returns all workers' `arrays` in order on the chief, and an empty list elsewhere."""
        if self._workers == 1:
            return [arrays]
        messages = self._bytes_to_chief(_pack_arrays(arrays))
        return [_unpack_arrays(message) for message in messages]

    def json_to_chief(self, value: Any) -> list[Any]:
        """Returns all workers' `value` in order on the chief, and an empty list elsewhere."""
        messages = self._bytes_to_chief(json.dumps(value).encode())
        return [json.loads(message) for message in messages]

    def arrays_to_all(self, arrays: Arrays) -> list[Arrays]:
        """Returns all workers' `arrays` in order, on every worker. Their shapes may differ."""
        if self._workers == 1:
            return [arrays]
        words = self._as_words(_pack_arrays(arrays))
        gathered_pieces = [self._gather(piece) for piece in _pieces(words)]
        words_by_worker = np.concatenate(gathered_pieces, axis=1)
        return [_unpack_arrays(_from_words(row)) for row in words_by_worker]

    def _bytes_from(self, sender: int, data: bytes) -> bytes:
        """Returns the `data` of the worker numbered `sender`, on every worker."""
        if self._workers == 1:
            return data
        # The sum of one message and many rows of zeros is that message.
        words = self._as_words(data if self._index == sender else b"")
        return _from_words(self._reduce(words, "bytes"))

    def _bytes_to_chief(self, data: bytes) -> list[bytes]:
        """Returns all workers' `data` in order on the chief, and an empty list elsewhere.

        The chief takes one worker at a time, and sums that worker's words with zeros.
        """
        if self._workers == 1:
            return [data]
        words = self._as_words(data)
        if self._index != _CHIEF:
            self._reduce(words, "bytes", partner=self._index)
            return []
        received = [data]
        for worker in range(1, self._workers):
            worker_words = self._reduce(np.zeros_like(words), "bytes", partner=worker)
            received.append(_from_words(worker_words))
        return received

    def _as_words(self, data: bytes) -> np.ndarray:
        """Encodes bytes as words: first their length, then the bytes themselves.

        The workers agree on the number of words, so every worker must call this.
        """
        longest = int(self.largest([len(data)])[0])
        data_words = longest // _BYTES_IN_A_WORD + 1
        words = np.zeros(1 + data_words, np.int64)
        words[0] = len(data)
        payload = words[1:].view(np.uint8)
        payload[: len(data)] = np.frombuffer(data, np.uint8)
        return words

    def _reduce(
        self,
        values: np.ndarray,
        kind: str,
        partner: int = _CHIEF,
        complaint: str = lost_workers.LOST_WORKER,
    ) -> np.ndarray:
        """Returns the sum or the maximum of a vector over the workers, place by place.

        Args:
            values: This worker's vector.
            kind: "largest" for the maximum, and "total" or "bytes" for the sum.
            partner: If this is another worker than the chief, only it and the chief take part.
            complaint: The message if a worker does not take part in time.
        """
        if self._workers == 1 or not values.size:
            return values
        group_size = self._workers if partner == _CHIEF else 2
        merge_op = "Max" if kind == "largest" else "Add"
        results = []
        for piece in _pieces(values):
            with self._exchanging(complaint):
                result = tf.raw_ops.CollectiveReduceV2(
                    input=piece,
                    group_size=group_size,
                    group_key=_FIRST_KEY + partner,
                    instance_key=_instance_key(kind, len(piece), partner),
                    ordering_token=[],
                    merge_op=merge_op,
                    final_op="Id",
                )
                results.append(result.numpy())
        return np.concatenate(results)[: len(values)]

    def _gather(self, piece: np.ndarray) -> np.ndarray:
        """Returns every worker's `piece` as a row, in the workers' order."""
        # TensorFlow has its own order of the workers, so each row starts with its worker's number.
        numbered = np.concatenate([[self._index], piece])
        with self._exchanging(lost_workers.LOST_WORKER):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=numbered[None],
                group_size=self._workers,
                group_key=_FIRST_KEY,
                instance_key=_instance_key("gather", len(piece), partner=_CHIEF),
                ordering_token=[],
            ).numpy()
        return rows[np.argsort(rows[:, 0]), 1:]

    @contextlib.contextmanager
    def _exchanging(self, complaint: str) -> Iterator[None]:
        """Places a collective on the host, watches for a lost worker, and adds to `seconds`."""
        start = time.perf_counter()
        with lost_workers.watching_workers(complaint), tf.device(self._host()):
            yield
        self.seconds += time.perf_counter() - start


def _instance_key(kind: str, length: int, partner: int) -> int:
    """Returns the key by which the workers match up a collective. `length` is a power of two."""
    return _FIRST_KEY + partner * _KEYS_OF_A_GROUP + _KEY_OFFSETS[kind] + length.bit_length()


def _pieces(values: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts a vector into pieces whose lengths are powers of two. The last is padded with zeros."""
    for start in range(0, len(values), _LONGEST_PIECE):
        piece = values[start : start + _LONGEST_PIECE]
        next_power_of_two = 1 << (len(piece) - 1).bit_length()
        length = max(next_power_of_two, _SHORTEST_PIECE)
        yield np.pad(piece, (0, length - len(piece)))


def _from_words(words: np.ndarray) -> bytes:
    """Decodes the bytes that `Exchange._as_words` has encoded."""
    length = words[0]
    return words[1:].tobytes()[:length]


def _pack_arrays(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def _unpack_arrays(data: bytes) -> Arrays:
    return dict(np.load(io.BytesIO(data)))


def _do_nothing() -> None:
    pass
