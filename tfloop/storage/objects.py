"""Reading and writing one file. An object appears whole or not at all."""

import contextlib
import os
from pathlib import Path
from typing import IO

from tfloop.errors import InputError
from tfloop.storage.connections import connect
from tfloop.storage.failures import Missing
from tfloop.storage.stores import PART, Entry
from tfloop.storage.urls import StrPath, is_url


def read(path: StrPath, start: int = 0, stop: int | None = None) -> bytes:
    """The bytes from `start` to `stop`, in one request. They are fewer only where the file ends."""
    if stop is not None and stop <= start:
        return b""
    if is_url(path):
        store, at = connect(str(path))
        try:
            return store.get(at, start, stop)
        except EOFError:
            return b""
    try:
        with open(path, "rb") as file:
            if start:
                file.seek(start)
            return file.read(-1 if stop is None else stop - start)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def is_file(path: StrPath) -> bool:
    if not is_url(path):
        return os.path.isfile(path)
    store, at = connect(str(path))
    try:
        return bool(at.key) and not at.key.endswith("/") and bool(store.head(at))
    except Missing:
        return False


def download(entry: Entry, file: IO[bytes]) -> None:
    """Copies a listed object, or the one that has replaced it since, into an empty file."""
    store, at = connect(entry.url)
    while entry.size > PART:
        for start in range(0, entry.size, PART):
            file.write(read(entry.url, start, start + PART))
        before, entry = entry, store.head(at)
        if entry == before:
            return
        file.seek(0)  # The pieces may be of two versions.
        file.truncate()
    file.write(read(entry.url))


def write(url: str, content: bytes) -> None:
    store, at = connect(url)
    store.put(at, content, "overwrite")


def create(url: str, content: bytes) -> bool:
    """Writes an object unless there is one. `content` must be like no other writer's."""
    store, at = connect(url)
    try:
        store.put(at, content, "create")
    except FileExistsError:
        # It may be ours, from a try whose answer was lost.
        with contextlib.suppress(Missing):
            return read(url) == content
        return False
    return True


def upload(path: Path, url: str, size: int | None = None) -> None:
    """Copies a local file. With `size`, what was appended after so many bytes may be left out."""
    size = path.stat().st_size if size is None else size
    if size > PART:
        store, at = connect(url)
        store.put_in_parts(at, path, size)
    else:
        write(url, read(path, 0, size))


def delete(url: str) -> None:
    store, at = connect(url)
    with contextlib.suppress(Missing):
        store.delete(at)
