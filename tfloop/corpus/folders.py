"""Clips from a folder whose subfolders are classes."""

import os
from collections.abc import Iterator

from tfloop.corpus.entries import Clip, describe_splits, printable, splits_named, tidy
from tfloop.decoding import formats
from tfloop.errors import InputError, listing, log

_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def read(folder: str) -> tuple[list[Clip], list[str]]:
    """The clips under `folder`, and lines that say how it was understood."""
    others: list[str] = []
    names = list(recordings(folder, others))
    others = [printable(os.path.relpath(path, folder)) for path in others]
    formats.warn_of_others(others)
    if not names:
        raise InputError(f"--audio_dir={folder} holds no audio or video file in a known format.")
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
            "subfolder per class, or give a table of labels, or a folder of them, as --manifest."
        )
    if loose:
        log.warning(f"Left out, as no class folder holds them: {listing(loose, 5)}.")
    folders = {tidy(parts[depth]) for name in others if len(parts := name.split("/")) > depth + 1}
    if empty := sorted(folders - {clip.labels[0] for clip in clips}):
        log.warning(f"These folders hold no recording, so they are no classes: {listing(empty)}.")
    passed = [f"Passed over {len(others):,} file(s) that are no recordings."] * bool(others)
    return clips, [*describe_splits(splits), *passed]


def recordings(
    folder: str, others: list[str] | None = None, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """The paths from `folder` of the recordings at any depth, without hidden ones.

    `others` receives the files that were passed over.
    """
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list {folder} for --audio_dir: {error.strerror}.") from error
    for entry in entries:
        hidden = entry.name.startswith(".")
        if entry.name in _CLUTTER or entry.name.startswith("._"):
            continue
        if entry.is_dir():
            inside = () if hidden else recordings(entry.path, others, (*above, real))
            yield from (f"{entry.name}/{name}" for name in inside)
        elif not hidden and formats.is_recording(entry.path):
            yield entry.name
        elif others is not None and (not hidden or formats.named_as_audio(entry.name)):
            others.append(entry.path)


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
