"""What trackers share: they work beside the run, and can neither stall it nor end it."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from tfloop.errors import log, one_line, without_passwords
from tfloop.run_dir import history
from tfloop.run_dir.folder import RunFolder
from tfloop.tracking.callback import TrainerView

_RETRY_SECONDS = 10.0
# How long the end of a run waits for a tracker that makes no headway.
_PATIENCE = {"finished": 30.0, "failed": 5.0, "interrupted": 2.0}


class Delivery:
    """Hands the chief's records to a thread, which calls these and retries what fails.

    Args:
        connect: From how many of the run's records were written before, to how many are there.
        send: Takes records, and how many are there after them.
        close: Ends the tracker's run.
        uri: Whatever in it is secret stays out of warnings.
    """

    def __init__(
        self,
        name: str,
        trainer: TrainerView,
        connect: Callable[[TrainerView, int], int],
        send: Callable[[list[Mapping[str, Any]], int], None],
        close: Callable[[TrainerView], None],
        uri: str = "",
    ) -> None:
        self._name, self._trainer, self._uri = name, trainer, uri
        self._connect, self._send, self._close = connect, send, close
        folder = trainer.is_chief and trainer.model_dir and RunFolder(trainer.model_dir)
        # What an outage or a kill kept from the tracker is sent from the run's folder.
        self._waiting: list[Mapping[str, Any]] = [*history.read(folder.metrics)] if folder else []
        self._earlier, self._sent = len(self._waiting), -1
        self._wake, self._ending, self._warned = threading.Event(), threading.Event(), False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        if trainer.is_chief:
            self._thread.start()

    def add(self, record: Mapping[str, Any]) -> None:
        if self._trainer.is_chief:
            self._waiting.append(record)
            self._wake.set()

    def finish(self) -> None:
        self._headway, patience = time.monotonic(), _PATIENCE[self._trainer.status]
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
                    self._close(self._trainer)
                else:
                    self._wake.wait()
            except Exception as error:
                self._warn(f"failed ({without_passwords(one_line(error), self._uri)[:200]})")
                self._ending.wait(_RETRY_SECONDS)
            if last_try:
                return

    def _deliver(self) -> None:
        if self._sent < 0:
            self._sent = min(self._connect(self._trainer, self._earlier), self._earlier)
            del self._waiting[: self._sent]
        while records := self._waiting[:25]:
            self._send(records, self._sent + len(records))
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
