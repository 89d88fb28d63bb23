"""Sends a run's records to a tracker such as MLflow, so that it cannot stall or end the run."""

import math
import threading
import time
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from tfloop.errors import log, one_line, without_passwords
from tfloop.run_dir import history
from tfloop.run_dir.folder import RunFolder
from tfloop.tracking.callback import TrainerView

Record: TypeAlias = Mapping[str, Any]  # A row of `metrics.jsonl`.

_RETRY_SECONDS = 10.0
_POLL_SECONDS = 0.1
# How many seconds the end of a run waits for a tracker that accepts nothing, by the run's status.
_PATIENCE = {"finished": 30.0, "failed": 5.0, "interrupted": 2.0}
_RECORDS_AT_ONCE = 25
_LONGEST_CAUSE = 200


class Tracker(Protocol):
    """The connection to an experiment tracker, such as MLflow or TensorBoard.

    Its methods run on `Delivery`'s thread, and may raise or hang. A record is a row of
    `metrics.jsonl`.
    """

    def connect(self, earlier_records: int) -> int:
        """Opens the tracker's run, and returns how many records the tracker already has.

        Args:
            earlier_records: How many records the run had written before this `fit`.
        """

    def send(self, records: list[Record], total: int) -> None:
        """Sends the next records. `total` is how many the tracker has once these have arrived."""

    def close(self) -> None:
        """Ends the tracker's run."""


class Delivery:
    """Hands the chief's records to a tracker on a background thread, and retries what fails.

    On the other workers it does nothing.

    Args:
        name: The tracker's name, for warnings.
        trainer: The trainer of the run.
        tracker: Where the records go.
        uri: The tracker's address. Any password in it is removed from warnings.
    """

    def __init__(self, name: str, trainer: TrainerView, tracker: Tracker, uri: str = "") -> None:
        self._name = name
        self._trainer = trainer
        self._tracker = tracker
        self._uri = uri
        self._unsent: list[Record] = []
        if trainer.is_chief and trainer.model_dir:
            # Earlier records are queued too, as an outage or a kill may have left some unsent.
            self._unsent += history.read(RunFolder(trainer.model_dir).metrics)
        self._earlier_records = len(self._unsent)
        self._sent_count: int | None = None  # It is None until the tracker is connected.
        self._last_progress_time = time.monotonic()
        self._has_warned = False
        self._wake = threading.Event()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._deliver_until_end, name=name, daemon=True)
        if trainer.is_chief:
            self._thread.start()

    def add(self, record: Record) -> None:
        """Queues a record for the tracker, and returns at once."""
        if self._trainer.is_chief:
            self._unsent.append(record)
            self._wake.set()

    def finish(self) -> None:
        """Waits until all records are sent and the tracker's run is closed.

        It gives up with a warning if nothing is sent for some seconds. How many depends on whether
        the run finished, failed or was interrupted.
        """
        self._last_progress_time = time.monotonic()
        patience = _PATIENCE[self._trainer.status]
        self._ending.set()
        self._wake.set()
        while self._thread.is_alive() and time.monotonic() - self._last_progress_time < patience:
            self._thread.join(_POLL_SECONDS)
        if self._thread.is_alive():
            self._warn_once("does not answer")

    def _deliver_until_end(self) -> None:
        """Sends records as they come, and tries again after a failure. It is the thread's body.

        Once the run is ending, it makes one last try, which also closes the tracker's run.
        """
        while True:
            self._wake.clear()
            is_last_try = self._ending.is_set()
            try:
                self._send_unsent()
                if is_last_try:
                    self._tracker.close()
                else:
                    self._wake.wait()
            except Exception as error:
                cause = without_passwords(one_line(error), self._uri)
                self._warn_once(f"failed ({cause[:_LONGEST_CAUSE]})")
                self._ending.wait(_RETRY_SECONDS)
            if is_last_try:
                return

    def _send_unsent(self) -> None:
        """Connects if that is not done yet, and sends all records that the tracker lacks."""
        if self._sent_count is None:
            already_there = self._tracker.connect(self._earlier_records)
            self._sent_count = min(already_there, self._earlier_records)
            del self._unsent[: self._sent_count]
        while self._unsent:
            records = self._unsent[:_RECORDS_AT_ONCE]
            self._tracker.send(records, total=self._sent_count + len(records))
            del self._unsent[: len(records)]
            self._sent_count += len(records)
            self._last_progress_time = time.monotonic()

    def _warn_once(self, problem: str) -> None:
        """Warns of the first problem with the tracker, and of no later one."""
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._name} {problem}. Training is not affected, and metrics.jsonl is complete."
            )


def scalars(record: Record) -> dict[str, float]:
    """Returns the values of a record that a tracker can plot: all finite numbers except `step`."""
    return {
        name: float(value)
        for name, value in record.items()
        if name not in ("event", "step") and value is not None and math.isfinite(value)
    }
