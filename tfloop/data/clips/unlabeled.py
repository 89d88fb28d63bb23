"""Opens audio without labels, in TFRecords or in recordings, as clips to train on."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfloop import storage
from tfloop.audio_files import formats
from tfloop.data import cache, grouping
from tfloop.data.clips import opening
from tfloop.data.clips.clips import FileClips, RecordClips
from tfloop.data.records import keys
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, MissingPackage, RunError, log
from tfloop.storage import atomic
from tfloop.util.progress import progress_bar

_FULL_SCALE = 1 << 15
_SOURCE_KEY = "source"  # The feature with the checksum of the file that a record was cut from.
_BLOCK_BYTES = 1 << 20


def open_files(files: Sequence[str], settings: ReadSettings, like: DataSpec) -> list[RecordClips]:
    """Returns the clips of the recordings among the files, and those of the TFRecords.

    They have the rate and the window of `like`. Any labels in the records are not read.
    """
    recordings = [path for path in files if formats.is_recording(path)]
    records = [path for path in files if not formats.is_recording(path)]
    sets = []
    if recordings:
        sets.append(_open_recordings(recordings, settings, like))
    if records and like.schema.sample_rate:
        sets.append(opening.open_waveforms(records, settings, like))
    elif records:
        sets.append(opening.open_with_spec(records, settings, like, opening.Part(), labelled=False))
    return sets


def _open_recordings(paths: Sequence[str], settings: ReadSettings, like: DataSpec) -> RecordClips:
    """Decodes recordings into a TFRecord file in the cache, unless it is there, and opens that.

    Training takes windows in a random order, which a compressed recording is too slow for.
    """
    rate = like.schema.sample_rate
    if not rate:
        raise InputError(
            f"the run trains on stored features ({like.schema.audio_key!r}), so it needs TFRecords "
            "like its training data, and not recordings."
        )
    recipe = ["unlabeled", paths, rate, like.window, settings.skip_damaged]
    path = cache.entry(storage.file_versions(paths), recipe, ".tfrecord")
    with cache.locking(path):
        if path.exists():
            with contextlib.suppress(InputError):  # A damaged entry is written again.
                return _open_decoded(path, settings, like)
        recordings = FileClips(paths, like, skip=settings.skip_damaged)
        _write_records(recordings, path, skip=settings.skip_damaged)
    return _open_decoded(path, settings, like)


def _open_decoded(path: Path, settings: ReadSettings, like: DataSpec) -> RecordClips:
    """Opens the cache's file of decoded recordings. It raises InputError if that is damaged."""
    rate = like.schema.sample_rate
    schema = Schema("waveform", keys.AUDIO, "int16", sample_rate=rate, id_key=keys.ID)
    spec = dataclasses.replace(like, schema=schema, uses_metadata=False)
    strict = dataclasses.replace(settings, skip_damaged=False)
    clips = opening.open_with_spec([str(path)], strict, spec, opening.Part(), labelled=False)
    # A run must resume if the recordings have moved, or if another decoder rounds differently.
    sources = clips.index.exact_values(_SOURCE_KEY, "unlabeled_files")
    clips.checksums = np.array([int(sources[record][0]) for record in clips.records], np.uint32)
    return clips


def _write_records(recordings: FileClips, path: Path, *, skip: bool) -> None:
    """Writes a record for each piece of each recording."""
    try:
        with atomic.replacing(path) as file, tf.io.TFRecordWriter(file.name) as writer:
            for record in _records(recordings, skip=skip):
                writer.write(record)
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {path}: {error.message}") from error


def _records(recordings: FileClips, *, skip: bool) -> Iterator[bytes]:
    """Yields the records. With `skip`, a recording ends where it cannot be decoded."""
    with progress_bar(len(recordings), "unlabelled recordings read") as advance:
        for number, name in enumerate(recordings.ids()):
            checksum = _checksum_of_file(name)
            try:
                for clip_id, samples in _pieces(recordings, number, name):
                    yield _record(clip_id, samples, checksum)
            except MissingPackage:
                raise
            except InputError as error:
                if not skip:
                    raise InputError(f"{error} --skip_damaged leaves it out.") from error
                log.warning(f"Skipped: {error}")
            advance(1)


def _pieces(recordings: FileClips, number: int, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the id and the samples of each piece of a recording, which has one or two windows.

    A teacher scores each piece by itself, since a long recording may hold many sounds.
    """
    length = int(recordings.lengths[number])
    clip = recordings.open_clip(number)
    count = length // recordings.spec.window
    if count < 2:
        yield name, clip[0:length]
        return
    rate = recordings.spec.schema.sample_rate
    assert rate
    edges = [piece * length // count for piece in range(count + 1)]
    for start, stop in itertools.pairwise(edges):
        samples = clip[start:stop]
        if len(samples):  # A header may promise more than its file holds.
            yield grouping.segment_id(name, start / rate, stop / rate), samples


def _checksum_of_file(path: str) -> int:
    if storage.is_url(path):
        return zlib.crc32(storage.read(path))
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _record(clip_id: str, samples: np.ndarray, source: int) -> bytes:
    """Returns a serialized record with 16-bit samples, which are scaled down if they would clip."""
    peak = max(float(np.abs(samples).max()), 1.0)
    integers = np.rint(samples * (_FULL_SCALE / peak)).clip(max=_FULL_SCALE - 1)
    example = tf.train.Example()
    features = example.features.feature
    features[keys.AUDIO].bytes_list.value.append(integers.astype("<i2").tobytes())
    features[keys.ID].bytes_list.value.append(clip_id.encode(errors="backslashreplace"))
    features[_SOURCE_KEY].int64_list.value.append(source)
    return example.SerializeToString(deterministic=True)
