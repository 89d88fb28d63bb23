"""From files, folders and globs to a list of files that is the same on every worker."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence

from tfloop.errors import InputError

_NOT_RECORDS = (".txt", ".csv", ".tsv", ".json", ".cfg", ".md", ".yaml", ".index", "_SUCCESS")


def natural_key(text: str) -> tuple[list[object], str]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"([0-9]+)", text.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], text


def records_among(names: Sequence[str]) -> list[str]:
    """The files of a folder that are TFRecords, going by their names."""
    names = [name for name in names if not name.endswith(_NOT_RECORDS)]
    return [name for name in names if "tfrec" in os.path.basename(name).lower()] or names


def expand(
    patterns: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    what: str = "files",
    choose: Callable[[Sequence[str]], list[str]] = records_among,
) -> list[str]:
    """The files that the patterns name, in their order. `choose` picks among a folder's files."""
    if isinstance(patterns, str | os.PathLike):
        text = os.fspath(patterns)
        patterns = [text] if _matches(text) else [part.strip() for part in text.split(",")]
    found: dict[str, str] = {}
    for pattern in [os.fspath(pattern) for pattern in patterns]:
        if "://" in pattern:
            raise InputError(
                f"{what}: {pattern} is not on a mounted file system. Mount or copy it."
            )
        files = []
        for match in _matches(pattern):
            files += choose(_walk(match)) if os.path.isdir(match) else [match]
        if not files:
            cause = "holds no such files" if os.path.isdir(pattern) else "matches no file"
            start = "" if os.path.isabs(pattern) else f" Relative paths start at {os.getcwd()}."
            raise InputError(f"{what}: {pattern} {cause}.{start}")
        for file in files:
            found.setdefault(os.path.abspath(file), file)
    if not found:
        raise InputError(f"{what}: no files were given.")
    return list(found.values())


def _matches(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern):
        return [pattern]
    # A folder that exists is meant literally, even with brackets in its name.
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return sorted(glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True))


def _walk(folder: str) -> list[str]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)
