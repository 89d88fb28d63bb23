"""metrics.jsonl: one strict-JSON object a line, flushed as written."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfloop.storage import files

# What a record holds besides the figures of the model.
TIMINGS = (
    "ms_per_step",
    "steps_per_second",
    "examples_per_second",
    "tokens_per_second",
    "input_wait",
    "seconds",
)


def read(path: Path) -> list[dict[str, Any]]:
    """The rows of the file, less any that a crash tore."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class Writer:
    """Appends rows, after dropping those that came after the checkpoint being resumed."""

    def __init__(self, path: Path, rows: int, step: int) -> None:
        self._path = path
        kept = [row for row in read(path)[:rows] if row["step"] <= step]
        files.write_text(path, "".join(files.strict_json(row) + "\n" for row in kept))
        self._file = open(path, "ab")  # noqa: SIM115

    def write(self, record: Mapping[str, Any]) -> None:
        with files.writing(self._path):
            self._file.write(files.strict_json(record).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        with files.writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A full disk was reported by `write`.
            self._file.close()
