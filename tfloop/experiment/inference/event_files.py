"""`predict --events`: where each recording's table goes."""

import itertools
import sys
from collections.abc import Sequence

import numpy as np

from tfloop import storage
from tfloop.analysis import events
from tfloop.errors import InputError, listing
from tfloop.experiment.inference.results import Predictions
from tfloop.storage import files


def targets(recordings: Sequence[str], kind: str, output: str | None) -> dict[str, str]:
    """The table of each recording; "-" is stdout."""
    one_file = output == "-" or (output or "").lower().endswith((".txt", ".tsv"))
    if not output or (one_file and len(recordings) > 1):
        raise InputError("--events writes a table for each recording. Give --output a folder.")
    names = events.file_names(recordings, kind)
    found = [output] if one_file else [f"{output.rstrip('/')}/{name}" for name in names]
    if there := [path for path in found if path != "-" and storage.is_file(path)]:
        raise InputError(
            f"--events replaces no table, as it may hold corrections: {listing(there, 3)}. Delete "
            "them, or give another --output."
        )
    return dict(zip(recordings, found))


def write(
    windows: Predictions, thresholds: np.ndarray, kind: str, rate: int, tables: dict[str, str]
) -> None:
    assert windows.spans is not None
    rows, total = zip(windows.ids, zip(windows.spans, windows.each_row())), 0
    for recording, own in itertools.groupby(rows, lambda row: row[0]):
        found = events.find((window for _, window in own), thresholds)
        text, total = (
            events.render(found, kind, recording, windows.class_names, rate),
            total + len(found),
        )
        if tables[recording] == "-":
            sys.stdout.write(text)
            continue
        with storage.output(tables[recording]) as path, files.replacing(path) as file:
            file.write(text.encode("utf-8", "surrogateescape"))
    print(f"Found {total:,} event(s) in {len(set(windows.ids)):,} recording(s).", file=sys.stderr)
