"""A frozen backbone's embeddings of every window: computed once, and kept in the cache."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.audio.backbones.backbone import Backbone
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import cache
from tfloop.data.clips import windows
from tfloop.data.clips.clips import RecordClips
from tfloop.data.clips.embedded import EmbeddedClips
from tfloop.data.feeds.feed import Feed
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.feed_factory import FeedFactory
from tfloop.loop.saving.run_description import config_of
from tfloop.loop.state import layer_state
from tfloop.storage import files
from tfloop.tasks import Task
from tfloop.util.content_hashes import content_hash
from tfloop.util.progress import progress

# A set is stored in parts, so that a job that is stopped loses one at most. Each stays open.
_LEAST_WINDOWS, _MOST_PARTS = 4096, 128


def size(backbone: Backbone, *sets: RecordClips | None) -> int:
    """At most how many bytes their embeddings take."""
    count = sum(len(windows.cover(c.lengths, c.spec, True)[0]) for c in sets if c)
    return 4 * count * (backbone.width + 1)


class _WithPeaks(Task):
    def forward(self, model: keras.Model, x: Any, training: bool) -> Any:
        return tf.concat([model(x, training=False), tf.reduce_max(tf.abs(x), 1, keepdims=True)], 1)


class EmbeddingCache:
    """Every worker makes the same calls. They share the work, and each keeps all of the result."""

    def __init__(self, group: ReplicaGroup, backbone: Backbone, head: keras.Layer) -> None:
        self._group, self._backbone, self._head = group, backbone, head
        self._evaluator = Evaluator(group, backbone, _WithPeaks())
        self._feeds = FeedFactory(group, backbone, self._evaluator.task, None, None)
        state = [
            *self._evaluator.variables.first(backbone.weights),
            *layer_state.capture(backbone).values(),
        ]
        # Keras's ids of shared objects differ from process to process.
        config = re.sub(r', "shared_object_id": \d+', "", json.dumps(config_of(backbone)))
        self._recipe = [config, content_hash(state)]

    def of(self, clips: RecordClips, use: str, among: RecordClips | None = None) -> EmbeddedClips:
        """For "training", every window that covers a clip; else those that validation takes.

        If they are `among` others, all of those are embedded, so that every fold finds them.
        """
        wanted, clips = clips, among if among and among.index is clips.index else clips
        every = use == "training" or clips.spec.pooling != "center"
        owners = windows.cover(clips.lengths, clips.spec, every)[0]
        each = max(_LEAST_WINDOWS, math.ceil(len(owners) / _MOST_PARTS))
        edges = [*np.unique(owners[::each]).tolist(), len(clips)]
        tell, parts = progress(len(owners), f"{use} windows embedded"), list[np.ndarray]()
        schema = dataclasses.asdict(clips.spec.schema)
        for start, stop in itertools.pairwise(edges):
            some, done = (
                RecordClips(clips.index, clips.spec, clips.records[start:stop], None),
                np.searchsorted(owners, [start, stop]),
            )
            how = [self._recipe, some.fingerprint(), schema, clips.spec.window, every]
            place = cache.entry([], how, ".npy")
            shape = (done[1] - done[0], self._backbone.width + 1)
            if not self._group.exchange.all_true(_is_whole(place, shape)):
                self._compute(some, every, place, shape, lambda n, before=done[0]: tell(before + n))
            parts.append(np.load(place, "r"))
        cache.trim()
        return EmbeddedClips(wanted, np.searchsorted(clips.records, wanted.records), owners, parts)

    def _compute(self, clips: RecordClips, every: bool, place: Path, shape: Any, tell: Any) -> None:
        rows = self._backbone.rows_at_once(clips.spec.window) * self._group.replicas
        feed, done = self._feeds.feed("predict", ClipSource(clips, pooled=not every), rows), 0
        with files.replacing(place) as file:
            files.begin_array(file, shape, np.float32)
            for part in self._embeddings(feed):
                broken = np.isfinite(part[:, -1]) & ~np.isfinite(part).all(1)
                if broken.any():
                    clip = windows.cover(clips.lengths, clips.spec, every)[0][
                        done + broken.argmax()
                    ]
                    raise InputError(
                        f"The backbone gives NaN or infinity for {clips.ids()[clip]!r}. It may not "
                        "take the silence that pads a clip, so short a window (--window_seconds), "
                        "or half precision."
                    )
                file.write(part.tobytes())
                tell(done := done + len(part))

    def _embeddings(self, feed: Feed) -> Iterator[np.ndarray]:
        try:
            yield from (
                part.outputs for part in self._evaluator.predict(feed, self._look_for_signal)
            )
        except tf.errors.InvalidArgumentError as error:
            cause = error.message.split("[[")[0].strip().splitlines()[-1]
            raise InputError(f"The backbone fails on a batch of windows: {cause}") from error

    def _look_for_signal(self) -> None:
        if number := int(self._group.exchange.largest([signals.received()])[0]):
            raise signals.interruption(number, "while embedding. The same command goes on.")


def _is_whole(place: Path, shape: tuple[int, int]) -> bool:
    try:
        return np.load(place, "r").shape == shape
    except (OSError, ValueError, EOFError):
        return False
