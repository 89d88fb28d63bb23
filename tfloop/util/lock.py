"""Locks that the kernel drops when their holder dies, so that no leftover blocks a restart."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path

# How a file system says that it has no locks.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Holds an exclusive `flock` on `path` during a `with` block, and creates the file first.

    If another process holds the lock, this waits for it, or without `wait` raises BlockingIOError.

    Yields:
        True, or False if the file system has no locks. The block then runs without one.
    """
    operation = fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    with open(path, "a") as file:
        is_held = True
        try:
            fcntl.flock(file, operation)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            is_held = False
        yield is_held
