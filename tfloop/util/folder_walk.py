"""Lists the files in a local folder at any depth, following links."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple


class WalkedFile(NamedTuple):
    """A file that `walk` came to.

    Attributes:
        path: The walked folder's path, joined with the way down to the file.
        relative: Only the way down, with forward slashes.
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

    It enters no hidden folder, and follows no link that leads back up.

    Args:
        folder: Where to start.
        each_folder_once: Whether a folder that links give several paths is listed only under the
            first of them.
        ignore: Tells by its name whether to pass over a file or a folder.
        on_error: Is called if a folder cannot be listed. By default that folder counts as empty.
    """
    closed: set[str] = set()  # The real paths of the folders that may not be entered now.

    def visit(path: str, prefix: str) -> Iterator[WalkedFile]:
        real_path = os.path.realpath(path)
        if real_path in closed:
            return
        closed.add(real_path)
        for entry in _sorted_entries(path, on_error):
            if ignore and ignore(entry.name):
                continue
            hidden = entry.name.startswith(".")
            if not _is_folder(entry):
                yield WalkedFile(entry.path, prefix + entry.name, hidden)
            elif not hidden:
                yield from visit(entry.path, f"{prefix}{entry.name}/")
        if not each_folder_once:
            closed.remove(real_path)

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
