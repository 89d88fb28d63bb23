"""Local folders that stand for URLs, and last as long as the process."""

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

_stand_ins: dict[Path, str] = {}


def stand_in(url: str) -> Path:
    """A new local path with the URL's last name. Nothing is there yet."""
    name = checked(url).rstrip("/").rpartition("/")[2].strip(".") or "folder"
    path = Path(tempfile.mkdtemp(dir=_root(os.getpid())), name)
    _stand_ins[path] = url.rstrip("/")
    return path


def shown(path: StrPath) -> str:
    """A path as the user knows it: the URL, if it stands for one."""
    for local in (Path(path), *Path(path).parents):
        if local in _stand_ins:
            return _stand_ins[local] + str(path)[len(str(local)) :]
    return str(path)


@contextlib.contextmanager
def staging(url: str) -> Iterator[Path]:
    """A stand-in for the length of the block."""
    path = stand_in(url)
    try:
        yield path
    finally:
        del _stand_ins[path]
        shutil.rmtree(path.parent, ignore_errors=True)


@contextlib.contextmanager
def output(target: StrPath) -> Iterator[Path]:
    """Where to write the file `target`. For a URL, it is uploaded if the block ends well."""
    if is_url(checked(target)):
        with staging(str(target)) as path:
            yield path
            upload(path, str(target))
    else:
        yield Path(target)


@functools.cache
def _root(pid: int) -> str:
    """This process's folder. It stays locked, which tells it from those of killed processes."""
    prefix = f"tfloop-copies-{socket.gethostname()}-"  # Locks may not hold between hosts.
    for other in Path(tempfile.gettempdir()).glob(f"{prefix}{'?' * 8}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
            descriptor = os.open(other, os.O_RDONLY | os.O_NOFOLLOW)
            closing.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other)
    while True:
        root = tempfile.mkdtemp(prefix=prefix)
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is swept either.
            fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
        if os.path.isdir(root):  # Another process may have swept it before it was locked.
            atexit.register(_remove, root, pid)
            return root


def _remove(root: str, pid: int) -> None:
    if os.getpid() == pid:  # Not at the exit of a forked child.
        shutil.rmtree(root, ignore_errors=True)
