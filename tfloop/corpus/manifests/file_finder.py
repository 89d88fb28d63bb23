"""The files that a manifest's paths mean."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from tfloop.corpus import folders
from tfloop.corpus.entries import printable
from tfloop.decoding.formats import SUFFIXES, is_recording


class Finder:
    """Finds files from `root`, also by paths that were written on Windows or macOS.

    With `search`, a bare file name is looked for in the subfolders too.
    """

    def __init__(self, root: str, *, search: bool) -> None:
        self._root, self._search = root, search
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._everything: dict[str, list[str]] | None = None

    def find(self, written: str) -> str:
        """The path of the one file that fits, or else the path as it stands."""
        name = os.path.expanduser(written.replace("\\", "/"))
        path = os.path.join(self._root, name)
        if not os.path.isfile(path):
            path = self._walk(name) or self._anywhere(name) or path
        # A '..' after a link does not lead where its spelling suggests.
        plain = os.path.normpath(path)
        return path if os.path.exists(path) and not os.path.exists(plain) else plain

    def recording(self, written: str) -> str | None:
        """As `find`, but None unless that is a recording."""
        path = self.find(written)
        return path if os.path.isfile(path) and is_recording(path) else None

    def lists(self, name: str) -> bool:
        """Whether a bare name is found, without asking the file system each time."""
        return bool(self._entry(self._root, name) or self._anywhere(name))

    def _walk(self, name: str) -> str | None:
        path = "/" if name.startswith("/") else self._root
        *parents, last = name.split("/")
        for part in parents:
            if os.path.isdir(os.path.join(path, part)):
                path = os.path.join(path, part)
            elif found := self._entry(path, part):
                path = found
            else:
                return None
        return self._entry(path, last)

    def _entry(self, folder: str, name: str) -> str | None:
        if folder not in self._listings:
            try:
                self._listings[folder] = _index(os.listdir(folder))
            except OSError:
                self._listings[folder] = {}
        found = self._listings[folder].get(_loose(name), [])
        return os.path.join(folder, found[0]) if len(found) == 1 else None

    def _anywhere(self, name: str) -> str | None:
        if not self._search or "/" in name:
            return None
        if self._everything is None:
            self._everything = _index(folders.recordings(self._root))
        found = self._everything.get(_loose(name), [])
        return os.path.join(self._root, found[0]) if len(found) == 1 else None


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", printable(name)).casefold()


def _index(paths: Iterable[str]) -> dict[str, list[str]]:
    """Paths by their last part in any case, with its audio suffix and without."""
    index = defaultdict(list)
    for path in paths:
        name = _loose(os.path.basename(path))
        index[name].append(path)
        stem, suffix = os.path.splitext(name)
        if suffix in SUFFIXES:
            index[stem].append(path)
    return index
