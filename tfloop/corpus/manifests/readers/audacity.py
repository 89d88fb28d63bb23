"""Audacity's label tracks: a start, an end and a text on each line, between tabs."""

import re

from tfloop.corpus.clip import Line
from tfloop.corpus.manifests.readers.annotations import AnnotationReader, annotation_kind
from tfloop.corpus.manifests.readers.reader import ManifestFile
from tfloop.corpus.manifests.table import Table, error_at

_KIND = annotation_kind("an Audacity label track")
_TIME = r"-?\d[\d.,]*(?:[eE][+-]?\d+)?"
# A spreadsheet may have put quotes around any of the cells.
_LABEL = re.compile(
    rf'\s*"?(?P<start>{_TIME})"?\s*\t\s*"?(?P<end>{_TIME})"?\s*'
    r'(?:\t(?P<quote>"?)(?P<text>[^\t]*?)(?P=quote))?\s*'
)
_FREQUENCIES_PREFIX = "\\"  # Such a line has the frequencies of the label above.


class AudacityReader(AnnotationReader):
    """Reads an Audacity label track, whose lines are a start, an end and a text between tabs."""

    program = "Audacity"
    suffixes = (".txt",)

    def recognizes(self, file: ManifestFile) -> bool:
        first_line = next(line for line in file.lines if line.strip())
        return _LABEL.fullmatch(first_line) is not None

    def read(self, file: ManifestFile) -> Table:
        table = Table(file.path, ["start", "end", "label"], _KIND)
        for number, line in enumerate(file.lines, 1):
            if not line.strip() or line.startswith(_FREQUENCIES_PREFIX):
                continue
            label = _LABEL.fullmatch(line)
            if not label:
                raise error_at(Line(file.path, number), "a label is a start, an end and a text.")
            start = label["start"].replace(",", ".")
            if start.startswith("-"):  # A label can be dragged to before the recording.
                start = "0"
            end = label["end"].replace(",", ".")
            text = label["text"] or ""
            table.add_row(number, [start, end, text.strip()])
        return table
