"""Puts bytes into a file with a descriptor, for libraries that read nothing else quickly."""

import os
import tempfile
from typing import IO


def memory_file(data: bytes | memoryview) -> IO[bytes]:
    """Returns a nameless file that holds `data`, open at its start. Closing it deletes it.

    It lies in memory where the system allows, and otherwise in the temporary folder.
    """
    file: IO[bytes]
    if hasattr(os, "memfd_create"):
        file = open(os.memfd_create("tfloop"), "r+b", buffering=0)  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    unwritten = memoryview(data)
    while unwritten:  # An unbuffered write may take only a part.
        written = file.write(unwritten)
        unwritten = unwritten[written:]
    file.seek(0)
    return file
