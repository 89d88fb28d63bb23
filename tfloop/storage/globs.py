"""Matches a pattern against the objects in a bucket, as a shell does against files.

fsspec's `glob` differs from a shell: its wildcards match hidden names too.
"""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from tfloop.errors import InputError
from tfloop.storage.listings import entries

_WILDCARD = re.compile(r"[*?[]")
_ANY_DEPTH = "**"


def glob(pattern: str) -> list[str]:
    """Returns the URLs of the objects and folders that match a pattern, sorted.

    Only `**` reaches across a slash. A pattern that ends with a slash matches only folders. No
    URL in the result ends with a slash.
    """
    only_folders = pattern.endswith("/")
    pattern = pattern.rstrip("/")
    prefix = _WILDCARD.split(pattern)[0]  # All that stands before the first wildcard.
    ends_in_bucket_name = prefix.count("/") == 2  # Those of "://".
    if ends_in_bucket_name:
        if prefix != pattern:
            raise InputError(f"{pattern} has a wildcard in its bucket's name. Spell that out.")
        if not entries(f"{pattern}/", deep=False):  # As any folder, an empty bucket is no match.
            return []
        return [pattern]

    root = prefix.rpartition("/")[0] + "/"
    pattern_parts = pattern.removeprefix(root).split("/")
    deep = len(pattern_parts) > 1 or _ANY_DEPTH in pattern_parts
    names = [entry.url[len(root) :] for entry in entries(prefix, deep=deep)]
    candidates = _folders_of(names)
    if not only_folders:
        candidates.update(name for name in names if name and not name.endswith("/"))
    return sorted(root + name for name in candidates if _matches(name.split("/"), pattern_parts))


def _folders_of(names: Iterable[str]) -> set[str]:
    """Returns all ancestor folders of relative paths: {"a", "a/b"} for "a/b/c" or for "a/b/"."""
    folders = set()
    for name in names:
        parts = name.split("/")
        for depth in range(1, len(parts)):
            folders.add("/".join(parts[:depth]))
    return folders


def _matches(name_parts: Sequence[str], pattern_parts: Sequence[str]) -> bool:
    """Tells whether a path matches a glob pattern. Both are given split at their slashes."""
    if not pattern_parts:
        return not name_parts
    if not name_parts:
        return all(part == _ANY_DEPTH for part in pattern_parts)
    name = name_parts[0]
    pattern = pattern_parts[0]
    # As in a shell, wildcards pass over hidden names.
    is_hidden = name.startswith(".") and not pattern.startswith(".")
    if pattern == _ANY_DEPTH:
        # `**` either consumes this path component and stays in the pattern, or matches nothing.
        if not is_hidden and _matches(name_parts[1:], pattern_parts):
            return True
        return _matches(name_parts, pattern_parts[1:])
    if is_hidden or not fnmatch.fnmatchcase(name, pattern):
        return False
    return _matches(name_parts[1:], pattern_parts[1:])
