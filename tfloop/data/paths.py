"""From files, folders and globs to a list of files that is the same on every worker."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence

from tfloop import storage
from tfloop.errors import InputError
from tfloop.storage.text import rejoined
from tfloop.util.pools import Pool

_NOT_RECORDS = (".txt", ".csv", ".tsv", ".json", ".cfg", ".md", ".yaml", ".index", "_SUCCESS")
_LOOKS_AT_ONCE = 16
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
    matches = functools.cache(_matches)  # Each look into a bucket is a request.
    if isinstance(patterns, str | os.PathLike):
        text = os.fspath(patterns)
        patterns = [text] if matches(text) else [part.strip() for part in text.split(",")]
    found: dict[str, str] = {}
    texts = [os.fspath(pattern) for pattern in patterns]
    if len(urls := [text for text in texts if storage.is_url(text)]) > 1:
        with Pool(_LOOKS_AT_ONCE) as pool:
            list(pool.map(matches, urls))
    for pattern in texts if all(map(matches, texts)) else rejoined(texts, ",", matches):
        files = []
        for match, inside in matches(pattern):
            files += [match] if inside is None else choose(inside)
        if not files:
            cause = "holds no such files" if matches(pattern) else "matches no file"
            anchored = os.path.isabs(pattern) or storage.is_url(pattern)
            start = "" if anchored else f" Relative paths start at {os.getcwd()}."
            raise InputError(f"{what}: {pattern} {cause}.{start}")
        for file in files:
            found.setdefault(storage.absolute(file), file)
    if not found:
        raise InputError(f"{what}: no files were given.")
    return list(found.values())


def prepared_config(patterns: Iterable[str]) -> str | None:
    """The data.cfg of a folder that `prepare` wrote, if one is among the patterns."""
    configs = (os.path.join(pattern, "data.cfg") for pattern in patterns)
    return next(filter(storage.is_file, configs), None)


def splits_among(files: Sequence[str]) -> dict[str, list[str]]:
    """The files by the split that their names or folders speak of; "" for those of none."""
    shared = os.path.commonpath([os.path.dirname(_from_root(file)) for file in files])
    splits: dict[str, list[str]] = {}
    for file in files:
        words = re.findall(r"[a-z]+", _from_root(file)[len(shared) :].lower())
        split = next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), "")
        splits.setdefault(split, []).append(file)
    return splits


def _from_root(file: str) -> str:
    return os.path.abspath("/" * storage.is_url(file) + file)


def _matches(pattern: str) -> list[tuple[str, list[str] | None]]:
    """Each file that a pattern names, and each folder with the files in it."""
    if not storage.is_url(pattern):
        return [(name, _walk(name) if os.path.isdir(name) else None) for name in _glob(pattern)]
    if storage.is_file(pattern):
        return [(pattern, None)]
    if inside := _objects_in(pattern):
        return [(pattern, inside)]
    names = storage.glob(pattern)
    folders = set(storage.glob(f"{pattern}/")) if names else ()
    return [(name, _objects_in(name) if name in folders else None) for name in names]


def _objects_in(folder: str) -> list[str]:
    return [url for url in storage.find(folder) if "/." not in url[len(folder.rstrip("/")) :]]


def _glob(pattern: str) -> list[str]:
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
