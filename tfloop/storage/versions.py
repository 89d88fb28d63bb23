"""A file's version: metadata that shows, without reading the file, whether it has changed.

Caches and finished runs store hashes of these tuples, so their fields and the order must stay.
"""

import collections
import os
from collections.abc import Iterable
from typing import NamedTuple

from tfloop.errors import InputError
from tfloop.storage import listings
from tfloop.storage.failures import Refused
from tfloop.storage.stores import Entry
from tfloop.storage.urls import is_url
from tfloop.util.pools import Pool

# Up to this many objects of a folder get a HEAD request each. For more, the folder is listed.
_MOST_HEAD_REQUESTS = 4
_THREADS = 16


class LocalVersion(NamedTuple):
    """The metadata by which a change to a local file is detected.

    Attributes:
        path: Its absolute path.
        size: Its length in bytes.
        mtime_ns: When its content was last changed.
        ctime_ns: When its content or status was last changed. No copying tool can set this one.
    """

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int


class ObjectVersion(NamedTuple):
    """The metadata by which a change to an object in a bucket is detected.

    Attributes:
        path: Its URL.
        size: Its length in bytes.
        tag: Its ETag or generation, which changes with the content.
    """

    path: str
    size: int
    tag: str


# Both kinds have a `path` and a `size`. Two versions are equal only if the file is unchanged.
FileVersion = LocalVersion | ObjectVersion


def file_versions(paths: Iterable[str]) -> list[FileVersion]:
    """Returns each file's size and timestamps, or each object's size and ETag, in order.

    Raises InputError if one is missing.
    """
    paths = list(paths)
    entry_by_url = _look_up({path for path in paths if is_url(path)})
    versions: list[FileVersion] = []
    for path in paths:
        if path in entry_by_url:
            entry = entry_by_url[path]
            versions.append(ObjectVersion(entry.url, entry.size, entry.version))
        else:
            versions.append(_local_version(path))
    return versions


def _local_version(path: str) -> LocalVersion:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    absolute_path = os.path.abspath(path)
    return LocalVersion(absolute_path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _look_up(urls: set[str]) -> dict[str, Entry]:
    """Returns the size and version of each object by its URL, using few requests.

    The result may hold other objects of the same folders too. A missing object raises `Missing`.
    """
    if not urls:
        return {}
    entry_by_url = {}
    with Pool(_THREADS) as pool:
        for listing in pool.map(_list_if_allowed, _prefixes_worth_listing(urls)):
            for entry in listing:
                entry_by_url[entry.url] = entry
        unlisted = sorted(urls - entry_by_url.keys())
        for url, entry in zip(unlisted, pool.map(listings.entry, unlisted)):
            entry_by_url[url] = entry
    return entry_by_url


def _prefixes_worth_listing(urls: Iterable[str]) -> list[str]:
    """Returns the common prefix of the URLs in each folder that holds many of them."""
    urls_by_folder = collections.defaultdict(list)
    for url in urls:
        folder = url.rpartition("/")[0]
        urls_by_folder[folder].append(url)
    large_groups = [group for group in urls_by_folder.values() if len(group) > _MOST_HEAD_REQUESTS]
    return [os.path.commonprefix(group) for group in large_groups]  # noqa: RUF071


def _list_if_allowed(prefix: str) -> list[Entry]:
    """Returns a non-recursive listing, or [] if the credentials may not list the bucket."""
    try:
        return listings.entries(prefix, deep=False)
    except Refused:  # As with some public buckets.
        return []
