"""Decodes clips and writes them as shuffled TFRecord shards.

TensorFlow is imported only for writing, so that bad input is reported without waiting for it.
"""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tfloop.audio_files.energy import Loss
from tfloop.corpus import parallel, validation_split, wav
from tfloop.corpus.clip import Clip, Stretch, shuffle_key
from tfloop.corpus.inspection import Recording
from tfloop.corpus.names import sorted_names
from tfloop.data.records import keys
from tfloop.data.split_names import SPLITS
from tfloop.errors import InputError, RunError, listing
from tfloop.util import startup
from tfloop.util.progress import progress_bar

if TYPE_CHECKING:
    import tensorflow as tf

SHARD_BYTES = 128_000_000
_MOST_AUDIO_BYTES = 255_000_000  # Training refuses records over 256 MB.
_WORKING_BYTES_PER_SAMPLE = 16  # The sample as a float, and its copies on the way into a record.
_HASH_BYTES = 12


@dataclasses.dataclass(frozen=True, slots=True)
class WrittenClip:
    """A clip that is in a shard.

    Attributes:
        clip: The clip's path, labels and split.
        seconds: The length of the audio that was written.
        content_hash: A hash of that audio, or None if it is digital silence.
        recording_hash: The hash that its recording shares with its copies.
        energy_loss: The conversion that removed most of the clip's energy, if one did.
    """

    clip: Clip
    seconds: float
    content_hash: bytes | None
    recording_hash: bytes
    energy_loss: Loss | None


class _Record(NamedTuple):
    serialized: bytes
    written: WrittenClip


def check_sizes(clips: Sequence[Clip], recordings: Mapping[str, Recording], rate: int) -> None:
    """Raises an InputError if any clip is too long for one record at the sample rate `rate`."""
    most_seconds = _MOST_AUDIO_BYTES / (wav.BYTES_PER_SAMPLE * rate)
    too_long = [
        clip.prefix_manifest_line(clip.id)
        for clip in clips
        if _seconds(clip, recordings) > most_seconds
    ]
    if too_long:
        raise InputError(
            f"A record holds at most 256 MB, or {most_seconds / 60:.0f} minutes at {rate} Hz, and "
            "these clips are longer. Cut them with a manifest's start and end columns, or lower "
            "--sample_rate.\n  " + listing(too_long, 10, "\n  ")
        )


def write(
    clips: Sequence[Clip],
    recordings: Mapping[str, Recording],
    folder: Path,
    *,
    rate: int,
    seed: int,
    workers: int,
    shard_bytes: int = SHARD_BYTES,
) -> tuple[list[WrittenClip], list[str]]:
    """Writes the shards of each split to a folder, and then their index.

    Returns:
        The clips that were written, and a message for each one that could not be decoded.
    """
    startup.load_tensorflow()
    import tensorflow as tf

    from tfloop.data.index.building import index_shards

    def output_sort_key(clip: Clip) -> tuple[int, bytes]:
        return SPLITS.index(clip.split), shuffle_key(seed, "order", clip.id)

    encoder = _RecordEncoder(clips, recordings, rate)
    shuffled = sorted(clips, key=output_sort_key)
    writers = {split: _SplitWriter(folder, split, shard_bytes) for split in SPLITS}
    written = []
    faults = []
    try:
        results = parallel.map_in_order(encoder.encode, shuffled, workers, encoder.working_bytes)
        with progress_bar(len(shuffled), "clips") as advance:
            for clip, result in results:
                if isinstance(result, InputError):
                    faults.append(clip.prefix_manifest_line(str(result)))
                else:
                    writers[clip.split].add(result.serialized)
                    written.append(result.written)
                advance(1)
        for writer in writers.values():
            writer.finish()
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write the shards: {error.message}") from error
    index_shards(folder)
    return written, faults


def mask_classes(clips: Sequence[Clip]) -> list[str]:
    """Returns the class at each position of the records' masks, or none if all labels are known.

    Classes that no clip has come last. They are not trained on, but another run may be scored here.
    """
    unknown = {name for clip in clips for name in clip.unknown}
    if not unknown:
        return []
    present = {label for clip in clips for label in clip.labels}
    return sorted_names(present) + sorted_names(unknown - present)


def _seconds(clip: Clip, recordings: Mapping[str, Recording]) -> float:
    if clip.span:
        return clip.span.seconds
    return recordings[clip.path].facts.seconds


class _RecordEncoder:
    """Encodes clips as `tf.train.Example`s that all have the same features. It is thread-safe."""

    def __init__(
        self, clips: Sequence[Clip], recordings: Mapping[str, Recording], rate: int
    ) -> None:
        self._recordings = recordings
        self._rate = rate
        self._group_names = validation_split.group_names(clips, recordings)
        self._has_folds = any(clip.fold for clip in clips)
        self._mask_classes = mask_classes(clips)

    def working_bytes(self, clip: Clip) -> int:
        """Estimates the memory that it takes to encode a clip."""
        return int(_seconds(clip, self._recordings) * _WORKING_BYTES_PER_SAMPLE * self._rate)

    def encode(self, clip: Clip) -> _Record:
        """Decodes a clip, and returns its serialized record with its audio's length and hash."""
        recording = self._recordings[clip.path]
        wav_file, energy_loss = wav.encode(clip, recording.facts, self._rate)
        samples = wav.samples_of(wav_file)
        content_hash = None
        if samples.any():
            content_hash = hashlib.sha256(wav_file).digest()[:_HASH_BYTES]
        written = WrittenClip(
            clip, len(samples) / self._rate, content_hash, recording.content_hash, energy_loss
        )
        serialized = self._example(clip, wav_file).SerializeToString(deterministic=True)
        return _Record(serialized, written)

    def _example(self, clip: Clip, wav_file: bytes) -> "tf.train.Example":
        import tensorflow as tf

        example = tf.train.Example()
        features = example.features.feature
        features[keys.AUDIO].bytes_list.value.append(wav_file)
        features[keys.ID].bytes_list.value.append(clip.id.encode())
        features[keys.GROUP].bytes_list.value.append(self._group_names[clip].encode())
        if self._has_folds:
            features[keys.FOLD].bytes_list.value.append(clip.fold.encode())
        if self._mask_classes:
            unknown = set(clip.unknown)
            mask = [int(name not in unknown) for name in self._mask_classes]
            features[keys.KNOWN].int64_list.value.extend(mask)

        if clip.probabilities:
            features[keys.PROBABILITIES].float_list.value.extend(clip.probabilities)
        if clip.stretches is not None:
            _add_stretches(example, clip.stretches, clip.span.start if clip.span else 0)

        label = features[keys.LABEL]
        if clip.targets:
            for _, value in clip.targets:
                label.float_list.value.append(math.nan if value is None else value)
        else:
            label.bytes_list.SetInParent()  # The feature keeps its type even if it stays empty.
            label.bytes_list.value.extend(name.encode() for name in clip.labels)
        return example


def _add_stretches(example: "tf.train.Example", stretches: Sequence[Stretch], start: float) -> None:
    """Writes annotated stretches to a record, with their times counted from its `start`."""
    names = example.features.feature[keys.ANNOTATION_NAMES].bytes_list
    times = example.features.feature[keys.ANNOTATION_TIMES].float_list
    names.SetInParent()  # The features keep their types even if they stay empty.
    times.SetInParent()
    for span, name, kind in stretches:
        names.value.append(name.encode())
        times.value.extend([span.start - start, span.end - start, kind])


class _SplitWriter:
    """Writes one split's shards. They get their names at the end, when their number is known."""

    def __init__(self, folder: Path, split: str, shard_bytes: int) -> None:
        self._folder = folder
        self._split = split
        self._shard_bytes = shard_bytes
        self._open_shard: tf.io.TFRecordWriter | None = None
        self._bytes_in_shard = 0
        self._num_shards = 0

    def add(self, record: bytes) -> None:
        """Appends a record to the open shard, or to a new one if it would not fit."""
        import tensorflow as tf

        if self._open_shard is None or self._bytes_in_shard + len(record) > self._shard_bytes:
            self._close_shard()
            path = self._temporary_path(self._num_shards)
            self._open_shard = tf.io.TFRecordWriter(bytes(path))  # It may not be UTF-8.
            self._num_shards += 1
            self._bytes_in_shard = 0
        self._open_shard.write(record)
        self._bytes_in_shard += len(record)

    def finish(self) -> None:
        """Closes the last shard, and gives all of them their final names."""
        self._close_shard()
        for number in range(self._num_shards):
            name = f"{self._split}-{number:05}-of-{self._num_shards:05}.tfrecord"
            self._temporary_path(number).rename(self._folder / name)

    def _temporary_path(self, number: int) -> Path:
        return self._folder / f"{self._split}-{number}"

    def _close_shard(self) -> None:
        if self._open_shard is not None:
            self._open_shard.close()
