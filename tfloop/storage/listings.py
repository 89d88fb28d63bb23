"""Which files there are, and whether they changed. Nothing is remembered between calls."""

import collections
import fnmatch
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tfloop.errors import InputError
from tfloop.storage.connections import connect
from tfloop.storage.failures import Missing, Refused
from tfloop.storage.stores import Entry
from tfloop.storage.urls import is_url
from tfloop.util.pools import Pool

_FEW = 4  # Up to so many files of a folder are asked for one by one.
_THREADS = 16


def entries(prefix: str, *, deep: bool = True) -> list[Entry]:
    """The objects whose URLs begin so; unless `deep`, folders stand for their content."""
    store, at = connect(prefix)
    # Consoles make an empty object with a slash at its end, to show a folder.
    found = store.listed(at, deep)
    return sorted(e for e in found if not e.url.endswith("/") or not (deep or e.url == prefix))


def find(url: str) -> list[str]:
    """The objects in a folder, at any depth."""
    return [found.url for found in entries(url.rstrip("/") + "/")]


def glob(pattern: str) -> list[str]:
    """The objects and folders that match. Only `**` reaches across a slash."""
    only_folders, pattern = pattern.endswith("/"), pattern.rstrip("/")
    prefix = re.split(r"[*?[]", pattern)[0]
    if prefix == pattern and pattern.count("/") == 2:
        return [pattern] if entries(f"{pattern}/", deep=False) else []
    if prefix.count("/") == 2:
        raise InputError(f"{pattern} has a wildcard in its bucket's name. Spell that out.")
    root = prefix[: prefix.rindex("/") + 1]
    wanted = pattern[len(root) :].split("/")
    names: set[tuple[str, ...]] = set()
    for found in entries(prefix, deep=len(wanted) > 1 or "**" in wanted):
        parts = found.url[len(root) :].split("/")
        names.update(tuple(parts[:depth]) for depth in range(1, len(parts)))
        if parts[-1] and not only_folders:
            names.add(tuple(parts))
    return sorted(root + "/".join(name) for name in names if _matches(name, wanted))


def _matches(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    if not wanted:
        return not parts
    # As in a shell, wildcards pass over hidden names.
    hidden = bool(parts) and parts[0].startswith(".") and not wanted[0].startswith(".")
    if wanted[0] == "**":
        deeper = bool(parts) and not hidden and _matches(parts[1:], wanted)
        return deeper or _matches(parts, wanted[1:])
    if not parts or hidden:
        return False
    return fnmatch.fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])


def file_versions(paths: Iterable[str]) -> list[tuple[Any, ...]]:
    """For each file, its absolute name, its size, and what changes when it does."""
    paths = list(paths)
    remote = _remote_entries({path for path in paths if is_url(path)})
    return [tuple(remote[path]) if path in remote else _local_stamp(path) for path in paths]


def _local_stamp(path: str) -> tuple[str, int, int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _remote_entries(urls: set[str]) -> dict[str, Entry]:
    if not urls:
        return {}
    folders = collections.defaultdict(list)
    for url in urls:
        folders[url.rpartition("/")[0]].append(url)
    many = [group for group in folders.values() if len(group) > _FEW]
    prefixes = [os.path.commonprefix(group) for group in many]  # noqa: RUF071
    with Pool(_THREADS) as pool:
        found = {each.url: each for group in pool.map(_listable, prefixes) for each in group}
        rest = sorted(urls - found.keys())
        return {**found, **dict(zip(rest, pool.map(entry, rest)))}


def _listable(prefix: str) -> list[Entry]:
    try:
        return entries(prefix, deep=False)
    except Refused:  # A public bucket may allow only reading.
        return []


def entry(url: str) -> Entry:
    """One object as `entries` would list it."""
    store, at = connect(url)
    try:
        return store.head(at)
    except Missing:
        store.listed(at, False)  # Unlike the answer to a HEAD, this one tells of a missing bucket.
        raise
