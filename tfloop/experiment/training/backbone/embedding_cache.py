"""Computes a frozen backbone's embedding of every window once, and keeps it in the cache.

A row in the cache is a window's embedding, followed by the magnitude of its loudest sample.
Training uses that peak to skip silent windows, as it does for audio. Each file is an .npy array
of such rows, followed by their CRC-32.
"""

import dataclasses
import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio.backbones.backbone import Backbone
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import cache
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import pooling, windows
from tfloop.data.clips.clips import Clips, RecordClips
from tfloop.data.clips.embedded import EmbeddedClips
from tfloop.data.detection.excerpts import Excerpts, LabelledExcerpts
from tfloop.data.detection.recordings import Recordings
from tfloop.errors import InputError, RunError
from tfloop.experiment.predictor import Predictor, stop_if_signalled
from tfloop.experiment.training.backbone.augmented_versions import AugmentedVersions
from tfloop.loop.saving.run_description import config_of
from tfloop.loop.state import layer_state
from tfloop.storage import atomic, stored_files
from tfloop.tasks import Task
from tfloop.util.content_hashes import content_hash
from tfloop.util.progress import progress_bar

# A set's embeddings are stored in several files (parts), so a stopped job loses one at most. These
# are the minimum windows in a part and, since each file stays open, the maximum number of parts.
_LEAST_WINDOWS = 4096
_MOST_PARTS = 128
_LEAST_WINDOWS_OF_FRAMES = 256  # For detection, where a row is far longer.
_CRC_BYTES = 4


def size_in_bytes(backbone: Backbone, clips: RecordClips) -> int:
    """Returns the bytes that the cached embeddings of all windows of `clips` would take."""
    if clips.spec.frame:
        window_count = len(LabelledExcerpts(Recordings(clips)).fixed_windows(also_moved=True).clips)
    else:
        window_count = len(_clip_of_each_window(clips, every_window=True))
    return window_count * _row_length(backbone) * np.dtype(np.float32).itemsize


class _EmbeddingAndPeak(Task):
    """A task whose outputs are each window's embedding followed by its peak: [batch, values]."""

    def forward(self, model: keras.Model, x: tf.Tensor, training: bool) -> tf.Tensor:
        peaks = tf.reduce_max(tf.abs(x), axis=1, keepdims=True)
        embeddings = model(x, training=False)
        flat = tf.reshape(embeddings, [-1, math.prod(embeddings.shape[1:])])
        return tf.concat([flat, peaks], axis=1)


class EmbeddingCache:
    """Computes a backbone's embeddings of clips, or loads them from the disk cache.

    Every worker must make the same calls. They share the work, and each keeps all of the result.
    For training, the `augmented` versions of each window are embedded too.
    """

    def __init__(
        self, group: ReplicaGroup, backbone: Backbone, augmented: AugmentedVersions | None = None
    ) -> None:
        self._augmented = augmented
        self._group = group
        self._backbone = backbone
        self._predictor = Predictor(backbone, _EmbeddingAndPeak(), group)
        # Keras's ids of shared objects differ from process to process.
        config = re.sub(r', "shared_object_id": \d+', "", json.dumps(config_of(backbone)))
        state = [*self._predictor.weights(), *layer_state.capture(backbone).values()]
        self._backbone_key = [config, content_hash(state)]

    def embed(
        self, clips: RecordClips, purpose: str, superset: RecordClips | None = None
    ) -> EmbeddedClips:
        """Returns the clips with embeddings in place of their windows.

        Args:
            clips: The clips.
            purpose: A word for the progress bar. For "training", every window of a clip is
                embedded. For any other, only the windows that validation uses are.
            superset: The clips of all folds. If `clips` are among them, all are embedded, so that
                every fold finds its own in the cache. A detector's folds share nothing.
        """
        if clips.spec.frame:
            return self._embed_recordings(clips, purpose)
        embedded = clips
        if superset and superset.index is clips.index:
            embedded = superset
        center_only = pooling.BY_NAME[embedded.spec.pooling].center_only
        every_window = purpose == "training" or not center_only
        clip_of_window = _clip_of_each_window(embedded, every_window)
        versions = self._versions(purpose)
        all_windows = len(versions) * len(clip_of_window)
        part_size = max(_LEAST_WINDOWS, math.ceil(all_windows / _MOST_PARTS))
        first_clips = np.unique(clip_of_window[::part_size]).tolist()
        parts = []
        spans = itertools.pairwise([*first_clips, len(embedded)])
        with progress_bar(all_windows, f"{purpose} windows embedded") as advance:
            for version, (start, stop) in itertools.product(versions, spans):
                records = embedded.records[start:stop]
                part = RecordClips(embedded.index, embedded.spec, records, labels=None)
                parts.append(self._load_or_compute_part(part, part, every_window, version, advance))
        cache.trim()
        indices = np.searchsorted(embedded.records, clips.records)
        return EmbeddedClips(clips, indices, clip_of_window, parts, self._backbone.embedding_shape)

    def sample_of_frames(self, clips: RecordClips, most: int) -> np.ndarray:
        """Returns the embeddings of up to `most` evenly spread excerpts of a detector's clips."""
        excerpts = LabelledExcerpts(Recordings(clips))
        chosen = slice(None, None, math.ceil(len(excerpts) / most))
        places = windows.Cover(excerpts.places.clips[chosen], excerpts.places.starts[chosen])
        rows = np.concatenate(self._parts_of(excerpts.recordings, places, "sample"))
        return rows[:, :-1].reshape(-1, *self._backbone.embedding_shape)

    def _embed_recordings(self, clips: RecordClips, purpose: str) -> EmbeddedClips:
        """Returns a detector's excerpts, with the frames' embeddings in place of their windows."""
        excerpts = LabelledExcerpts(Recordings(clips))
        owners, shifts = excerpts.fixed_windows(also_moved=purpose == "training")
        places = windows.Cover(
            excerpts.places.clips[owners], excerpts.places.starts[owners] + shifts
        )
        parts = self._parts_of(excerpts.recordings, places, purpose)
        shape = self._backbone.embedding_shape
        return EmbeddedClips(excerpts, np.arange(len(excerpts)), owners, parts, shape, shifts)

    def _parts_of(
        self, recordings: Recordings, places: windows.Cover, purpose: str
    ) -> list[np.ndarray]:
        """Returns the rows for the windows at these places in the recordings, in some parts."""
        count = len(places.clips)
        versions = self._versions(purpose)
        part_size = max(_LEAST_WINDOWS_OF_FRAMES, math.ceil(len(versions) * count / _MOST_PARTS))
        parts = []
        with progress_bar(len(versions) * count, f"{purpose} windows embedded") as advance:
            for version, first in itertools.product(versions, range(0, count, part_size)):
                chosen = slice(first, first + part_size)
                part = Excerpts(
                    recordings, windows.Cover(places.clips[chosen], places.starts[chosen])
                )
                rows = self._load_or_compute_part(
                    part, recordings.pieces, every_window=True, version=version, advance=advance
                )
                parts.append(rows)
        cache.trim()
        return parts

    def _versions(self, purpose: str) -> range:
        """Returns the numbers of the versions to embed. Version 0 is a window as it is."""
        if self._augmented and purpose == "training":
            return range(1 + self._augmented.count)
        return range(1)

    def _load_or_compute_part(
        self,
        clips: Clips,
        records: RecordClips,
        every_window: bool,
        version: int,
        advance: Callable[[int], None],
    ) -> np.ndarray:
        """Returns the clips' embeddings and peaks, as a memory map with a row for each window.

        They are computed first unless every worker has them cached. `records` hold their audio,
        and `advance` moves the progress bar by a number of windows.
        """
        schema = dataclasses.asdict(clips.spec.schema)
        windowing = [clips.spec.window, clips.spec.hop, every_window]
        key: list[object] = [self._backbone_key, records.fingerprint(), schema, windowing]
        if isinstance(clips, Excerpts):
            key.append(content_hash(clips.places))
        source = ClipSource(clips, pooled=not every_window)
        if version and self._augmented:
            # The backbone is left out, so that every one gets the same augmented audio.
            source = self._augmented.source(clips, version, clips_key=json.dumps(key[1:]))
            key += [version, self._augmented.cache_key]
        path = cache.entry([], key, ".npy")
        shape = (len(_clip_of_each_window(clips, every_window)), _row_length(self._backbone))
        rows = _load_if_intact(path, shape)
        if self._group.exchange.all_true(rows is not None):
            # The key rests on the index, and no audio will be read that could show it to be wrong.
            records.index.verify()
            advance(shape[0])
        else:
            self._compute(clips, source, every_window, path, shape, advance)
            rows = _load_if_intact(path, shape)
        if rows is None:
            raise RunError(f"{path} does not hold what was written. TFLOOP_CACHE_DIR moves it.")
        return rows

    def _compute(
        self,
        clips: Clips,
        source: ClipSource,
        every_window: bool,
        path: Path,
        shape: tuple[int, int],
        advance: Callable[[int], None],
    ) -> None:
        """Runs the backbone over the clips' `source`, and streams the rows to the file `path`."""
        done = 0
        crc = 0
        with atomic.replacing(path) as file:
            stored_files.begin_array(file, shape, np.float32)
            for rows in self._run_backbone(source, clips.spec.window):
                # NaN in the audio itself shows in the peak, and is not the backbone's fault.
                failed = np.isfinite(rows[:, -1]) & ~np.isfinite(rows).all(axis=1)
                if failed.any():
                    clip = _clip_of_each_window(clips, every_window)[done + failed.argmax()]
                    raise InputError(
                        f"The backbone gives NaN or infinity for {clips.ids()[clip]!r}. It may not "
                        "take the silence that pads a clip, so short a window (--window_seconds), "
                        "or half precision."
                    )
                content = rows.tobytes()
                file.write(content)
                crc = zlib.crc32(content, crc)
                done += len(rows)
                advance(len(rows))
            file.write(crc.to_bytes(_CRC_BYTES, "little"))

    def _run_backbone(self, source: ClipSource, window: int) -> Iterator[np.ndarray]:
        batch_size = self._backbone.windows_at_once(window) * self._group.replicas
        feed = self._predictor.feed("predict", source, batch_size)
        check_signals = functools.partial(stop_if_signalled, self._group, "embedding")
        try:
            yield from self._predictor.outputs(feed, between_blocks=check_signals)
        except tf.errors.InvalidArgumentError as error:
            cause = error.message.split("[[")[0].strip().splitlines()[-1]
            raise InputError(f"The backbone fails on a batch of windows: {cause}") from error


def _row_length(backbone: Backbone) -> int:
    """Returns the number of values in a row of the cache."""
    return math.prod(backbone.embedding_shape) + 1


def _clip_of_each_window(clips: Clips, every_window: bool) -> np.ndarray:
    """Returns the index of each window's clip.

    With "center" pooling a clip has just one window, unless `every_window` is true.
    """
    clip_numbers, _ = windows.cover(clips.lengths, clips.spec, every_window)
    return clip_numbers


def _load_if_intact(path: Path, shape: tuple[int, int]) -> np.ndarray | None:
    """Returns a memory map of the rows at `path`, or None if they are missing or damaged."""
    try:
        rows = np.lib.format.open_memmap(path, mode="r")
        with open(path, "rb") as file:
            file.seek(rows.offset + rows.nbytes)
            stored_crc = file.read()
    except Exception:  # A damaged header shows as nearly any error of NumPy or Python's parser.
        return None
    if rows.shape != shape or rows.dtype != np.float32 or not rows.flags.c_contiguous:
        return None
    if zlib.crc32(rows.data).to_bytes(_CRC_BYTES, "little") != stored_crc:
        return None
    return rows
