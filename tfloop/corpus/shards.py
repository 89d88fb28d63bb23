"""Clips decoded and written as shuffled TFRecord shards."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfloop.corpus import parallel, splits, wav
from tfloop.corpus.entries import SPLITS, Clip, lot, natural
from tfloop.corpus.inspection import Recording
from tfloop.errors import InputError, RunError, listing
from tfloop.util import startup

SHARD_BYTES = 128_000_000
_MOST_AUDIO_BYTES = 255_000_000  # Training refuses records over 256 MB.


@dataclasses.dataclass(frozen=True, slots=True)
class Written:
    """A clip that is in a shard."""

    clip: Clip
    seconds: float
    digest: bytes | None  # Of its samples. None for digital silence.


def check_sizes(clips: Sequence[Clip], recordings: Mapping[str, Recording], rate: int) -> None:
    """Refuses clips that are too long for one record."""
    most = _MOST_AUDIO_BYTES / (2 * rate)
    if long := [clip.about(clip.id) for clip in clips if _seconds(clip, recordings) > most]:
        raise InputError(
            f"A record holds at most 256 MB, or {most / 60:.0f} minutes at {rate} Hz, and these "
            "clips are longer. Cut them with a manifest's start and end columns, or lower "
            "--sample_rate.\n  " + listing(long, 10, "\n  ")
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
) -> tuple[list[Written], list[str]]:
    """Writes shards and their index. Returns the clips in them, and what failed with each other."""
    startup.load_tensorflow()
    import tensorflow as tf

    from tfloop.data.index.building import index_shards

    groups, has_folds = splits.group_names(clips, recordings), any(clip.fold for clip in clips)

    masked = natural(n for c in clips for n in c.labels) if any(c.unknown for c in clips) else []

    def convert(clip: Clip) -> tuple[bytes, Written]:
        audio = wav.encode(clip, recordings[clip.path].facts, rate)
        example = tf.train.Example()
        feature = example.features.feature
        feature["audio"].bytes_list.value.append(audio)
        feature["id"].bytes_list.value.append(clip.id.encode())
        feature["group"].bytes_list.value.append(groups[clip].encode())
        if has_folds:
            feature["fold"].bytes_list.value.append(clip.fold.encode())
        if masked:
            feature["known"].int64_list.value.extend(int(n not in clip.unknown) for n in masked)
        if clip.values:
            feature["label"].float_list.value.extend(
                np.nan if v is None else v for _, v in clip.values
            )
        else:
            feature["label"].bytes_list.SetInParent()
            feature["label"].bytes_list.value.extend(label.encode() for label in clip.labels)
        pcm = np.frombuffer(audio, "<i2", offset=wav.HEADER.size)
        digest = hashlib.sha256(audio).digest()[:12] if pcm.any() else None
        return example.SerializeToString(deterministic=True), Written(clip, len(pcm) / rate, digest)

    def memory(clip: Clip) -> int:
        # The samples as floats, and the copies on their way into a record.
        return int(_seconds(clip, recordings) * 16 * rate)

    order = sorted(clips, key=lambda clip: (SPLITS.index(clip.split), lot(seed, "order", clip.id)))
    written, faults = [], []
    update = parallel.bar(len(order))
    series = {split: _Series(folder, split, shard_bytes, tf.io.TFRecordWriter) for split in SPLITS}
    try:
        results = parallel.attempt(convert, order, workers, memory)
        for done, (clip, result) in enumerate(results, 1):
            if isinstance(result, InputError):
                faults.append(clip.about(str(result)))
            else:
                series[clip.split].add(result[0])
                written.append(result[1])
            update(done)
        for each in series.values():
            each.finish()
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write the shards: {error.message}") from error
    index_shards(folder)
    return written, faults


def _seconds(clip: Clip, recordings: Mapping[str, Recording]) -> float:
    return clip.span[1] - clip.span[0] if clip.span else recordings[clip.path].facts.seconds


class _Series:
    """The shards of one split. They get their names at the end, when their number is known."""

    def __init__(self, folder: Path, split: str, shard_bytes: int, opener: Any) -> None:
        self._stem, self._shard_bytes, self._opener = folder / split, shard_bytes, opener
        self._writer: Any = None
        self._count = self._size = 0

    def add(self, record: bytes) -> None:
        if self._writer is None or self._size + len(record) > self._shard_bytes:
            self._close()
            self._writer = self._opener(f"{self._stem}-{self._count}")
            self._count, self._size = self._count + 1, 0
        self._writer.write(record)
        self._size += len(record)

    def finish(self) -> None:
        self._close()
        for i in range(self._count):
            Path(f"{self._stem}-{i}").rename(f"{self._stem}-{i:05}-of-{self._count:05}.tfrecord")

    def _close(self) -> None:
        if self._writer is not None:
            self._writer.close()
