"""Files by path or by URL. Any thread may call these, and none needs TensorFlow."""

from tfloop.storage.failures import Missing, Refused
from tfloop.storage.listings import entries, find, glob, stamps
from tfloop.storage.objects import create, delete, download, is_file, read, upload, write
from tfloop.storage.stores import Entry
from tfloop.storage.urls import absolute, is_url

__all__ = [
    "Entry",
    "Missing",
    "Refused",
    "absolute",
    "create",
    "delete",
    "download",
    "entries",
    "find",
    "glob",
    "is_file",
    "is_url",
    "read",
    "stamps",
    "upload",
    "write",
]
