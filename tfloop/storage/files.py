"""Local files under one name: the whole writes of `atomic`, and the stored files of `formats`."""

from tfloop.storage.atomic import PARTIAL, replacing, write_text, writing
from tfloop.storage.formats import (
    FORMAT,
    Archive,
    Damaged,
    begin_array,
    is_whole,
    read_archive,
    read_json,
    strict_json,
    write_archive,
    write_json,
)

__all__ = [
    "FORMAT",
    "PARTIAL",
    "Archive",
    "Damaged",
    "begin_array",
    "is_whole",
    "read_archive",
    "read_json",
    "replacing",
    "strict_json",
    "write_archive",
    "write_json",
    "write_text",
    "writing",
]
