"""The files that --manifest names, each read in its own layout."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence

from tfloop.corpus import folders
from tfloop.corpus.entries import Line, splits_named
from tfloop.corpus.manifests import columns
from tfloop.corpus.manifests.file_finder import Finder
from tfloop.corpus.manifests.readers import annotations, audioset, delimited, json_lines
from tfloop.corpus.manifests.table import Table
from tfloop.corpus.settings import ManifestSettings
from tfloop.data import paths
from tfloop.errors import InputError, listing, log
from tfloop.storage.text import read_text

_SURELY_TABLES = (".csv", ".tsv", ".jsonl")
_TABLES = (*_SURELY_TABLES, ".txt", ".json")


class Finders:
    """Where the recordings of each manifest are looked for."""

    def __init__(self, audio_dir: str | None) -> None:
        self._given, self._of = audio_dir, functools.cache(Finder)

    def root(self, manifest: str) -> str:
        return self._given or os.path.dirname(manifest) or "."

    def usual(self, manifest: str) -> Finder:
        return self._of(self.root(manifest), search=bool(self._given))

    def beside(self, manifest: str) -> Finder:
        return self._of(os.path.dirname(manifest) or ".", search=False)

    def below(self, folder: str) -> Finder:
        """In the folder of that name in --audio_dir."""
        return self._of(os.path.join(self._given or ".", folder), search=False)


def read(patterns: str | Sequence[str], source: ManifestSettings, finders: Finders) -> list[Table]:
    in_folders: list[str] = []

    def choose(names: Sequence[str]) -> list[str]:
        found = [n for n in names if n.lower().endswith(_TABLES) and "__MACOSX" not in n]
        in_folders.extend(found)
        return found

    files = paths.expand(patterns, "--manifest", choose)
    texts = {file: _lines(file) for file in files}
    paths_in = columns.path_names(source)
    events = {f: own for f in files if (own := annotations.read(f, texts[f], paths_in))}
    if any(table.rows or table.layout == annotations.RAVEN for table in events.values()):
        if rest := [file for file in in_folders if file not in events]:
            log.warning(f"Not read, as they are neither Raven's nor Audacity's: {listing(rest)}.")
        if plain := [file for file in files if file not in events and file not in rest]:
            raise InputError(f"The manifests must be of one kind, but {plain[0]} is a plain table.")
        return _linked(list(events.values()), source, finders)
    tables, others = list[Table](), list[Table]()
    for file in files:
        try:
            table = _table(file, texts[file], source, finders)
            listed = file not in in_folders or columns.has_paths(table, source)
            (tables if listed else others).append(table)
        except InputError:  # Beside tables, a text file may be a README or a licence.
            if file not in in_folders or file.lower().endswith(_SURELY_TABLES) or len(files) == 1:
                raise
    if tables and (unread := [f for f in files if f not in {table.path for table in tables}]):
        log.warning(f"Not read, as they are no tables of recordings: {listing(unread)}.")
    return delimited.alike(tables or others or [_table(files[0], texts[files[0]], source, finders)])


def _lines(path: str) -> list[str]:
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise InputError(f"The manifest {path} is a workbook. Save its sheet as CSV.")
    return read_text(path, "manifest").split("\n")


def _table(path: str, lines: list[str], source: ManifestSettings, finders: Finders) -> Table:
    if not any(line.strip() for line in lines):
        raise InputError(f"The manifest {path} is empty.")
    table = json_lines.read(path, lines) or audioset.read(path, lines, finders.usual(path))
    numbered = (source.path_column or "").isdigit()
    table = table or delimited.read(path, lines, columns.known_names(source), numbered)
    if not table.rows:
        raise InputError(f"The manifest {path} has no rows below its header.")
    return table


def _linked(tables: list[Table], source: ManifestSettings, finders: Finders) -> list[Table]:
    """The tables, each with its recordings. An empty one says that nothing happens in its own."""
    top, lost, linked = _top([table.path for table in tables]), list[Table](), list[Table]()
    model = max(tables, key=lambda table: (bool(table.rows), table.layout == annotations.RAVEN))
    for table in tables:
        folder = os.path.relpath(os.path.dirname(os.path.abspath(table.path)), top)
        places = [finders.beside(table.path)]
        if source.audio_dir:
            places = [finders.below(folder), finders.usual(table.path), *places]
        if not table.rows:
            header = [name for name in model.header if name != annotations.RECORDING]
            table = dataclasses.replace(model, path=table.path, header=header, rows=[])
        named = annotations.link(table, places, bool(source.start_column))
        if not table.rows:
            table.rows.append((Line(table.path, 1), [""] * (len(table.header) - 1) + [named or ""]))
        if len(tables) == 1 and not any(table.column(-1)):  # Audacity calls it 'Labels 1.txt'.
            root = finders.root(table.path)
            if len(only := list(folders.recordings(root))) == 1:
                for _, cells in table.rows:
                    cells[-1] = os.path.abspath(os.path.join(root, only[0]))
        (linked if all(table.column(-1)) else lost).append(table)
    if lost:
        raise InputError(
            f"No recording, or more than one, has the name of {listing([t.path for t in lost])}. "
            "Name each table after its recording, as a.txt or a.Table.1.selections.txt for a.wav, "
            "and put it beside that, or give the recordings' folder as --audio_dir."
        )
    if len(tables) > 1:
        root, used = source.audio_dir or top, {cell for t in linked for cell in t.column(-1)}
        names = folders.recordings(root)
        if rest := [n for n in names if os.path.abspath(os.path.join(root, n)) not in used]:
            log.warning(f"Left out {len(rest):,} recording(s) with no table: {listing(rest, 5)}.")
    return linked


def _top(files: Sequence[str]) -> str:
    return os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])


def splits_by_name(tables: Sequence[Table]) -> dict[str, str]:
    """For each of several files, the word in its name or folders that names a split, or ""."""
    top, found = _top([table.path for table in tables]), {}
    for table in tables:
        name = os.path.relpath(table.path, top)
        if table.layout in annotations.LAYOUTS:  # It bears its recording's name.
            words = os.path.dirname(name).split(os.sep)
        else:
            words = re.findall(r"[a-z]+", os.path.splitext(name)[0].lower())
        found[table.path] = next((word for word in reversed(words) if splits_named([word])), "")
    return found if len(set(found.values())) > 1 else {}
