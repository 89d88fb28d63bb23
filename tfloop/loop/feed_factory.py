"""From what users pass as data to a feed."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch
from tfloop.data.feeds.feed import DatasetFeed, Feed, LoaderFeed
from tfloop.data.feeds.per_worker_feed import per_worker_feed
from tfloop.data.feeds.py_dataset import PyDatasetFeed
from tfloop.data.loaders.loader import ArrayLoader, Request
from tfloop.data.per_worker import PerWorker
from tfloop.data.sampler import Placement
from tfloop.data.spec import DataSpec
from tfloop.data.tfrecords import ClipSource, OwnSource, file_versions_of, loader_of
from tfloop.errors import InputError, listing, log
from tfloop.loop.config import require_count
from tfloop.run_dir.folder import RunFolder
from tfloop.tasks import Task


@dataclasses.dataclass(frozen=True)
class Precomputed:
    """Clips that have been through the frozen first part of a model already.

    Attributes:
        source: Gives what that first part made of each window.
        rest_of_model: The layer that takes it from there.
    """

    source: ClipSource
    rest_of_model: keras.Layer


class FeedFactory:
    """Makes a trainer's feeds, and keeps the newest of each use so that its iterator runs on."""

    def __init__(
        self,
        group: ReplicaGroup,
        model: keras.Model,
        task: Task,
        seed: int | None,
        folder: RunFolder | None,
    ) -> None:
        self._model, self._task, self._seed, self._folder = model, task, seed or 0, folder
        self._group = group
        self._placement = Placement(group.replicas, group.first_replica, group.local_replicas)
        self._newest: dict[str, tuple[Any, Any, Feed]] = {}
        self._training: OwnSource | None = None
        self._classes: list[str] | None = None

    def feed(self, use: str, data: Any, batch_size: int | None, running: bool = False) -> Feed:
        """`use` is "train", "evaluate" or "predict"."""
        require_count("batch_size", batch_size)
        kept = self._newest.get(use)
        how = (
            batch_size,
            running,
            file_versions_of(data),
            None if use == "train" else self._training,
        )
        # A container of arrays may hold others by now.
        lasting_kinds = (
            OwnSource | Precomputed | PerWorker | tf.data.Dataset | keras.utils.PyDataset
        )
        lasting = isinstance(data, lasting_kinds) or callable(data)
        if not (lasting and kept and kept[0] is data and kept[1] == how):
            kept = self._newest[use] = data, how, self._make(use, data, batch_size, running)
        if kept[2].endless and not running:
            mend = "Give steps_per_epoch." if use == "train" else "Drop its .repeat()."
            raise InputError(f"The data set to {use} on never ends. {mend}")
        if kept[2].batches == 0:
            raise InputError(f"The data set to {use} on holds no batch.")
        return kept[2]

    def _make(self, use: str, data: Any, batch_size: int | None, running: bool) -> Feed:
        unpack: Callable[[Any], Batch] = self._inputs if use == "predict" else _labelled
        if isinstance(data, Precomputed):
            feed = self._make(use, data.source, batch_size, running)
            feed.model_part = data.rest_of_model
            return feed
        if isinstance(data, PerWorker):
            if use == "predict":
                raise InputError(
                    "predict gives its rows in input order, which PerWorker data does not have. "
                    "Give it one Dataset of all batches."
                )
            return per_worker_feed(self._group, data, unpack, running)
        if isinstance(data, tf.data.Dataset) or (callable(data) and use == "train"):
            return DatasetFeed(self._group, data, unpack, running)
        seed = self._seed if use == "train" else None
        if isinstance(data, keras.utils.PyDataset):
            return PyDatasetFeed(self._group, data, unpack, seed, running)
        if not isinstance(data, OwnSource | tuple | list | Mapping) and not hasattr(data, "shape"):
            raise InputError(
                "Data must be a tf.data.Dataset, a keras.utils.PyDataset, a tuple of arrays, "
                f"tfloop.data.TFRecords or tfloop.data.PerWorker, not {type(data).__name__}."
            )
        if batch_size is None:
            raise InputError("Arrays and TFRecords need a batch_size.")
        if not isinstance(data, OwnSource):
            arrays = ArrayLoader(unpack(data), batch_size, seed, self._placement)
            return LoaderFeed(self._group, arrays, running)
        classes = getattr(self._task, "num_classes", None)
        shape = getattr(self._model, "input_shape", None)
        window = shape[1] if isinstance(shape, tuple) and len(shape) > 1 else None
        stored = DataSpec.of_run(self._folder) if self._folder else None
        request = Request(
            use, batch_size, seed, self._placement, self._task.label_kind, classes, window, stored
        )
        request = dataclasses.replace(request, ignore_label=self._task.ignore_label)
        loader = loader_of(data, request, None if use == "train" else self._training)
        if loader.has_unknown_labels and self._task.ignore_label is None:
            self._task.ignore_label = math.nan
        if use == "train":
            self._training, was = data, self._classes
            self._classes = (
                loader.spec.classes.names if loader.spec and loader.spec.classes else None
            )
            if was and self._classes and was != self._classes:
                log.warning(
                    f"The outputs stood for {listing(was)}, and now for {listing(self._classes)}. "
                    "keep_labels holds the classes and their order fixed."
                )
        return LoaderFeed(self._group, loader, running)

    def _inputs(self, element: Any) -> Batch:
        """The inputs of `x`, `(x, y)` or `(x, y, weight)`."""
        if not isinstance(element, tuple | list):
            return Batch(element)
        inputs = len(getattr(self._model, "_inputs", None) or [None])
        whole = inputs == len(element) > 1 and not tf.nest.is_nested(element[0])
        return Batch(tuple(element) if whole else element[0])


def _labelled(element: Any) -> Batch:
    if isinstance(element, Mapping) and (keys := list(element)):
        y = next(
            (key for key in keys if re.search("label|target|tag|class|^y$", str(key))), keys[-1]
        )
        others = [key for key in keys if key != y] or keys
        x = next((key for key in others if re.search("audio|wave|input|^x$", str(key))), others[0])
        raise InputError(
            f"The data's elements are dicts, of {listing(keys)}. Say which is the input and which "
            f"the label: data.map(lambda e: (e[{x!r}], e[{y!r}]))."
        )
    if not isinstance(element, tuple | list) or len(element) not in (2, 3):
        raise InputError("The data must be (x, y) or (x, y, weight); x may be a tuple or a dict.")
    return Batch(*element)
