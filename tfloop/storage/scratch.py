"""Stand-ins: local paths in TMPDIR that take the place of URLs, for code that needs real files.

They last no longer than the process. Those of a killed process are removed by the next one.
"""

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfloop.storage.objects import upload
from tfloop.storage.urls import StrPath, checked, is_url

_RANDOM_ENDING = "????????"  # Matches the eight characters that `mkdtemp` adds to a prefix.

_url_by_stand_in: dict[Path, str] = {}


def stand_in(url: str) -> Path:
    """Returns a new temporary path for a local copy of `url`, with the same last component.

    Only its parent folder is created. `display_name` translates the path back to the URL.
    """
    url = checked(url).rstrip("/")
    last_name = url.rpartition("/")[2]
    local_name = last_name.strip(".") or "folder"  # ".." must not lead out of the parent.
    parent = tempfile.mkdtemp(dir=_scratch_folder(os.getpid()))
    path = Path(parent, local_name)
    _url_by_stand_in[path] = url
    return path


def display_name(path: StrPath) -> str:
    """Returns a path for a message, with a URL in place of that URL's temporary local copy.

    A path from `stand_in`, or one inside it, is translated. Any other is returned as it is.
    """
    for ancestor in (Path(path), *Path(path).parents):
        if ancestor in _url_by_stand_in:
            inner_path = str(path)[len(str(ancestor)) :]
            return _url_by_stand_in[ancestor] + inner_path
    return str(path)


@contextlib.contextmanager
def staging(url: str) -> Iterator[Path]:
    """Yields a temporary local path for `url`, and deletes it when the `with` block ends.

    Nothing is downloaded or uploaded.
    """
    path = stand_in(url)
    try:
        yield path
    finally:
        del _url_by_stand_in[path]
        shutil.rmtree(path.parent, ignore_errors=True)


@contextlib.contextmanager
def output(target: StrPath) -> Iterator[Path]:
    """Yields the local path at which to write the file `target`, which is a path or a URL.

    For a URL it is a temporary file, which is uploaded if the `with` block ends without an error.
    """
    if is_url(checked(target)):
        with staging(str(target)) as path:
            yield path
            upload(path, str(target))
    else:
        yield Path(target)


@functools.cache
def _scratch_folder(pid: int) -> str:
    """Returns the temporary folder for local copies of URLs. `pid` is this process's id.

    The first call makes the folder, and deletes those of killed processes. It recognizes them by
    their being unlocked, since each folder stays locked while its process lives.
    """
    # Locks may not hold between hosts, so each host looks only at its own folders.
    prefix = f"tfloop-copies-{socket.gethostname()}-"
    for other_folder in Path(tempfile.gettempdir()).glob(prefix + _RANDOM_ENDING):
        with contextlib.suppress(OSError):
            _remove_if_unlocked(other_folder)
    while True:
        folder = tempfile.mkdtemp(prefix=prefix)
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is removed either.
            descriptor = os.open(folder, os.O_RDONLY)  # Never closed, so that the lock stays.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.path.isdir(folder):  # Another process may have removed it before it was locked.
            atexit.register(_remove_at_exit, folder, pid)
            return folder


def _remove_if_unlocked(folder: Path) -> None:
    """Removes a folder, or raises OSError if another process holds its lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
    finally:
        os.close(descriptor)


def _remove_at_exit(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # Not at the exit of a forked child.
        shutil.rmtree(folder, ignore_errors=True)
