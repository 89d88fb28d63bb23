"""The output folder: filled whole or not at all, and never at the cost of the user's files."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from tfloop.errors import InputError, listing

_MARK = "# Prepared by tfloop, format 1"
_STAGE = ".tfloop-partial-"
_OURS = re.compile(r"(train|valid|test)-\d{5}-of-\d{5}\.tfrecord|classes\.txt|data\.cfg")
_IN_THE_WAY = re.compile(r"(train|valid|test)-.*\.tfrecord|classes\.txt|data\.cfg")


def check(folder: Path, *, overwrite: bool) -> list[Path]:
    """The files of an earlier `prepare` that are to be replaced, with data.cfg first."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"--output_dir={folder} is a file. Give a folder.")
    names = sorted(name for name in os.listdir(folder) if _IN_THE_WAY.fullmatch(name))
    config = folder / "data.cfg"
    prepared = config.is_file() and _MARK.encode() in config.read_bytes()
    if foreign := [name for name in names if not (prepared and _OURS.fullmatch(name))]:
        raise InputError(
            f"--output_dir={folder} holds {listing(foreign, 5)}, which would be replaced or "
            "mistaken for the output. Move those files, or choose another folder."
        )
    if names and not overwrite:
        raise InputError(
            f"--output_dir={folder} already holds prepared data. Give --overwrite to replace it, "
            "or choose another folder."
        )
    return [folder / name for name in sorted(names, key=lambda name: name != "data.cfg")]


@contextlib.contextmanager
def staged(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to write in. Its files move to `folder` if the block ends well."""
    new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{_STAGE}*"):  # Left by a run that was killed.
            shutil.rmtree(stale)
        stage = Path(tempfile.mkdtemp(prefix=_STAGE, dir=folder))
    except OSError as error:
        raise InputError(f"Cannot write to --output_dir={folder}: {error.strerror}.") from error
    try:
        yield stage
        # data.cfg goes first and comes last, so it never stands beside a part of the shards.
        for old in check(folder, overwrite=overwrite):
            old.unlink()
        for file in sorted(stage.iterdir(), key=lambda file: file.name == "data.cfg"):
            file.rename(folder / file.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if new and not any(folder.iterdir()):
            folder.rmdir()


def write_config(
    folder: Path, classes: Sequence[str], task: str, rate: int, splits: Collection[str]
) -> None:
    """Writes classes.txt and data.cfg."""
    lines = [
        _MARK,
        *(f"--{s}_files=$FLAGFILE_DIR/{s}-*.tfrecord" for s in ("train", "valid") if s in splits),
        "--class_names=$FLAGFILE_DIR/classes.txt",
        f"--task={task}",
        *(f"--{key}_key={key}" for key in ("audio", "label", "id")),
        f"--sample_rate={rate}",
    ]
    for name, content in (("classes.txt", classes), ("data.cfg", lines)):
        (folder / name).write_bytes("".join(f"{line}\n" for line in content).encode())
