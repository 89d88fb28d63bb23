"""The ways in which a request to a store fails, and the one policy for trying again."""

import contextlib
import contextvars
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfloop.errors import InputError, RunError, log

T = TypeVar("T")
_FIRST_CONTACT = 15.0  # A store that never answered is more likely misnamed than down.
_LONGEST_PAUSE = 5.0
_REMEMBERED = 30.0
# Of its own, so that a failure leaves the draws of the user's program as they were.
_JITTER = random.SystemRandom()
_guard: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "guard", default=None
)


class Missing(InputError):
    """The bucket has no such object."""


class Refused(InputError):
    """The store does not let these credentials do that."""


class Transient(Exception):
    """A failure that may pass: throttling, a server's error, a time-out or a cut connection."""

    def __init__(self, cause: str, *, answered: bool) -> None:
        super().__init__(cause)
        self.answered = answered


@contextlib.contextmanager
def guarded(check: Callable[[], None] | None) -> Iterator[None]:
    """Calls `check` before each try of this thread's requests, so that it can call them off."""
    token = _guard.set(check)
    try:
        yield
    finally:
        _guard.reset(token)


class Retries:
    """Repeats one store's requests until they have failed for `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._answered = self._warned = False
        self._hopeless_until = 0.0

    def run(self, url: object, request: Callable[[], T]) -> T:
        began, pause = None, 0.1
        while True:
            if check := _guard.get():
                with guarded(None):  # It may make requests of its own.
                    check()
            try:
                result = request()
            except Transient as failure:
                now = time.monotonic()
                began = began or now
                self._answered |= failure.answered
                patience = self._patience if self._answered else min(self._patience, _FIRST_CONTACT)
                if now >= began + patience or now < self._hopeless_until:
                    # What is tried on the way out of the program must not wait as long again.
                    self._hopeless_until = now + _REMEMBERED
                    raise RunError(
                        f"The store of {url} failed for {patience:g} s ({failure}). What was "
                        "saved before is whole. Check the network and the store's address, and "
                        "run the same command again; TFLOOP_STORE_TIMEOUT sets the seconds to wait."
                    ) from None
                if now > began + _FIRST_CONTACT and not self._warned:
                    self._warned = True
                    log.warning(f"The store of {url} fails ({failure}). Still trying.")
                time.sleep(min(pause * _JITTER.uniform(0.5, 1.5), began + patience - now))
                pause = min(2 * pause, _LONGEST_PAUSE)
            except (Missing, Refused, FileExistsError):
                self._answered = True
                raise
            else:
                self._answered, self._hopeless_until = True, 0.0
                return result
