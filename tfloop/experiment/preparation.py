"""Recordings and labels to shards and a flagfile for `train`."""

import contextlib
import dataclasses
import shlex
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfloop import storage
from tfloop.corpus import folders, output, overview, segments, shards, splits
from tfloop.corpus.entries import Clip
from tfloop.corpus.inspection import Recording, choose_rate, report_unreadable, survey
from tfloop.corpus.manifests import label_cells, manifest
from tfloop.corpus.settings import ManifestSettings, PrepareSettings
from tfloop.errors import InputError
from tfloop.settings import options, parser
from tfloop.util.cores import available_cores


def prepare_data(**flags: Any) -> Path | str:
    """Turns recordings and their labels into TFRecords, as the prepare command does.

    Args:
        **flags: Its flags, such as `audio_dir` or `manifest`, and `output_dir`; or a `flagfile`.

    Returns:
        The path or URL of data.cfg, the flagfile that trains on the records.
    """
    settings = parser.from_keywords(PrepareSettings, flags)
    run(settings)
    return _config(settings)


def _config(settings: PrepareSettings) -> Path | str:
    if storage.is_url(settings.output_dir):
        return f"{settings.output_dir.rstrip('/')}/data.cfg"
    return Path(settings.output_dir, "data.cfg")


def run(settings: PrepareSettings) -> None:
    """Checks all that can be checked quickly, then decodes and writes."""
    _check(settings)
    given, skip = storage.checked(settings.output_dir), settings.skip_damaged
    folder = given.rstrip("/") if storage.is_url(given) else Path(given)
    output.check(folder, overwrite=settings.overwrite)
    workers = settings.workers or min(available_cores(), 16)
    clips, recordings = _gather(settings, workers)
    rate, note = choose_rate(recordings, settings.sample_rate)
    shards.check_sizes(clips, recordings, rate)
    print(note)

    with _tidy_on_termination(), output.staged(folder, overwrite=settings.overwrite) as stage:
        print(f"Writing {len(clips):,} clips from {len(recordings):,} recordings.")
        written, faults = shards.write(
            clips, recordings, stage, rate=rate, seed=settings.seed, workers=workers
        )
        report_unreadable(faults, f"{len(clips):,} clips", skip=skip)
        task, classes = overview.task_of([each.clip for each in written])
        more = ["--ignore_label=nan"] * any(v is None for c in clips for _, v in c.values)
        if any(clip.unknown for clip in clips):  # The mask has a place for each of these.
            more, classes = ["--mask_key=known"], overview.task_of(clips)[1]
        output.write_config(stage, classes, task, rate, {w.clip.split for w in written}, more)

    classes = [] if task == "regression" else classes
    print(f"\n{overview.table(written, classes)}\n")
    overview.warn(written, classes, wants_valid=settings.valid_fraction > 0)
    config = shlex.quote(str(_config(settings)))
    print(f"Prepared a {task} task in {folder}. To train on it:")
    print(f"  python -m tfloop.train --flagfile={config} --model_dir=runs/first")


def _check(settings: PrepareSettings) -> None:
    options.check(settings)
    if not settings.audio_dir and not settings.manifest:
        raise InputError(
            "Give --audio_dir, a folder with one subfolder per class, or --manifest, a CSV file "
            "with the columns path and label. See --help."
        )
    for flag, places in (
        ("audio_dir", [settings.audio_dir or ""]),
        ("manifest", settings.manifest),
    ):
        if any(map(storage.is_url, [places] if isinstance(places, str) else places)):
            raise InputError(
                f"--{flag} must be on a mounted file system. Copy the recordings there; only "
                "--output_dir may be a URL."
            )
    for field in dataclasses.fields(ManifestSettings):
        if field.name != "audio_dir" and getattr(settings, field.name) and not settings.manifest:
            raise InputError(f"--{field.name} describes a manifest, so it needs --manifest.")
    if settings.negative_seconds and not settings.negatives:
        raise InputError("--negative_seconds needs --negatives.")


def _gather(settings: PrepareSettings, workers: int) -> tuple[list[Clip], Mapping[str, Recording]]:
    """The clips to write, each in its split, and the recordings that they come from."""
    if settings.manifest:
        clips, notes = manifest.read(settings.manifest, settings, settings.negatives)
    else:
        clips, notes = folders.read(settings.audio_dir or "")
    _say(notes)
    if clips and clips[0].values and (settings.negatives or settings.negative_label):
        raise InputError("--negatives and --negative_label are for classes, not for a regression.")
    recordings = survey(clips, workers, skip=settings.skip_damaged)
    clips = [clip for clip in clips if clip.path in recordings]
    if not settings.negatives and not settings.negative_label:
        overview.warn_of_odd_rows(clips)
    clips, notes = segments.cut(clips, recordings, settings)
    _say(notes)
    label_cells.warn_of_lookalikes(overview.task_of(clips)[1])
    if settings.valid_fraction and not any(clip.split == "valid" for clip in clips):
        before = sum(clip.split == "train" for clip in clips)
        clips = splits.carve(clips, recordings, settings.valid_fraction, settings.seed)
        carved = sum(clip.split == "valid" for clip in clips)
        how = ", in whole groups" if any(clip.group for clip in clips) else ""
        print(f"Validation: {carved:,} of {before:,} training clips set aside{how}.")
    return clips, recordings


def _say(lines: list[str]) -> None:
    for line in lines:
        print(line)


@contextlib.contextmanager
def _tidy_on_termination() -> Iterator[None]:
    """Treats SIGTERM like Ctrl-C, so that no half-written shards are left."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
