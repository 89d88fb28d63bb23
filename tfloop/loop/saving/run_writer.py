"""The chief's writes to a run's folder during one `fit`, all of them in the background."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfloop.loop.state.train_state import TrainState
from tfloop.run_dir import history
from tfloop.run_dir.background import BackgroundWriter
from tfloop.run_dir.folder import RunFolder, Weights


@dataclasses.dataclass
class Unwritten:
    """What is queued and not yet written. After a failed write, the next `fit` makes up for it.

    Attributes:
        rows: Rows of metrics.jsonl, oldest first.
        best: Best weights, oldest first.
    """

    rows: collections.deque[dict[str, Any]] = dataclasses.field(default_factory=collections.deque)
    best: collections.deque[Weights] = dataclasses.field(default_factory=collections.deque)


class RunWriter:
    """Queues rows, best weights and checkpoints. On leaving, it waits until they are written.

    Attributes:
        folder: Where they go.
        writer: The queue.
        last_checkpoint: The number in the queue of the newest checkpoint.
    """

    def __init__(self, folder: RunFolder, state: TrainState, unwritten: Unwritten) -> None:
        self.folder = folder
        self.writer = BackgroundWriter(folder.path)
        self.last_checkpoint = 0
        self._state = state
        self._unwritten = unwritten
        written_rows = state.progress.rows - len(unwritten.rows)
        self._rows = history.Writer(folder.metrics, written_rows, state.progress.step)
        for _ in range(len(unwritten.best)):
            self._queue_best()
        for _ in range(len(unwritten.rows)):
            self.writer.submit(self._write_row)

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not KeyboardInterrupt:  # A second Ctrl-C quits at once.
                self.writer.wait()
            if kind is None:
                self.writer.check()
        finally:
            self.writer.cancel()
            self._rows.close()

    def add_row(self, record: Mapping[str, Any]) -> None:
        """Queues a row of metrics.jsonl."""
        self._unwritten.rows.append(dict(record))
        self.writer.submit(self._write_row)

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
        every = config.keep_every_epochs
        lasting = ended_epoch if every and ended_epoch and not ended_epoch % every else None

        def write() -> None:
            self._rows.sync()
            archive = self.folder.without_frozen(header, arrays, frozen)
            self.folder.checkpoints.save(step, *archive, config.keep_checkpoints, lasting)
            self.folder.upload()

        self.last_checkpoint = self.writer.submit(write)

    def _write_row(self) -> None:
        self._rows.write(self._unwritten.rows[0])
        self._unwritten.rows.popleft()

    def _queue_best(self) -> None:
        frozen = self._state.frozen()

        def write() -> None:
            self.folder.save_best(self._unwritten.best[0], frozen)
            self._unwritten.best.popleft()

        self.writer.submit(write)
