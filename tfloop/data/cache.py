"""The cache of indexes, unpacked files and embeddings. The data's folder may be read-only."""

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
from typing import Any

from tfloop.errors import InputError
from tfloop.storage import files
from tfloop.util.lock import locked

# Raise this when what is cached changes.
VERSION = 5
# A partial file that is younger may still be written to, from another node.
_ABANDONED_SECONDS = 3600
_DEFAULT_GB = 20
_OURS = re.compile(rf"\.?([0-9a-f]{{32}})\.(np[yz]|tfrecord|json|lock)(\.\w+\{files.PARTIAL})?")
_in_use: set[str] = set()


def directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    chosen = Path(os.environ.get("TFLOOP_CACHE_DIR") or home / "tfloop")
    for path in (chosen, Path(tempfile.gettempdir()) / f"tfloop-{os.getuid()}"):
        with contextlib.suppress(OSError):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(path, os.W_OK) and (path == chosen or path.stat().st_uid == os.getuid()):
                return path
    raise InputError(f"Cannot write to {chosen}. Set TFLOOP_CACHE_DIR to a folder that you can.")


def entry(stamps: Sequence[tuple], recipe: Any, suffix: str) -> Path:
    """Where to keep what `recipe` makes of the files with these stamps. It counts as in use."""
    key = hashlib.sha256(json.dumps([VERSION, stamps, recipe]).encode()).hexdigest()[:32]
    place = directory() / f"{key}{suffix}"
    _in_use.add(key)
    with contextlib.suppress(OSError):  # The lock's time is that of the entry's last use.
        os.utime(place.with_suffix(".lock"))
    return place


def locking(place: Path, *, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
    """Lets one process at a time make an entry. Without `wait`, others get a BlockingIOError.

    That only saves work: a lock may hold on one node alone, so anyone writes entries whole.
    """
    return locked(place.with_suffix(".lock"), wait=wait)


def trim() -> None:
    """Drops the entries that were used longest ago until the rest fit, but none of this process."""
    most, now = limit(), time.time()
    entries: dict[str, list[tuple[str, os.stat_result]]] = collections.defaultdict(list)
    with os.scandir(directory()) as found:
        for file in found:
            if match := _OURS.fullmatch(file.name):
                with contextlib.suppress(OSError):
                    if not match[3]:
                        entries[match[1]].append((file.path, file.stat()))
                    elif now - file.stat().st_mtime > _ABANDONED_SECONDS:
                        os.unlink(file.path)
    total = sum(status.st_size for parts in entries.values() for _, status in parts)
    for key in sorted(entries, key=lambda key: max(status.st_mtime for _, status in entries[key])):
        for path, status in entries[key] if total > most and key not in _in_use else ():
            with contextlib.suppress(OSError):
                os.unlink(path)
                total -= status.st_size


def limit() -> float:
    """In bytes."""
    text = os.environ.get("TFLOOP_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if not math.isnan(gigabytes := float(text)) and gigabytes >= 0:
            return gigabytes * 1e9
    raise InputError(f"TFLOOP_CACHE_GB must be a number of gigabytes, not {text!r}.")
