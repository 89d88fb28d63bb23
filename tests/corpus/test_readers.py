"""A new kind of table takes one reader, and nothing else has to know of it."""

import contextlib
import sqlite3

import pytest

from tfloop import InputError
from tfloop.corpus.manifests import manifest, readers
from tfloop.corpus.manifests.readers.annotations import AnnotationReader, annotation_kind
from tfloop.corpus.manifests.readers.reader import Reader
from tfloop.corpus.manifests.table import Table, TableKind
from tfloop.corpus.settings import ManifestSettings


class SqliteReader(Reader):
    """Reads the table `clips` of an SQLite database."""

    suffixes = (".sqlite",)

    def recognizes(self, file):
        return file.path.lower().endswith(self.suffixes)

    def read(self, file):
        with contextlib.closing(sqlite3.connect(file.path)) as database:
            cursor = database.execute("SELECT * FROM clips")
            header = [column[0] for column in cursor.description]
            table = Table(file.path, header, TableKind("an SQLite database"))
            for number, values in enumerate(cursor, 1):
                table.add_row(number, ["" if value is None else str(value) for value in values])
        return table


class LabReader(AnnotationReader):
    """Reads WaveSurfer's files, with a start, an end and a label on each line."""

    program = "WaveSurfer"
    suffixes = (".lab",)

    def recognizes(self, file):
        return file.path.endswith(self.suffixes)

    def read(self, file):
        table = Table(file.path, ["start", "end", "label"], annotation_kind("a WaveSurfer file"))
        for number, line in enumerate(file.lines, 1):
            if line:
                table.add_row(number, line.split())
        return table


@pytest.fixture(autouse=True)
def with_new_readers(monkeypatch):
    monkeypatch.setattr(readers, "READERS", [SqliteReader(), LabReader(), *readers.READERS])


def write_database(path, *rows):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE clips (file, tags, start, end)")
        database.executemany("INSERT INTO clips VALUES (?, ?, ?, ?)", rows)


def test_a_binary_kind_gets_all_that_a_csv_file_gets(tmp_path):
    write_database(tmp_path / "train.sqlite", ("a.wav", "dog;cat", 0.5, 2))
    write_database(tmp_path / "dev.sqlite", ("b.wav", "dog", None, None))
    clips, notes = manifest.read(str(tmp_path), ManifestSettings())
    assert [(clip.id, clip.labels, clip.split) for clip in clips] == [
        ("b.wav", ("dog",), "valid"),
        ("a.wav@0.5-2", ("cat", "dog"), "train"),
    ]
    assert notes[0] == "Manifest: 2 files, each an SQLite database."

    write_database(tmp_path / "test.sqlite", ("c.wav", "dog", 0, 1), ("c.wav", "dog", 3, 2))
    with pytest.raises(InputError, match=r"test\.sqlite, line 2: the end, 2, must be later"):
        manifest.read(str(tmp_path), ManifestSettings())


def test_a_binary_file_that_no_reader_knows_is_refused(tmp_path):
    write_database(tmp_path / "labels.db", ("a.wav", "dog", 0, 1))
    with pytest.raises(InputError, match="is not text"):
        manifest.read(str(tmp_path / "labels.db"), ManifestSettings())


def test_a_new_kind_of_annotations_finds_its_recordings(tmp_path):
    for name, text in {"a.lab": "0.5 1 owl\n2 2 point\n", "b.lab": ""}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).with_suffix(".wav").touch()
    clips, _ = manifest.read(str(tmp_path), ManifestSettings(), negatives=True)
    assert [(clip.id, clip.labels) for clip in clips] == [("a.wav@0.5-1", ("owl",)), ("b.wav", ())]
