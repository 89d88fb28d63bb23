"""Finds the files that a manifest's paths mean."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tfloop.corpus import folders
from tfloop.corpus.names import printable
from tfloop.decoding.formats import SUFFIXES, is_recording


class Finder:
    """Finds files from a folder, also by paths that were written on Windows or macOS.

    A path may differ from the file's in case, and may lack the suffix, if only one file fits.

    Args:
        root: The folder at which relative paths start.
        search: Whether a bare file name is also looked for in the subfolders.
    """

    def __init__(self, root: str, *, search: bool) -> None:
        self._root = root
        self._search = search
        self._listings: dict[str, _NameIndex] = {}
        self._all_recordings: _NameIndex | None = None

    def find(self, written: str) -> str:
        """Returns the path of the one file that fits, or else the written path under the root."""
        name = os.path.expanduser(written.replace("\\", "/"))
        path = os.path.join(self._root, name)
        if not os.path.isfile(path):
            path = self._follow_loosely(name) or self._search_subfolders(name) or path
        normalized = os.path.normpath(path)
        if os.path.exists(path) and not os.path.exists(normalized):
            return path  # A '..' after a link does not lead where its spelling suggests.
        return normalized

    def find_recording(self, written: str) -> str | None:
        """Returns what `find` does if that is an existing recording, and otherwise None."""
        path = self.find(written)
        if os.path.isfile(path) and is_recording(path):
            return path
        return None

    def has(self, name: str) -> bool:
        """Tells whether a bare name would be found, without asking the file system each time."""
        return bool(self._entry_in(self._root, name) or self._search_subfolders(name))

    def _follow_loosely(self, name: str) -> str | None:
        """Follows a path one part at a time, allowing each to be spelled loosely."""
        folder = "/" if name.startswith("/") else self._root
        *parents, file_name = name.split("/")
        for parent in parents:
            exact = os.path.join(folder, parent)
            subfolder = exact if os.path.isdir(exact) else self._entry_in(folder, parent)
            if subfolder is None:
                return None
            folder = subfolder
        return self._entry_in(folder, file_name)

    def _entry_in(self, folder: str, name: str) -> str | None:
        """Returns the path of the one file or folder in `folder` that a loose name fits."""
        if folder not in self._listings:
            try:
                names = os.listdir(folder)
            except OSError:
                names = []
            self._listings[folder] = _NameIndex(folder, names)
        return self._listings[folder].only_match(name)

    def _search_subfolders(self, name: str) -> str | None:
        """Returns the path of the one recording at any depth that a bare name fits."""
        if not self._search or "/" in name:
            return None
        if self._all_recordings is None:
            recordings = folders.contents(self._root).recordings
            self._all_recordings = _NameIndex(self._root, recordings)
        return self._all_recordings.only_match(name)


class _NameIndex:
    """Looks up paths below a folder by their last part, in any case, with audio suffix or not."""

    def __init__(self, folder: str, relative_paths: Iterable[str]) -> None:
        self._folder = folder
        self._paths_by_name = defaultdict[str, list[str]](list)
        for path in relative_paths:
            name = _loose_spelling(os.path.basename(path))
            self._paths_by_name[name].append(path)
            stem, suffix = os.path.splitext(name)
            if suffix in SUFFIXES:
                self._paths_by_name[stem].append(path)

    def only_match(self, name: str) -> str | None:
        """Returns the path, with the folder, that a name fits; or None if none or several do."""
        matches = self._paths_by_name.get(_loose_spelling(name), [])
        if len(matches) != 1:
            return None
        return os.path.join(self._folder, matches[0])


def _loose_spelling(name: str) -> str:
    return unicodedata.normalize("NFC", printable(name)).casefold()


class Finders:
    """Gives each manifest its finders, and shares them so that no folder is listed twice."""

    def __init__(self, audio_dir: str | None) -> None:
        self._audio_dir = audio_dir
        self._finder = functools.cache(Finder)

    def root(self, manifest: str) -> str:
        """Returns the folder at which a manifest's paths start: --audio_dir, or else its own."""
        return self._audio_dir or os.path.dirname(manifest) or "."

    def for_paths_in(self, manifest: str) -> Finder:
        """Returns the finder for the paths that are written in a manifest."""
        return self._finder(self.root(manifest), search=bool(self._audio_dir))

    def for_annotations(self, manifest: str, tables_folder: str) -> list[Finder]:
        """Returns the finders for the recording of an annotator's table, the likeliest first.

        Args:
            manifest: The table's path.
            tables_folder: The folder that holds all tables. --audio_dir may mirror its subfolders.
        """
        beside_table = self._finder(os.path.dirname(manifest) or ".", search=False)
        if not self._audio_dir:
            return [beside_table]
        subfolder = os.path.relpath(os.path.dirname(os.path.abspath(manifest)), tables_folder)
        in_mirror = self._finder(os.path.join(self._audio_dir, subfolder), search=False)
        return [in_mirror, self.for_paths_in(manifest), beside_table]


def common_folder(files: Sequence[str]) -> str:
    """Returns the absolute path of the deepest folder that all the files are below."""
    return os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
