"""The cache of indexes and unpacked files. It is outside the data, which may be read-only."""

import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfloop.errors import InputError
from tfloop.run import files
from tfloop.run.lock import locked

# Raise this when what is cached changes.
_VERSION = 3
# A partial file that is younger may still be written to, from another node.
_ABANDONED_SECONDS = 3600


def directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    chosen = Path(os.environ.get("TFLOOP_CACHE_DIR") or home / "tfloop")
    for path in (chosen, Path(tempfile.gettempdir()) / f"tfloop-{os.getuid()}"):
        with contextlib.suppress(OSError):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(path, os.W_OK) and (path == chosen or path.stat().st_uid == os.getuid()):
                return path
    raise InputError(f"Cannot write to {chosen}. Set TFLOOP_CACHE_DIR to a folder that you can.")


@contextlib.contextmanager
def entry(paths: Sequence[str], recipe: Any, suffix: str) -> Iterator[Path]:
    """Where to keep what `recipe` makes of these files as they are now.

    One process at a time gets it, so that a second worker waits for the first one's result. That
    only saves work: a lock may hold on one node alone, so entries are written whole, by anyone.
    """
    stamps = files.stamps(paths)
    key = hashlib.sha256(json.dumps([_VERSION, stamps, recipe]).encode()).hexdigest()[:32]
    place = directory() / f"{key}{suffix}"
    with locked(place.with_suffix(".lock"), wait=True):
        if not place.exists():
            for leftover in place.parent.glob(f".{place.name}.*{files.PARTIAL}"):
                with contextlib.suppress(OSError):
                    if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                        leftover.unlink()
        yield place
