"""From files, folders and globs to a list of files that is the same on every worker."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence

from tfloop.errors import InputError
from tfloop.text import rejoined

_NOT_RECORDS = (".txt", ".csv", ".tsv", ".json", ".cfg", ".md", ".yaml", ".index", "_SUCCESS")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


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
    texts = [os.fspath(pattern) for pattern in patterns]
    for pattern in texts if all(map(_matches, texts)) else rejoined(texts, ",", _matches):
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


def prepared_config(patterns: Iterable[str]) -> str | None:
    """The data.cfg of a folder that `prepare` wrote, if one is among the patterns."""
    configs = (os.path.join(pattern, "data.cfg") for pattern in patterns)
    return next(filter(os.path.isfile, configs), None)


def splits_among(files: Sequence[str]) -> dict[str, list[str]]:
    """The files by the split that their names or folders speak of; "" for those of none."""
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    splits: dict[str, list[str]] = {}
    for file in files:
        words = re.findall(r"[a-z]+", os.path.abspath(file)[len(shared) :].lower())
        split = next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), "")
        splits.setdefault(split, []).append(file)
    return splits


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
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # By a second link, or one that leads up.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)
