"""What trackers share: they work beside the run, and can neither stall it nor end it."""

import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from tfloop.errors import log, one_line, without_passwords
from tfloop.run import history
from tfloop.run.folder import RunFolder
from tfloop.tracking.callback import Callback

_RETRY_SECONDS = 10.0
# How long the end of a run waits for a tracker that makes no headway.
_PATIENCE = {"finished": 30.0, "failed": 5.0, "interrupted": 2.0}


class Tracker(Callback):
    """Hands the chief's records to a thread, which retries what fails.

    Subclasses override the three methods that run in that thread.
    """

    _uri = ""  # Whatever in it is secret stays out of warnings.

    def _connect(self, trainer: Any, earlier: int) -> int:
        """Returns how many of the run's records are already there. `earlier` were written."""
        raise NotImplementedError

    def _send(self, records: list[Mapping[str, Any]], total: int) -> None:
        """Sends records, after which `total` are there."""
        raise NotImplementedError

    def _close(self, trainer: Any) -> None:
        raise NotImplementedError

    def on_start(self, trainer: Any) -> None:
        self._delivery = _Delivery(self, trainer) if trainer.is_chief else None

    def on_record(self, trainer: Any, record: Mapping[str, Any]) -> None:
        if self._delivery:
            self._delivery.add(record)

    def on_end(self, trainer: Any) -> None:
        if self._delivery:
            self._delivery.finish(_PATIENCE[trainer.status])


class _Delivery:
    def __init__(self, tracker: Tracker, trainer: Any) -> None:
        self._tracker, self._trainer, self._name = tracker, trainer, type(tracker).__name__
        folder = trainer.model_dir and RunFolder(trainer.model_dir)
        # What an outage or a kill kept from the tracker is sent from the run's folder.
        self._waiting: list[Mapping[str, Any]] = [*history.read(folder.metrics)] if folder else []
        self._earlier, self._sent = len(self._waiting), -1
        self._wake, self._ending, self._warned = threading.Event(), threading.Event(), False
        self._headway = time.monotonic()
        self._thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        self._thread.start()

    def add(self, record: Mapping[str, Any]) -> None:
        self._waiting.append(record)
        self._wake.set()

    def finish(self, patience: float) -> None:
        self._headway = time.monotonic()
        self._ending.set()
        self._wake.set()
        while self._thread.is_alive() and time.monotonic() - self._headway < patience:
            self._thread.join(0.1)
        if self._thread.is_alive():
            self._warn("does not answer")

    def _work(self) -> None:
        while True:
            self._wake.clear()
            last_try = self._ending.is_set()
            try:
                self._deliver()
                if last_try:
                    self._tracker._close(self._trainer)
                else:
                    self._wake.wait()
            except Exception as error:
                self._warn(
                    f"failed ({without_passwords(one_line(error), self._tracker._uri)[:200]})"
                )
                self._ending.wait(_RETRY_SECONDS)
            if last_try:
                return

    def _deliver(self) -> None:
        if self._sent < 0:
            self._sent = min(self._tracker._connect(self._trainer, self._earlier), self._earlier)
            del self._waiting[: self._sent]
        while records := self._waiting[:25]:
            self._tracker._send(records, self._sent + len(records))
            del self._waiting[: len(records)]
            self._sent, self._headway = self._sent + len(records), time.monotonic()

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                f"{self._name} {what}. Training is not affected, and metrics.jsonl is complete."
            )


def scalars(record: Mapping[str, Any]) -> dict[str, float]:
    """A record's finite figures."""
    return {
        name: float(value)
        for name, value in record.items()
        if name not in ("event", "step") and value is not None and math.isfinite(value)
    }
