"""Clips from a folder whose subfolders are classes."""

import os
from collections.abc import Iterator
from pathlib import Path

from tfloop.corpus.entries import Clip, describe_splits, printable, splits_named, tidy
from tfloop.data.sound import AUDIO_SUFFIXES
from tfloop.errors import InputError, listing, log

# Recordings in formats that cannot be read are listed too, to be reported and not overlooked.
_RECORDINGS = AUDIO_SUFFIXES | {".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr", ".au", ".caf"}
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def read(folder: str) -> tuple[list[Clip], list[str]]:
    """The clips under `folder`, and lines that say how it was understood."""
    names = list(recordings(folder))
    if not names:
        raise InputError(f"--audio_dir={folder} holds no WAV, FLAC, Ogg, AIFF or MP3 file.")
    splits = _split_folders(folder, names)
    depth = 1 if splits else 0
    clips, loose = [], []
    for name in names:
        parts = name.split("/")
        if len(parts) < depth + 2:
            loose.append(name)
        else:
            labels, split = (tidy(parts[depth]),), splits.get(parts[0], "train")
            clips.append(Clip(os.path.join(folder, name), printable(name), labels, split))
    if not clips:
        raise InputError(
            f"The recordings in --audio_dir={folder} are not in class folders. Put them in one "
            "subfolder per class, or give their labels with --manifest."
        )
    if loose:
        log.warning(f"Left out, as no class folder holds them: {listing(loose, 5)}.")
    return clips, describe_splits(splits)


def recordings(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths from `folder` of the recordings at any depth, without hidden ones."""
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list {folder} for --audio_dir: {error.strerror}.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in recordings(entry.path, (*above, real)))
        elif Path(entry.name).suffix.lower() in _RECORDINGS:
            yield entry.name


def _split_folders(folder: str, names: list[str]) -> dict[str, str]:
    """The split of each top folder, or nothing if the top folders are classes."""
    tops = {name.partition("/")[0] for name in names if "/" in name}
    splits = splits_named(tops)
    others = sorted(tops - set(splits))
    if not others:
        return splits
    # Beside 'dog' and 'rain', 'train' is a class, unless it and a 'test' hold class folders.
    if len(set(splits) & {name.partition("/")[0] for name in names if name.count("/") > 1}) > 1:
        raise InputError(
            f"--audio_dir={folder} holds the splits {listing(sorted(splits))}, but also "
            f"{listing(others)}. Move those into a split's folder, or out of --audio_dir."
        )
    return {}
