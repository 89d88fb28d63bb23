"""Lists the files in a local folder at any depth, following links."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple


class WalkedFile(NamedTuple):
    """A file that `walk` found.

    Attributes:
        path: Its path, which begins with that of the folder being walked.
        relative: Its path relative to that folder, with forward slashes.
        hidden: Whether the file's name starts with a dot.
    """

    path: str
    relative: str
    hidden: bool


def walk(
    folder: str,
    *,
    each_folder_once: bool,
    ignore: Callable[[str], bool] | None = None,
    on_error: Callable[[OSError], None] | None = None,
) -> Iterator[WalkedFile]:
    """Yields the files below a folder, depth first and sorted by name within each folder.

    It enters no hidden folder, and follows no symbolic link to a folder that it is already inside.

    Args:
        folder: Where to start.
        each_folder_once: Whether a folder that has several paths, through symbolic links, is listed
            only under the first of them.
        ignore: Gets a file's or a folder's name, and returns whether to skip it.
        on_error: Gets the error if a folder cannot be listed. That folder then counts as empty.
    """
    blocked_folders: set[str] = set()  # The real paths of the folders that may not be entered now.

    def visit(path: str, prefix: str) -> Iterator[WalkedFile]:
        real_path = os.path.realpath(path)
        if real_path in blocked_folders:
            return
        blocked_folders.add(real_path)
        for entry in _sorted_entries(path, on_error):
            if ignore and ignore(entry.name):
                continue
            hidden = entry.name.startswith(".")
            if not _is_folder(entry):
                yield WalkedFile(entry.path, prefix + entry.name, hidden)
            elif not hidden:
                yield from visit(entry.path, f"{prefix}{entry.name}/")
        if not each_folder_once:
            blocked_folders.remove(real_path)

    return visit(folder, prefix="")


def _sorted_entries(
    folder: str, on_error: Callable[[OSError], None] | None
) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        if on_error:
            on_error(error)
        return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # Such as a link to itself.
        return False
