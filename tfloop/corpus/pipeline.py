"""The stages of `prepare` in their order: list, inspect, cut, split, write and summarize."""

import contextlib
import shlex
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tfloop import storage
from tfloop.corpus import (
    folders,
    inspection,
    output,
    pieces,
    segments,
    shards,
    summary,
    validation_split,
)
from tfloop.corpus.clip import Clip
from tfloop.corpus.inspection import Recording
from tfloop.corpus.manifests import manifest
from tfloop.corpus.settings import PrepareSettings
from tfloop.corpus.shards import WrittenClip
from tfloop.data.metadata import prepared_set
from tfloop.data.records import keys
from tfloop.data.split_names import TRAIN, VALID
from tfloop.errors import InputError
from tfloop.util import console
from tfloop.util.cores import available_cores

_MOST_DEFAULT_WORKERS = 16


def prepare(settings: PrepareSettings) -> None:
    """Writes the shards and their flagfile. All that can be checked quickly is checked first."""
    folder = _output_folder(settings.output_dir)
    output.check(folder, overwrite=settings.overwrite)
    workers = settings.workers or min(available_cores(), _MOST_DEFAULT_WORKERS)

    clips = _list_clips(settings)
    recordings = inspection.survey(clips, workers, skip=settings.skip_damaged)
    clips = [clip for clip in clips if clip.path in recordings]
    clips = _cut(clips, recordings, settings)
    clips = _ensure_validation(clips, recordings, settings)
    rate, rate_note = inspection.choose_rate(recordings, settings.sample_rate)
    shards.check_sizes(clips, recordings, rate)
    console.say(rate_note)

    with _sigterm_as_interrupt(), output.staged(folder, overwrite=settings.overwrite) as stage:
        console.say(f"Writing {len(clips):,} clips from {len(recordings):,} recordings.")
        written, faults = shards.write(
            clips, recordings, stage, rate=rate, seed=settings.seed, workers=workers
        )
        inspection.report_unreadable(faults, f"{len(clips):,} clips", skip=settings.skip_damaged)
        task = _write_config(stage, clips, written, rate)
    _print_summary(written, task, folder, settings)


def config_path(output_dir: str) -> Path | str:
    """Returns the path or URL of the flagfile that `prepare` writes to a folder."""
    if storage.is_url(output_dir):
        return f"{output_dir.rstrip('/')}/{output.CONFIG_FILE}"
    return Path(output_dir, output.CONFIG_FILE)


def _output_folder(output_dir: str) -> Path | str:
    """Returns a local folder as a Path, and a URL as text without a final slash."""
    location = storage.checked(output_dir)
    if storage.is_url(location):
        return location.rstrip("/")
    return Path(location)


def _list_clips(settings: PrepareSettings) -> list[Clip]:
    """Returns the clips of the manifests or the class folders, and prints how they were read."""
    if settings.manifest:
        clips, notes = manifest.read(
            settings.manifest, settings, negatives=settings.negatives, detection=settings.detection
        )
    else:
        clips, notes = folders.read(settings.audio_dir or "", settings.encoding)
    _say_notes(notes)
    if settings.wants_negatives and clips and clips[0].targets:
        raise InputError("--negatives and --negative_label are for classes, not for a regression.")
    if settings.detection and clips and clips[0].targets:
        raise InputError("--detection is for classes. If these numbers name some: --noregression.")
    return clips


def _cut(
    clips: list[Clip], recordings: Mapping[str, Recording], settings: PrepareSettings
) -> list[Clip]:
    """Returns the clips with their final spans and labels, and warns of likely wrong labels."""
    if settings.detection:
        clips = pieces.cut(clips, recordings)
    else:
        if not settings.wants_negatives and not settings.soft_labels:
            summary.warn_of_odd_rows(clips)
        clips, notes = segments.cut(clips, recordings, settings)
        _say_notes(notes)
    summary.warn_of_lookalikes(summary.task_of(clips).classes)
    return clips


def _ensure_validation(
    clips: list[Clip], recordings: Mapping[str, Recording], settings: PrepareSettings
) -> list[Clip]:
    """Sets training clips aside for validation, unless the input has some or none are wanted."""
    if not settings.wants_validation or any(clip.split == VALID for clip in clips):
        return clips
    num_train = sum(clip.split == TRAIN for clip in clips)
    clips = validation_split.set_aside(clips, recordings, settings.valid_fraction, settings.seed)
    num_valid = sum(clip.split == VALID for clip in clips)
    note = f"Validation: {num_valid:,} of {num_train:,} training clips set aside"
    if any(clip.group for clip in clips):
        note += ", in whole groups"
    console.say(f"{note}.")
    return clips


def _write_config(
    stage: Path, clips: Sequence[Clip], written: Sequence[WrittenClip], rate: int
) -> summary.Task:
    """Writes the flagfile and the class names, and returns the task that they describe.

    `clips` are all that were to be written, including those that could not be decoded.
    """
    task = summary.task_of([record.clip for record in written])
    more_flags = []
    if any(clip.unknown for clip in clips):
        more_flags.append(f"--mask_key={keys.KNOWN}")
        # The records' masks have an entry for every class, even one whose clips all failed.
        task = task._replace(classes=summary.task_of(clips).classes)
    elif any(target.value is None for clip in clips for target in clip.targets):
        more_flags.append("--ignore_label=nan")
    order = shards.mask_classes(clips) if task.kind.has_classes else task.classes
    if clips[0].probabilities:
        more_flags.append(prepared_set.MODEL_LABELLED_LINE)
        order = list(clips[0].tag_columns)
    if order:
        more_flags.append(prepared_set.order_line(order))
    if all(clip.tag_columns for clip in clips):
        more_flags.append(prepared_set.tag_columns_line(clips[0].tag_columns))
    splits = {record.clip.split for record in written}
    output.write_config(
        stage, kind=task.kind, classes=task.classes, rate=rate, splits=splits, more_flags=more_flags
    )
    return task


def _print_summary(
    written: Sequence[WrittenClip],
    task: summary.Task,
    folder: Path | str,
    settings: PrepareSettings,
) -> None:
    """Prints the counts, any warnings about them, and the command that trains on the shards."""
    classes = task.classes if task.kind.has_classes else []
    console.say(f"\n{summary.table(written, classes)}\n")
    summary.warn_of_misleading_data(written, classes, wants_valid=settings.wants_validation)
    config = shlex.quote(str(config_path(settings.output_dir)))
    kind = f"model-labelled {task.kind.name}" if settings.soft_labels else task.kind.name
    console.say(f"Prepared a {kind} task in {folder}. To train on it:")
    console.say(f"  python -m tfloop.train --flagfile={config} --model_dir=runs/first")


def _say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        console.say(note)


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM raise KeyboardInterrupt in the `with` block, so that cleanup code runs.

    No half-written shards are then left. Outside the main thread, this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():  # Only it may set handlers.
        yield
        return
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
