"""Resolves the paths that are written in a manifest to files on the disk."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tfloop.audio_files.formats import SUFFIXES, is_recording
from tfloop.corpus import folders
from tfloop.corpus.names import printable


class Finder:
    """Resolves written paths to files, even if they were written on Windows or macOS.

    A path may differ from the file's in case, and may lack the audio suffix, if only one file fits.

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
        """Returns the file that a written path means, or else that path joined to the root."""
        name = os.path.expanduser(written.replace("\\", "/"))
        path = os.path.join(self._root, name)
        if not os.path.isfile(path):
            path = self._follow_loosely(name) or self._search_subfolders(name) or path
        normalized = os.path.normpath(path)
        if os.path.exists(path) and not os.path.exists(normalized):
            return path  # A '..' after a link does not lead where its spelling suggests.
        return normalized

    def find_recording(self, written: str) -> str | None:
        """Returns the existing recording that a written path means, or None."""
        path = self.find(written)
        if os.path.isfile(path) and is_recording(path):
            return path
        return None

    def has(self, name: str) -> bool:
        """Tells whether a file name without a folder matches a file, using cached listings."""
        return bool(self._entry_in(self._root, name) or self._search_subfolders(name))

    def _follow_loosely(self, name: str) -> str | None:
        """Resolves a path component by component, ignoring case and a missing audio suffix.

        Returns None if a component matches no entry of its folder, or several.
        """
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
        """Returns the only entry of `folder` with this name, or None.

        Case and a missing audio suffix are ignored.
        """
        if folder not in self._listings:
            try:
                names = os.listdir(folder)
            except OSError:
                names = []
            self._listings[folder] = _NameIndex(folder, names)
        return self._listings[folder].only_match(name)

    def _search_subfolders(self, name: str) -> str | None:
        """Returns the only recording of this name at any depth below the root, or None.

        It is also None if searching is turned off, or if `name` includes a folder.
        """
        if not self._search or "/" in name:
            return None
        if self._all_recordings is None:
            recordings = folders.contents(self._root).recordings
            self._all_recordings = _NameIndex(self._root, recordings)
        return self._all_recordings.only_match(name)


class _NameIndex:
    """Looks up paths below a folder by file name, ignoring case and a missing audio suffix."""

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
        """Returns the full path of the file of this name, or None if none or several match."""
        matches = self._paths_by_name.get(_loose_spelling(name), [])
        if len(matches) != 1:
            return None
        return os.path.join(self._folder, matches[0])


def _loose_spelling(name: str) -> str:
    return unicodedata.normalize("NFC", printable(name)).casefold()


class Finders:
    """Makes the `Finder`s that resolve the manifests' paths to files.

    They are cached, so manifests that look in the same folder share its listing.
    """

    def __init__(self, audio_dir: str | None) -> None:
        self._audio_dir = audio_dir
        self._finder = functools.cache(Finder)

    def root(self, manifest: str) -> str:
        """Returns the folder at which a manifest's paths start: --audio_dir, or else its own."""
        return self._audio_dir or os.path.dirname(manifest) or "."

    def for_paths_in(self, manifest: str) -> Finder:
        """Returns the `Finder` that resolves the paths that are written in a manifest."""
        return self._finder(self.root(manifest), search=bool(self._audio_dir))

    def for_annotations(self, manifest: str, tables_folder: str) -> list[Finder]:
        """Returns a `Finder` for each folder that may hold the audio that a table annotates.

        Such a table, as from Raven or Audacity, lists events in an audio file. The likeliest folder
        comes first. With --audio_dir, the order is its subfolder that mirrors the table's, then all
        of --audio_dir, then the table's own folder. Without it, only the last is used.

        Args:
            manifest: The table's path.
            tables_folder: The deepest folder that all the annotation tables are below.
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
