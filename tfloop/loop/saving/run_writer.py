"""The chief's writes to a run's folder during one `fit`, all of them in the background."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfloop.loop.state.train_state import TrainState
from tfloop.run_dir import history, time_use
from tfloop.run_dir.background import BackgroundWriter
from tfloop.run_dir.folder import RunFolder, Weights


@dataclasses.dataclass
class Unwritten:
    """What is queued and not yet written. After a failed write, the next `fit` queues it again.

    Attributes:
        rows: Rows of metrics.jsonl, oldest first.
        best: Best weights, oldest first.
    """

    rows: collections.deque[dict[str, Any]] = dataclasses.field(default_factory=collections.deque)
    best: collections.deque[Weights] = dataclasses.field(default_factory=collections.deque)


class RunWriter:
    """Queues rows, best weights and checkpoints, which a thread writes in that same order.

    It first queues what `unwritten` still holds. As a context manager, it waits on leaving until
    all is written.

    Attributes:
        folder: Where they go.
        queue: The writes that wait, and the thread that does them.
        last_checkpoint: The number that `queue` gave to the write of the newest checkpoint.
    """

    def __init__(self, folder: RunFolder, state: TrainState, unwritten: Unwritten) -> None:
        self.folder = folder
        self.queue = BackgroundWriter(folder.path)
        self.last_checkpoint = 0
        self._state = state
        self._unwritten = unwritten
        written_rows = state.progress.rows - len(unwritten.rows)
        self._history = history.Writer(folder.metrics, written_rows, state.progress.step)
        for _ in range(len(unwritten.best)):
            self._queue_best()
        for _ in range(len(unwritten.rows)):
            self.queue.submit(self._write_row)

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is not KeyboardInterrupt:  # A second Ctrl-C quits at once.
                self.queue.wait()
            if error_type is None:
                self.queue.check()
        finally:
            self.queue.cancel()
            self._history.close()

    def add_row(self, record: Mapping[str, Any]) -> None:
        """Queues a row of metrics.jsonl."""
        self._unwritten.rows.append(dict(record))
        self.queue.submit(self._write_row)

    def add_time_use(self, job: time_use.TimeUse) -> None:
        """Queues the adding of a job's time to that of the run."""
        self.queue.submit(functools.partial(time_use.add, self.folder.time_use, job))

    def add_best(self, weights: Weights) -> None:
        """Queues new best weights."""
        self._unwritten.best.append(weights)
        self._queue_best()

    def add_checkpoint(
        self, header: dict[str, Any], arrays: Mapping[str, np.ndarray], ended_epoch: int | None
    ) -> None:
        """Queues a checkpoint and its upload. `ended_epoch` is the epoch that it ends, if any."""
        config = self._state.config
        step = self._state.progress.step
        frozen = self._state.frozen()
        permanent_epoch = None
        if config.keep_every_epochs and ended_epoch and ended_epoch % config.keep_every_epochs == 0:
            permanent_epoch = ended_epoch

        def write() -> None:
            self._history.sync()  # A checkpoint must not count rows that are not on the disk.
            stored_header, stored_arrays = self.folder.without_frozen(header, arrays, frozen)
            self.folder.checkpoints.save(
                step, stored_header, stored_arrays, config.keep_checkpoints, permanent_epoch
            )
            self.folder.upload()

        self.last_checkpoint = self.queue.submit(write)

    def _write_row(self) -> None:
        """Writes the oldest queued row, and removes it from `Unwritten` only if that succeeds."""
        self._history.write(self._unwritten.rows[0])
        self._unwritten.rows.popleft()

    def _queue_best(self) -> None:
        """Queues a write of the oldest best weights, which stay in `Unwritten` if it fails."""
        frozen = self._state.frozen()

        def write() -> None:
            self.folder.save_best(self._unwritten.best[0], frozen)
            self._unwritten.best.popleft()

        self.queue.submit(write)
