"""The index that `prepare` leaves beside its shards, so that no machine has to scan them."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfloop import storage
from tfloop.data import cache
from tfloop.data.index import columns, record_columns
from tfloop.data.index.columns import Columns
from tfloop.data.records import keys
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import InputError
from tfloop.storage import files
from tfloop.util.memory_file import memory_file

NAME = "tfloop.index"
SCHEMA = Schema("waveform", keys.AUDIO, "encoded", label_key=keys.LABEL, id_key=keys.ID)
_SHARD = re.compile(r"(train|valid|test)-\d{5}-of-\d{5}\.tfrecord")


def is_shard(path: str) -> bool:
    return bool(_SHARD.fullmatch(os.path.basename(path)))


def write(folder: Path, stamps: Sequence[tuple], noted: Columns) -> None:
    """`noted` is what a scan of those files with `SCHEMA` gave."""
    shards = [[os.path.basename(path), size] for path, size, *_ in stamps]
    files.write_archive(folder / NAME, {"version": cache.VERSION, "shards": shards}, noted)


def read(stamps: Sequence[tuple], settings: ReadSettings, schema: Schema | None) -> Columns | None:
    """The notes of some shards of one folder, if its index has them as they are wanted."""
    wanted = dataclasses.replace(schema or SCHEMA, sample_rate=None, stored_rate=None)
    if wanted not in (SCHEMA, dataclasses.replace(SCHEMA, label_key=None)):
        return None
    if settings.skip_damaged:  # Only a scan finds damage beforehand.
        return None
    try:
        path = f"{os.path.dirname(stamps[0][0])}/{NAME}"
        with memory_file(storage.read(path)) as file:
            header, noted = files.read_archive(Path(f"/dev/fd/{file.fileno()}"))
    except (InputError, files.Damaged):
        return None
    if header.get("version") != cache.VERSION:
        return None
    numbers = {(name, size): number for number, (name, size) in enumerate(header["shards"])}
    chosen = np.array([numbers.get((os.path.basename(s[0]), s[1]), -1) for s in stamps])
    if chosen.min() < 0 or noted["size"].max() > settings.max_record_mb << 20:
        return None
    starts, stops = (np.searchsorted(noted["file"], chosen, side) for side in ("left", "right"))
    noted = columns.taken(noted, columns.ranges(starts, stops - starts))
    noted["file"] = np.repeat(np.arange(len(chosen), dtype=np.int32), stops - starts)
    if schema is None:
        return {name: noted[name] for name in ("file", "offset", "size", "checksum")}
    return noted if schema.label_key else record_columns.without_labels(noted)
