"""Augmentation before a frozen backbone: a few fixed versions of each window, embedded once."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips.clips import Clips
from tfloop.data.loaders.augmented_cover import AugmentedCoverLoader
from tfloop.data.loaders.loader import Loader, Request
from tfloop.data.transforms.base import Transform
from tfloop.data.transforms.chain import TransformChain
from tfloop.errors import InputError
from tfloop.util.content_hashes import content_hash

_TRIAL_ROWS = 8


@dataclasses.dataclass
class AugmentedVersions(Transform):
    """Says which augmented versions of each window are embedded, beside the window as it is.

    As a transform of those embeddings it does nothing, but lets a resumed run compare them.

    Attributes:
        transforms: What is done to the waveforms.
        count: How many versions each window has.
        seed: The run's seed.
        window: The samples in a window.
    """

    transforms: Sequence[Transform]
    count: int
    seed: int
    window: int

    def __post_init__(self) -> None:
        for transform in self.transforms:
            if transform.changes_labels or transform.extra_rows:
                raise InputError(
                    f"{transform.name} changes the labels or combines examples, so the embeddings "
                    "cannot be cached. Add --nocache_embeddings."
                )

    def stored_config(self) -> dict[str, Any]:
        return {"count": self.count, "of": TransformChain(tuple(self.transforms)).describe()}

    def plan(self, random: np.random.Generator, size: int) -> np.ndarray:
        return np.zeros(size)

    def apply(self, batch: Batch, plan: tf.Tensor) -> Batch:
        return batch

    @functools.cached_property
    def cache_key(self) -> list[Any]:
        """What identifies the versions, whatever their count.

        An edit of the transforms' code shows in the hashes of their files or, for code without a
        file, in that of their effect on some noise.
        """
        random = np.random.default_rng(0)
        batch = Batch(tf.constant(random.normal(0, 0.1, (_TRIAL_ROWS, self.window)), tf.float32))
        for transform in self.transforms:
            plan = transform.load(transform.plan(random, _TRIAL_ROWS))
            batch = transform.apply(batch, tf.constant(plan.astype(np.float32)))
        effect = content_hash([np.asarray(batch.x)])
        files = [_hash_of_file(transform) for transform in self.transforms]
        return [self.stored_config()["of"], self.seed, effect, files]

    def source(self, clips: Clips, version: int, clips_key: str) -> ClipSource:
        """Returns one version of every window of some clips, which `clips_key` identifies."""
        seed = [self.seed, version, zlib.crc32(clips_key.encode())]
        return _VersionSource(clips, self.transforms, seed)


def _hash_of_file(transform: Transform) -> int | None:
    """Returns a checksum of the file that defines a transform's `apply`, or None if it has none."""
    code = getattr(transform.apply, "__code__", None)
    if code is None or not os.path.isfile(code.co_filename):
        return None
    return zlib.crc32(Path(code.co_filename).read_bytes())


class _VersionSource(ClipSource):
    """One augmented version of every window of some clips, as data to predict on."""

    def __init__(self, clips: Clips, transforms: Sequence[Transform], seed: Sequence[int]) -> None:
        super().__init__(clips)
        self._make_loader = functools.partial(
            AugmentedCoverLoader, clips, transforms=transforms, seed=seed
        )

    def loader(self, request: Request) -> Loader:
        return self._make_loader(request)
