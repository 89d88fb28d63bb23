"""The output folder: filled whole or not at all, and never at the cost of the user's files."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from tfloop import storage
from tfloop.errors import InputError, listing

_MARK = "# Prepared by tfloop, format 1"
_STAGE = ".tfloop-partial-"
# In a bucket, it tells the shards of an upload that was cut short from the user's own.
_UPLOADING = ".tfloop-uploading"
_BESIDE = r"classes\.txt|data\.cfg|tfloop\.index"
_OURS = re.compile(rf"(train|valid|test)-\d{{5}}-of-\d{{5}}\.tfrecord|{_BESIDE}")
_IN_THE_WAY = re.compile(rf"(train|valid|test)-.*\.tfrecord|{_BESIDE}")


def check(folder: Path | str, *, overwrite: bool) -> list[str]:
    """The names of the files of an earlier `prepare` to be replaced, with data.cfg first."""
    present = _names_in(folder)
    names = sorted(name for name in present if _IN_THE_WAY.fullmatch(name))
    config, cut_short = f"{folder}/data.cfg", _UPLOADING in present and "data.cfg" not in present
    prepared = cut_short or (storage.is_file(config) and _MARK.encode() in storage.read(config))
    if foreign := [name for name in names if not (prepared and _OURS.fullmatch(name))]:
        raise InputError(
            f"--output_dir={folder} holds {listing(foreign, 5)}, which would be replaced or "
            "mistaken for the output. Move those files, or choose another folder."
        )
    if names and not (overwrite or cut_short):
        raise InputError(
            f"--output_dir={folder} already holds prepared data. Give --overwrite to replace it, "
            "or choose another folder."
        )
    return sorted(names, key=lambda name: name != "data.cfg")


def _names_in(folder: Path | str) -> list[str]:
    if storage.is_url(folder):
        return [entry.url.rpartition("/")[2] for entry in storage.entries(f"{folder}/", deep=False)]
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InputError(f"--output_dir={folder} is a file. Give a folder.")
    return os.listdir(folder) if os.path.exists(folder) else []


def staged(folder: Path | str, *, overwrite: bool) -> contextlib.AbstractContextManager[Path]:
    """A hidden folder to write in. Its files move to `folder` if the block ends well."""
    if storage.is_url(folder):
        return _staged_for_bucket(str(folder), overwrite)
    return _staged_inside(Path(folder), overwrite)


@contextlib.contextmanager
def _staged_for_bucket(url: str, overwrite: bool) -> Iterator[Path]:
    trial = f"{url}/{_STAGE}trial"  # A refusal must come before the hours of decoding.
    storage.write(trial, b"")
    storage.delete(trial)
    with storage.staging(url) as stage:
        stage.mkdir()
        yield stage
        earlier = check(url, overwrite=overwrite)
        storage.write(f"{url}/{_UPLOADING}", b"")
        for name in earlier:
            storage.delete(f"{url}/{name}")
        new = sorted(stage.iterdir(), key=lambda file: file.name == "data.cfg")
        print(f"Uploading {len(new):,} files to {url}.")
        for file in new:
            storage.upload(file, f"{url}/{file.name}")
        storage.delete(f"{url}/{_UPLOADING}")


@contextlib.contextmanager
def _staged_inside(folder: Path, overwrite: bool) -> Iterator[Path]:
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
        for name in check(folder, overwrite=overwrite):
            (folder / name).unlink()
        for file in sorted(stage.iterdir(), key=lambda file: file.name == "data.cfg"):
            file.rename(folder / file.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if new and not any(folder.iterdir()):
            folder.rmdir()


def write_config(
    folder: Path,
    classes: Sequence[str],
    task: str,
    rate: int,
    splits: Collection[str],
    more: list[str],
) -> None:
    """Writes classes.txt and data.cfg. `more` are further flags."""
    lines = [
        _MARK,
        *(f"--{s}_files=$FLAGFILE_DIR/{s}-*.tfrecord" for s in ("train", "valid") if s in splits),
        "--class_names=$FLAGFILE_DIR/classes.txt",
        f"--task={task}",
        *(f"--{key}_key={key}" for key in ("audio", "label", "id")),
        f"--sample_rate={rate}",
        *more,
    ]
    for name, content in (("classes.txt", classes), ("data.cfg", lines)):
        (folder / name).write_bytes("".join(f"{line}\n" for line in content).encode())
