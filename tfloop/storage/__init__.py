"""Files by path or by URL. Any thread may call these, and none needs TensorFlow."""

from tfloop.storage.failures import Missing, Refused, guarded
from tfloop.storage.listings import entries, entry, file_versions, find, glob
from tfloop.storage.objects import create, delete, download, is_file, read, upload, write
from tfloop.storage.scratch import output, shown, staging, stand_in
from tfloop.storage.stores import Entry
from tfloop.storage.urls import absolute, checked, is_url, names_folder

__all__ = [
    "Entry",
    "Missing",
    "Refused",
    "absolute",
    "checked",
    "create",
    "delete",
    "download",
    "entries",
    "entry",
    "file_versions",
    "find",
    "glob",
    "guarded",
    "is_file",
    "is_url",
    "names_folder",
    "output",
    "read",
    "shown",
    "staging",
    "stand_in",
    "upload",
    "write",
]
