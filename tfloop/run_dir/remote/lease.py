"""The lock of a run in a bucket, where no kernel notices that a holder has died.

Each holder creates the next numbered object, which only one can do, and keeps rewriting it. The
highest number holds the run. No clock is compared with another machine's.
"""

import contextlib
import itertools
import json
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from tfloop import storage
from tfloop.errors import InputError, RunError, log

RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 20.0
# This process's former leases, of which the store may not have heard the end.
_ended: set[str] = set()


class Lease:
    """Held inside `with`, which raises BlockingIOError if another job has it."""

    def __init__(self, url: str) -> None:
        self._url, self._number, self._lost = url, 0, False
        self._holder = {"id": uuid.uuid4().hex, "pid": os.getpid(), "system": _system()}
        self._beats, self._ending = itertools.count(), threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="tfloop-lease", daemon=True)

    def __enter__(self) -> "Lease":
        earlier = self._numbers()
        self._number = max(earlier, default=0) + 1
        if earlier:
            self._outwait(max(earlier))
        try:
            # The second look is for a number that was free only because it had been cleared away.
            if not storage.create(self._name(self._number), self._content()) or self._succeeded():
                raise BlockingIOError
            for number in earlier:
                storage.delete(self._name(number))
        except BaseException:
            _ended.add(str(self._holder["id"]))
            raise
        self._renewer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ending.set()
        _ended.add(str(self._holder["id"]))
        self._renewer.join(RENEW_SECONDS)
        deadline = time.monotonic() + RENEW_SECONDS

        def in_time() -> None:  # A lease that is not released expires.
            if self._lost or time.monotonic() > deadline:
                raise RunError

        with contextlib.suppress(InputError, RunError), storage.guarded(in_time):
            storage.write(self._name(self._number), self._content(released=True))

    def check(self) -> None:
        """Raises if a successor has been seen. Makes no request."""
        if self._lost:
            raise RunError(
                f"Another job has taken over {self._url}, after this one had not reached the store "
                f"for {EXPIRY_SECONDS:g} s. This one stops, and writes nothing more there."
            )

    def confirm(self) -> None:
        """Asks the store, and raises if there is a successor."""
        self._lost = self._lost or self._succeeded()
        self.check()

    def _renew(self) -> None:
        def wanted() -> None:
            if self._ending.is_set():
                raise RunError

        while not self._ending.wait(RENEW_SECONDS) and not self._lost:
            # Whether an outage ends the run is for the uploads to find.
            with contextlib.suppress(InputError, RunError), storage.guarded(wanted):
                self.confirm()
                storage.write(self._name(self._number), self._content())

    def _outwait(self, number: int) -> None:
        """Returns once that lease is over."""
        first = now = self._read(number)
        if not _is_over(first):
            log.warning(
                f"{self._url} is held by another job, or by one that was killed. Waiting up to "
                f"{EXPIRY_SECONDS:g} s to see which."
            )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while not _is_over(now):
            if now != first:
                raise BlockingIOError
            if time.monotonic() > deadline:
                return
            time.sleep(RENEW_SECONDS / 5)
            now = self._read(number)

    def _read(self, number: int) -> dict[str, Any]:
        try:
            return dict(json.loads(storage.read(self._name(number))))
        except storage.Missing:  # A successor has cleared it away.
            raise BlockingIOError from None
        except InputError:
            raise
        except (ValueError, TypeError):
            return {}

    def _succeeded(self) -> bool:
        return max(self._numbers(), default=0) > self._number

    def _numbers(self) -> list[int]:
        names = (url.rpartition("/")[2] for url in storage.find(f"{self._url}/.lease"))
        return [int(name) for name in names if name.isdecimal()]

    def _name(self, number: int) -> str:
        return f"{self._url}/.lease/{number:09}"

    def _content(self, released: bool = False) -> bytes:
        state = {**self._holder, "beat": next(self._beats), "released": released}
        return json.dumps(state).encode()


def _system() -> str | None:
    """The same for all processes to which a process id means the same."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _is_over(lease: dict[str, Any]) -> bool:
    if lease.get("released") or lease.get("id") in _ended:
        return True
    if not lease.get("system") or lease["system"] != _system():
        return False
    try:
        os.getpgid(lease["pid"])
        # A killed process that its parent has not collected yet.
        return Path(f"/proc/{lease['pid']}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)
