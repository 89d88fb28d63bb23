"""What a reader of one kind of table must do, and the file that it is given."""

import abc
import dataclasses
import functools
from collections.abc import Sequence

from tfloop.corpus.manifests.file_finder import Finder
from tfloop.corpus.manifests.table import Table
from tfloop.corpus.settings import ManifestSettings
from tfloop.errors import InputError
from tfloop.storage.text import read_text

_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


@dataclasses.dataclass
class ManifestFile:
    """A file that --manifest names. A reader of text uses `lines`, and any other opens `path`.

    Attributes:
        path: Where the file is, on a mounted file system.
        settings: The user's flags.
        finder: Resolves the paths in the file's rows to audio files.
        came_with_folder: Whether the user named only its folder, so that it might not be a table.
        reader: The reader that has recognized it, once `readers.reader_for` has looked for one.
    """

    path: str
    settings: ManifestSettings
    finder: Finder
    came_with_folder: bool = False
    reader: "Reader | None" = None

    @functools.cached_property
    def lines(self) -> list[str]:
        """The file's lines, without their ends. Raises an InputError if it is not text."""
        if self.path.lower().endswith(_WORKBOOK_SUFFIXES):
            raise InputError(f"The manifest {self.path} is a workbook. Save its sheet as CSV.")
        return read_text(self.path, "manifest").split("\n")

    @functools.cached_property
    def is_blank(self) -> bool:
        """Whether the file holds nothing but white space. No reader is asked about such a file."""
        try:
            return not any(line.strip() for line in self.lines)
        except InputError:  # It is not text. If no reader knows it, `lines` raises this again.
            return False


class Reader(abc.ABC):
    """Reads one kind of file into a `Table`, whose `kind` says how its rows are to be understood.

    Attributes:
        suffixes: The suffixes, in lower case, by which its files are picked from a folder.
    """

    suffixes: tuple[str, ...] = ()

    @abc.abstractmethod
    def recognizes(self, file: ManifestFile) -> bool:
        """Tells whether a file is of this kind, going by its name or its beginning."""

    @abc.abstractmethod
    def read(self, file: ManifestFile) -> Table:
        """Reads a file that it has recognized, or raises an InputError that names the fault."""

    def reconcile(self, tables: Sequence[Table]) -> None:  # noqa: B027
        """Edits this reader's tables in place so that they can be joined. Most need no edit."""
