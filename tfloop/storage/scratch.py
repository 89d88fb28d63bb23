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
    """Returns a new local path that stands for `url` and has its last name. It does not exist."""
    url = checked(url).rstrip("/")
    last_name = url.rpartition("/")[2]
    local_name = last_name.strip(".") or "folder"  # ".." must not lead out of the parent.
    parent = tempfile.mkdtemp(dir=_scratch_folder(os.getpid()))
    path = Path(parent, local_name)
    _url_by_stand_in[path] = url
    return path


def display_name(path: StrPath) -> str:
    """Returns a path as the user knows it: as a URL, if it is a stand-in or lies inside one."""
    for ancestor in (Path(path), *Path(path).parents):
        if ancestor in _url_by_stand_in:
            inner_path = str(path)[len(str(ancestor)) :]
            return _url_by_stand_in[ancestor] + inner_path
    return str(path)


@contextlib.contextmanager
def staging(url: str) -> Iterator[Path]:
    """Gives a stand-in for `url`, and removes it when the block ends. It uploads nothing."""
    path = stand_in(url)
    try:
        yield path
    finally:
        del _url_by_stand_in[path]
        shutil.rmtree(path.parent, ignore_errors=True)


@contextlib.contextmanager
def output(target: StrPath) -> Iterator[Path]:
    """Gives the local path at which to write the file `target`.

    For a URL that is a stand-in, which is uploaded if the block ends without an error.
    """
    if is_url(checked(target)):
        with staging(str(target)) as path:
            yield path
            upload(path, str(target))
    else:
        yield Path(target)


@functools.cache
def _scratch_folder(pid: int) -> str:
    """Returns the folder for the stand-ins of this process, whose id is `pid`.

    The folder is made at the first call. It stays locked while the process lives, which tells it
    from the folders of killed processes.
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
