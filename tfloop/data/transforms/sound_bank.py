"""Recordings of noise or of rooms, decoded once into the cache and read from there in pieces.

So hours of them take hardly any memory. A bank is a file of float16 samples, recording after
recording, with a JSON file beside it that has their lengths and a checksum.
"""

import dataclasses
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from tfloop import storage
from tfloop.audio_files import formats, sound
from tfloop.data import cache, paths
from tfloop.data.clips import opening
from tfloop.data.clips.stored_clips import ClipOpener
from tfloop.data.readers import bucket
from tfloop.data.records.schema import Schema
from tfloop.data.sampler import Sampler
from tfloop.data.settings import ReadSettings
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, listing, log
from tfloop.storage import atomic
from tfloop.util.progress import progress_bar

_SAMPLE = np.dtype("<f2")  # Unlike 16-bit integers, it keeps quiet recordings precise.
_BLOCK = 1 << 20  # How many samples of a recording are converted at once.


class _Recording(NamedTuple):
    """A recording's name, and its samples in blocks that are decoded when they are asked for."""

    name: str
    blocks: Iterable[np.ndarray]


@dataclasses.dataclass(frozen=True)
class SoundBank:
    """Recordings at one sample rate, of which any stretch can be read. Any thread may use it.

    Attributes:
        path: The file of samples.
        edges: The sample at which each recording begins there, and at which the last one ends.
        fingerprint: A short text about the recordings, which ignores where their files are.
    """

    path: Path
    edges: np.ndarray
    fingerprint: str

    def __len__(self) -> int:
        return len(self.edges) - 1

    def length(self, number: int) -> int:
        """Returns how many samples a recording has."""
        return int(self.edges[number + 1] - self.edges[number])

    def read(self, number: int, start: int, count: int) -> np.ndarray:
        """Returns `count` samples of a recording from `start` on, or fewer if it ends before."""
        count = min(count, self.length(number) - start)
        offset = int(self.edges[number] + start) * _SAMPLE.itemsize
        return np.fromfile(self.path, _SAMPLE, count, offset=offset).astype(np.float32)


def open_bank(patterns: paths.Patterns, like: Schema, what: str) -> SoundBank:
    """Returns the bank of some audio files or TFRecords, and first makes it if it is not cached.

    Args:
        patterns: Files, folders or globs.
        like: The training data's schema, to whose rate they are resampled.
        what: The flag or argument that named them, for messages.
    """
    files = paths.expand(patterns, what, paths.recordings_or_records_among)
    recipe = [like.sample_rate, like.stored_rate, like.audio_key, like.audio_format, like.pcm_bits]
    path = cache.entry(storage.file_versions(files), ["sound bank", *recipe], ".samples")
    with cache.locking(path):
        bank = _cached_bank(path)
        if bank:
            return bank
        try:
            _write_bank(path, files, like, what)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
    cache.trim()
    bank = _cached_bank(path)
    assert bank
    return bank


def _cached_bank(path: Path) -> SoundBank | None:
    """Returns the bank at `path`, or None if it is missing or damaged."""
    try:
        contents = json.loads(path.with_suffix(".json").read_text())
        edges = np.cumsum([0, *contents["lengths"]])
        is_whole = path.stat().st_size == edges[-1] * _SAMPLE.itemsize
    except (OSError, ValueError, KeyError):
        return None
    if not is_whole:
        return None
    return SoundBank(path, edges, f"{len(edges) - 1} recordings, checksum {contents['checksum']}")


def _write_bank(path: Path, files: Sequence[str], like: Schema, what: str) -> None:
    """Decodes the files into a bank. Recordings that are all silence are left out."""
    lengths = []
    checksums = []
    silent = []
    with atomic.replacing(path) as file, progress_bar(len(files), f"{what} read") as advance:
        for are_audio, group in itertools.groupby(files, formats.is_recording):
            names = list(group)
            read = _in_audio_files if are_audio else _in_records
            for recording in read(names, like):
                length, checksum = _append(file, recording)
                if length:
                    lengths.append(length)
                    checksums.append(checksum)
                else:
                    silent.append(recording.name)
                advance(int(are_audio))
            advance(0 if are_audio else len(names))
        if not lengths:
            raise InputError(f"there is nothing but silence in {listing(silent)}.")
    if silent:
        log.warning(f"{what}: left out {len(silent):,} silent recording(s): {listing(silent)}.")
    checksum = zlib.crc32(np.array(checksums, "<u4").tobytes())
    contents = {"lengths": lengths, "checksum": f"{checksum:08x}"}
    atomic.write_text(path.with_suffix(".json"), json.dumps(contents))


def _append(file: IO[bytes], recording: _Recording) -> tuple[int, int]:
    """Writes a recording unless it is silent, and returns the samples written and their CRC."""
    start = file.tell()
    checksum = 0
    is_silent = True
    for block in recording.blocks:
        if not np.all(np.abs(block) <= np.finfo(_SAMPLE).max):
            raise InputError(f"{recording.name} holds NaN, or samples far beyond -1 to 1.")
        samples = block.astype(_SAMPLE)
        is_silent = is_silent and not samples.any()
        checksum = zlib.crc32(samples.tobytes(), checksum)
        file.write(samples.tobytes())
    if is_silent:
        file.seek(start)
        file.truncate()
    return (file.tell() - start) // _SAMPLE.itemsize, checksum


def _in_audio_files(files: Sequence[str], like: Schema) -> Iterator[_Recording]:
    for path in files:
        source = storage.read(path) if storage.is_url(path) else path
        yield _Recording(path, _blocks_of(sound.Stream(source, like.sample_rate)))


def _blocks_of(stream: sound.Stream) -> Iterator[np.ndarray]:
    for start in itertools.count(0, _BLOCK):
        block = stream[start : start + _BLOCK]
        yield block
        if len(block) < _BLOCK:
            return


def _in_records(files: Sequence[str], like: Schema) -> Iterator[_Recording]:
    spec = DataSpec(like, classes=None, window=1, pooling="mean")
    clips = opening.open_waveforms(files, ReadSettings(), spec)
    sampler = Sampler(len(clips), 1, seed=None)
    access = bucket.AccessPlan(sampler, sampler.examples)
    reader = bucket.reader_for(clips.index, clips.records, access)
    opener = ClipOpener(clips.index, clips.records, clips.spec, reader)
    for number, name in enumerate(clips.ids()):
        yield _Recording(name, [opener.read_whole(number)])
