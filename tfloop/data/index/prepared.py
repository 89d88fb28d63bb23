"""The index that `prepare` leaves beside its shards, so that no machine has to scan them."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfloop import storage
from tfloop.data import cache
from tfloop.data.index import label_columns
from tfloop.data.index.columns import PLACE_COLUMNS, Columns, take
from tfloop.data.records import keys, ragged
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import InputError
from tfloop.storage import FileVersion, stored_files
from tfloop.util.memory_file import memory_file

NAME = "tfloop.index"
SCHEMA = Schema("waveform", keys.AUDIO, "encoded", label_key=keys.LABEL, id_key=keys.ID)
_SCHEMA_WITHOUT_LABELS = dataclasses.replace(SCHEMA, label_key=None)
_SHARD_NAME = re.compile(r"(train|valid|test)-\d{5}-of-\d{5}\.tfrecord")


def is_shard(path: str) -> bool:
    """Tells whether a file is named as `prepare` names its shards."""
    return bool(_SHARD_NAME.fullmatch(os.path.basename(path)))


def write(folder: Path, versions: Sequence[FileVersion], columns: Columns) -> None:
    """Writes the index of a folder's shards. `columns` are from a scan of them with `SCHEMA`."""
    shards = [_name_and_size(version) for version in versions]
    stored_files.write_archive(folder / NAME, {"version": cache.VERSION, "shards": shards}, columns)


def read(
    versions: Sequence[FileVersion], settings: ReadSettings, schema: Schema | None
) -> Columns | None:
    """Returns the columns of some shards of one folder, from the index that lies beside them.

    It returns None if there is no such index, or if a scan might give other columns.
    """
    if schema and schema.without_resampling() not in (SCHEMA, _SCHEMA_WITHOUT_LABELS):
        return None
    if settings.skip_damaged:  # Only a scan finds damage beforehand.
        return None
    path = f"{os.path.dirname(versions[0].path)}/{NAME}"
    try:
        with memory_file(storage.read(path)) as file:
            header, columns = stored_files.read_archive(Path(f"/dev/fd/{file.fileno()}"))
    except (InputError, stored_files.Damaged):
        return None
    if header.get("version") != cache.VERSION:
        return None
    shard_numbers = {tuple(shard): number for number, shard in enumerate(header["shards"])}
    wanted = [shard_numbers.get(_name_and_size(version)) for version in versions]
    if None in wanted or columns["size"].max() > settings.max_record_mb << 20:
        return None

    columns = _of_shards(columns, np.array(wanted))
    if schema is None:
        return {name: columns[name] for name in PLACE_COLUMNS}
    if not schema.label_key:
        return label_columns.without_labels(columns)
    return columns


def _name_and_size(version: FileVersion) -> tuple[str, int]:
    """Returns a shard's file name and size, which identify it even after its folder is copied."""
    return os.path.basename(version.path), version.size


def _of_shards(columns: Columns, shards: np.ndarray) -> Columns:
    """Returns the columns of these shards' records, with the files numbered anew from 0."""
    first_records = np.searchsorted(columns["file"], shards, "left")
    record_counts = np.searchsorted(columns["file"], shards, "right") - first_records
    columns = take(columns, ragged.ranges(first_records, record_counts))
    columns["file"] = np.repeat(np.arange(len(shards), dtype=np.int32), record_counts)
    return columns
