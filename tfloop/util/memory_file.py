"""Bytes as a file with a descriptor, for libraries that read nothing else quickly."""

import os
import tempfile
from typing import IO


def memory_file(data: bytes | memoryview) -> IO[bytes]:
    """Open at its start. It is gone once it is closed."""
    if hasattr(os, "memfd_create"):
        file: IO[bytes] = open(os.memfd_create("tfloop"), "r+b", 0)  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    file.seek(0)
    return file
