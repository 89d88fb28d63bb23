"""What tfloop asks of an object store."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tfloop.errors import Interrupted
from tfloop.storage.failures import Retries
from tfloop.storage.urls import Address

T = TypeVar("T")
CONNECTIONS = 64
PART = 16 << 20  # Larger files travel in pieces, so that a failure costs only one.
_SLOWEST_BYTES_PER_SECOND = 20_000


class Entry(NamedTuple):
    url: str  # Ends with a slash for a folder.
    size: int
    version: str  # Changes with the content.


class Store(abc.ABC):
    """Each method tries again by itself, and raises only tfloop's errors and FileExistsError."""

    def __init__(self, patience: float) -> None:
        self.silence = min(15.0, max(1.0, patience / 4))  # After which a request has timed out.
        self._retries = Retries(patience)

    def request(self, at: Address, call: Callable[..., T], *args: Any, **keywords: Any) -> T:
        def once() -> T:
            try:
                return call(*args, **keywords)
            except Interrupted:  # From a signal's handler.
                raise
            except Exception as error:
                # Without its cause, whose text may quote a key or a signature.
                raise self.explain(at, error) from None

        return self._retries.run(at, once)

    def time_for(self, size: int) -> float:
        """The limit for sending `size` bytes, where no client notices a peer that stops reading."""
        return 2 * self.silence + size / _SLOWEST_BYTES_PER_SECOND

    @abc.abstractmethod
    def explain(self, at: Address, error: Exception) -> Exception:
        """A client's error as one of `failures`, as EOFError for a range past the end, or as
        FileExistsError for a name that is taken."""

    @abc.abstractmethod
    def get(self, at: Address, start: int, stop: int | None) -> bytes: ...

    @abc.abstractmethod
    def head(self, at: Address) -> Entry: ...

    @abc.abstractmethod
    def listed(self, prefix: Address, deep: bool) -> list[Entry]:
        """The objects whose keys begin so; unless `deep`, folders stand for their content."""

    @abc.abstractmethod
    def put(self, at: Address, content: bytes, mode: str) -> None: ...

    @abc.abstractmethod
    def put_in_parts(self, at: Address, path: Path, size: int) -> None: ...

    @abc.abstractmethod
    def delete(self, at: Address) -> None: ...
