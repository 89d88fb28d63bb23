"""The errors of a request to an object store, and the policy for retrying it."""

import contextlib
import contextvars
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfloop.errors import InputError, RunError, log

T = TypeVar("T")

# A store that has never answered is more likely misnamed than down, so it gets less time.
_FIRST_CONTACT_SECONDS = 15.0
_WARN_AFTER_SECONDS = 15.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
# For this long after giving up, requests are not retried. Otherwise each request that is made on
# the way out of the program would wait as long again.
_NO_RETRY_SECONDS = 30.0

# Not the global generator, so that a failure leaves the draws of the user's program as they were.
_jitter = random.SystemRandom()
_guard: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "guard", default=None
)


class Missing(InputError):
    """The bucket has no such object."""


class Refused(InputError):
    """The store denies the request to these credentials."""


class Transient(Exception):
    """A failure worth retrying: throttling, a server error, a time-out or a cut connection.

    Attributes:
        answered: Whether the failure was an answer from the store, which proves that it exists.
    """

    def __init__(self, cause: str, *, answered: bool) -> None:
        super().__init__(cause)
        self.answered = answered


@contextlib.contextmanager
def guarded(check: Callable[[], None] | None) -> Iterator[None]:
    """Calls `check` before every attempt at a bucket request that is made in a `with` block.

    It applies to this thread only. `check` cancels the request by raising. None turns off the check
    of an enclosing block.
    """
    token = _guard.set(check)
    try:
        yield
    finally:
        _guard.reset(token)


def _run_guard_check() -> None:
    """Calls the check of the enclosing `guarded` block, if there is one."""
    check = _guard.get()
    if check is not None:
        with guarded(None):  # The check may make requests of its own.
            check()


class Retries:
    """Retries an object store's requests, each for up to `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._has_answered = False
        self._has_warned = False
        self._no_retries_until = 0.0

    def run(self, url: object, request: Callable[[], T]) -> T:
        """Returns the result of `request`, which is retried while it raises `Transient`.

        The pauses between the tries double. `url` is used only in messages.

        Raises:
            RunError: If the request still fails when the retry timeout has passed.
        """
        failing_since = None
        pause = _FIRST_PAUSE_SECONDS
        while True:
            _run_guard_check()
            try:
                result = request()
            except Transient as failure:
                if failing_since is None:
                    failing_since = time.monotonic()
                self._pause_or_give_up(url, failure, failing_since, pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            except (Missing, Refused, FileExistsError):
                self._has_answered = True
                raise
            else:
                self._has_answered = True
                self._no_retries_until = 0.0
                return result

    def _pause_or_give_up(
        self, url: object, failure: Transient, failing_since: float, pause: float
    ) -> None:
        """Sleeps for about `pause` seconds before a retry, or raises RunError to give up.

        `failing_since` is the `time.monotonic` of the request's first failure.
        """
        if failure.answered:
            self._has_answered = True
        patience = self._patience
        if not self._has_answered:
            patience = min(patience, _FIRST_CONTACT_SECONDS)
        deadline = failing_since + patience

        now = time.monotonic()
        if now >= deadline or now < self._no_retries_until:
            self._no_retries_until = now + _NO_RETRY_SECONDS
            raise RunError(
                f"The store of {url} failed for {patience:g} s ({failure}). What was "
                "saved before is whole. Check the network and the store's address, and "
                "run the same command again; TFLOOP_STORE_TIMEOUT sets the seconds to wait."
            ) from None
        if now > failing_since + _WARN_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning(f"The store of {url} fails ({failure}). Still trying.")
        jittered_pause = pause * _jitter.uniform(0.5, 1.5)
        time.sleep(min(jittered_pause, deadline - now))
