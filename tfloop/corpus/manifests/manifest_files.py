"""Reads the files that --manifest names into tables, each with the reader for its kind."""

from collections.abc import Sequence

from tfloop.corpus.manifests import annotation_files, columns, readers
from tfloop.corpus.manifests.file_finder import Finders
from tfloop.corpus.manifests.readers.reader import ManifestFile
from tfloop.corpus.manifests.table import Table
from tfloop.corpus.settings import ManifestSettings
from tfloop.data import paths
from tfloop.errors import InputError, listing, log

# In a folder of tables, such a file may be just a README or a licence.
_DOCUMENT_SUFFIXES = (".txt", ".json")


def read(
    patterns: str | Sequence[str], settings: ManifestSettings, finders: Finders
) -> list[Table]:
    """Returns a table, with at least one row, for each manifest that the patterns name."""
    files = _list_files(patterns, settings, finders)
    tables = annotation_files.read(files, settings, finders)
    if tables:
        return tables

    tables = _read_lists_of_recordings(files, settings)
    file_of_path = {file.path: file for file in files}
    used_readers = {readers.reader_for(file_of_path[table.path]) for table in tables}
    if len(used_readers) == 1:  # Tables of several kinds are refused when they are joined.
        used_readers.pop().reconcile(tables)
    return tables


def _list_files(
    patterns: str | Sequence[str], settings: ManifestSettings, finders: Finders
) -> list[ManifestFile]:
    """Expands --manifest's files, folders and globs. In a folder, only table suffixes count."""
    suffixes = readers.suffixes()
    in_folders: set[str] = set()

    def choose_in_folder(names: Sequence[str]) -> list[str]:
        chosen = [name for name in names if name.lower().endswith(suffixes)]
        chosen = [name for name in chosen if "__MACOSX" not in name]
        in_folders.update(chosen)
        return chosen

    files = []
    for path in paths.expand(patterns, "--manifest", choose_in_folder):
        finder = finders.for_paths_in(path)
        files.append(ManifestFile(path, settings, finder, came_with_folder=path in in_folders))
    return files


def _read_lists_of_recordings(
    files: Sequence[ManifestFile], settings: ManifestSettings
) -> list[Table]:
    """Reads tables that have a column of paths, and passes over the other files of a folder."""
    tables = []
    without_paths = []
    for file in files:
        try:
            table = _read_table(file)
        except InputError:
            may_be_document = file.path.lower().endswith(_DOCUMENT_SUFFIXES)
            if file.came_with_folder and may_be_document and len(files) > 1:
                continue
            raise
        if file.came_with_folder and not columns.has_paths(table, settings):
            without_paths.append(table)
        else:
            tables.append(table)

    if not tables:
        # No table has paths. Returning them anyway leads to the error that says what is missing.
        return without_paths or [_read_table(files[0])]
    read_paths = {table.path for table in tables}
    unread = [file.path for file in files if file.path not in read_paths]
    if unread:
        log.warning(f"Not read, as they are no tables of recordings: {listing(unread)}.")
    return tables


def _read_table(file: ManifestFile) -> Table:
    if file.is_blank:
        raise InputError(f"The manifest {file.path} is empty.")
    table = readers.reader_for(file).read(file)
    if not table.rows:
        raise InputError(f"The manifest {file.path} has no rows below its header.")
    return table
