"""The cache of indexes, unpacked files and embeddings.

It has a folder of its own, since the data's folder may be read-only. An entry is the files whose
names begin with one key, which is a hash of all that the entry was made from.
"""

import collections
import contextlib
import hashlib
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfloop.errors import InputError
from tfloop.storage import FileVersion, atomic
from tfloop.util.lock import locked

# Increment this when what is cached changes.
VERSION = 5
# A partial file that is younger may still be written to, from another node.
_ABANDONED_SECONDS = 3600
_DEFAULT_GB = 20
_KEY_LENGTH = 32
# The names of the cache's files. Others in its folder are left alone.
_FILE_NAME = re.compile(
    rf"\.?(?P<key>[0-9a-f]{{{_KEY_LENGTH}}})\.(np[yz]|tfrecord|json|lock)"
    rf"(?P<partial>\.\w+{re.escape(atomic.PARTIAL)})?"
)
_in_use: set[str] = set()  # The keys of the entries that this process has asked for.


class _CachedFile(NamedTuple):
    path: str
    size: int
    modified: float


def directory() -> Path:
    """Returns the cache's folder, and makes it if need be.

    That is TFLOOP_CACHE_DIR, or else `tfloop` in the user's cache folder. If it cannot be written
    to, a temporary folder that belongs to this user serves.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    preferred = Path(os.environ.get("TFLOOP_CACHE_DIR") or user_cache / "tfloop")
    with contextlib.suppress(OSError):
        preferred.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(preferred, os.W_OK):
            return preferred
    fallback = Path(tempfile.gettempdir()) / f"tfloop-{os.getuid()}"
    with contextlib.suppress(OSError):
        fallback.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(fallback, os.W_OK) and fallback.stat().st_uid == os.getuid():
            return fallback
    raise InputError(f"Cannot write to {preferred}. Set TFLOOP_CACHE_DIR to a folder that you can.")


def entry(versions: Sequence[FileVersion], recipe: Any, suffix: str) -> Path:
    """Returns the path of an entry, which may not exist yet, and marks the entry as in use.

    Args:
        versions: The versions of the files that the entry is made from.
        recipe: All else that its content depends on, as something that JSON can hold.
        suffix: The file's extension, with its dot.
    """
    description = json.dumps([VERSION, versions, recipe])
    key = hashlib.sha256(description.encode()).hexdigest()[:_KEY_LENGTH]
    path = directory() / f"{key}{suffix}"
    _in_use.add(key)
    with contextlib.suppress(OSError):  # The lock file's mtime records the entry's last use.
        os.utime(path.with_suffix(".lock"))
    return path


def locking(path: Path, *, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
    """Returns a context manager that holds a cache entry's lock, so that one process makes it.

    Without `wait`, entering it raises BlockingIOError if the lock is taken. The lock only saves
    work: it may not reach other nodes, so entries must still be written atomically.
    """
    return locked(path.with_suffix(".lock"), wait=wait)


def trim() -> None:
    """Deletes the least recently used cache entries, until the rest fit in TFLOOP_CACHE_GB.

    The entries that this process uses stay in any case.
    """
    most_bytes = limit()
    entries = _sweep()
    total_bytes = sum(file.size for parts in entries.values() for file in parts)
    last_used = {key: max(file.modified for file in parts) for key, parts in entries.items()}
    for key in sorted(entries, key=lambda key: last_used[key]):
        if total_bytes <= most_bytes:
            break
        if key in _in_use:
            continue
        for file in entries[key]:
            with contextlib.suppress(OSError):
                os.unlink(file.path)
                total_bytes -= file.size


def _sweep() -> dict[str, list[_CachedFile]]:
    """Deletes abandoned partial files, and returns the finished files of each entry by its key."""
    now = time.time()
    entries = collections.defaultdict(list)
    with os.scandir(directory()) as listing:
        for file in listing:
            match = _FILE_NAME.fullmatch(file.name)
            if match is None:
                continue
            with contextlib.suppress(OSError):  # Another process may have deleted it.
                status = file.stat()
                if not match["partial"]:
                    cached = _CachedFile(file.path, status.st_size, status.st_mtime)
                    entries[match["key"]].append(cached)
                elif now - status.st_mtime > _ABANDONED_SECONDS:
                    os.unlink(file.path)
    return entries


def limit() -> float:
    """Returns how many bytes the cache may hold, which TFLOOP_CACHE_GB sets."""
    text = os.environ.get("TFLOOP_CACHE_GB") or str(_DEFAULT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if math.isnan(gigabytes) or gigabytes < 0:
        raise InputError(f"TFLOOP_CACHE_GB must be a number of gigabytes, not {text!r}.")
    return gigabytes * 1e9
