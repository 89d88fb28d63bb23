"""Files that are whole or absent, and archives of arrays that unpickle nothing."""

import contextlib
import json
import math
import os
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfloop.errors import InputError, RunError
from tfloop.storage import shown

FORMAT = 3
PARTIAL = ".partial"
_HEADER = "header.json"


class Damaged(Exception):
    """An archive is cut short or fails its checksums."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        name = shown(path)
        if name != str(path):
            name = f"the copy of {name} in {tempfile.gettempdir()} (TMPDIR)"
        raise RunError(
            f"Cannot write {name}: {error.strerror or error}. What was saved before is whole; "
            "make room or mend the permissions, and run the same command again."
        ) from error


@contextlib.contextmanager
def replacing(path: Path, *, keep_existing: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    # Not the process id, which repeats across the nodes that share a folder.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not (keep_existing and path.exists()):
                os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, strict_json({"format": FORMAT, **content}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _known_format(json.loads(path.read_bytes()), path)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {shown(path)}: {cause}.") from error


def strict_json(content: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON that any parser reads: a figure that is not finite becomes null."""
    return json.dumps(
        {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in content.items()
        },
        indent=indent,
    )


def write_archive(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """An .npz file that also holds a JSON header."""
    text = json.dumps({"format": FORMAT, **header})
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def begin_array(file: IO[bytes], shape: tuple[int, ...], dtype: Any) -> None:
    """Writes the header of an .npy file, whose rows can then follow a few at a time."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (*map(int, shape),)}
    np.lib.format.write_array_header_1_0(file, header)


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            header = _known_format(json.loads(archive.read(_HEADER)), path)
            arrays = {}
            for name in archive.namelist():
                if name != _HEADER:
                    with archive.open(name) as member:
                        arrays[name[:-4]] = np.lib.format.read_array(member, allow_pickle=False)
                        member.read()  # The checksum is tested at the member's end.
            return header, arrays
    except InputError:
        raise
    except Exception as error:  # Damage shows as nearly any error of zipfile, json or NumPy.
        raise Damaged(f"{shown(path)} is damaged ({error})") from error


def is_whole(path: Path) -> bool:
    """Whether an archive is there and passes its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None and _HEADER in archive.namelist()
    except Exception:  # As in `read_archive`.
        return False


def _known_format(content: dict[str, Any], path: Path) -> dict[str, Any]:
    version = content.pop("format", FORMAT)
    if version > FORMAT:
        raise InputError(
            f"{shown(path)} has format {version}, from a newer tfloop. Upgrade tfloop."
        )
    return content
