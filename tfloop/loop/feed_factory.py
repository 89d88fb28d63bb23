"""From what users pass as data to a feed."""

import dataclasses
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.batch import Batch
from tfloop.data.clip_source import ClipSource
from tfloop.data.feeds.feed import DatasetFeed, Feed, LoaderFeed
from tfloop.data.feeds.per_worker_feed import per_worker_feed
from tfloop.data.feeds.py_dataset import PyDatasetFeed
from tfloop.data.loaders.loader import ArrayLoader, Loader, Request
from tfloop.data.per_worker import PerWorker
from tfloop.data.sampler import Placement
from tfloop.data.spec import DataSpec
from tfloop.data.tfrecords import ManagedSource, file_versions_of, loader_of
from tfloop.errors import InputError, listing, log
from tfloop.keras_internals.layers import input_count
from tfloop.loop.config import require_count
from tfloop.run_dir.folder import RunFolder
from tfloop.settings import limits
from tfloop.tasks import Task
from tfloop.util.nested import Nested

# Which keys of a dict are likely to be its label and its input, for the advice in a message.
_LABEL_KEY = re.compile("label|target|tag|class|^y$")
_INPUT_KEY = re.compile("audio|wave|input|^x$")


@dataclasses.dataclass(frozen=True)
class Precomputed:
    """Clips that have been through the frozen first part of a model already.

    Attributes:
        source: Supplies that first part's outputs, such as embeddings, for each window.
        rest_of_model: The remaining part of the model, which takes those outputs as its inputs.
    """

    source: ClipSource
    rest_of_model: keras.Layer


class _Conditions(NamedTuple):
    """All that a feed depends on besides its data. A feed is reused only if none has changed."""

    batch_size: int | None
    spans_epochs: bool
    file_versions: object
    training_source: ManagedSource | None


class _KeptFeed(NamedTuple):
    """A feed, and what it was made from."""

    data: object
    conditions: _Conditions
    feed: Feed


class FeedFactory:
    """Makes a trainer's feeds, and reuses them so that their iterators keep their positions.

    It keeps the newest feed for each of training, evaluation and prediction.

    Args:
        group: The replicas that are fed.
        model: Its input length is the length of the windows that are cut from records.
        task: Decides how the labels of records are decoded. It is never changed.
        seed: Decides the order and the augmentation of training data.
        folder: The run's folder, if it has one. Its stored data spec says how to read records.
    """

    def __init__(
        self,
        group: ReplicaGroup,
        model: keras.Model,
        task: Task,
        seed: int | None,
        folder: RunFolder | None,
    ) -> None:
        self._group = group
        self._model = model
        self._task = task
        self._seed = seed or 0
        self._folder = folder
        self._placement = Placement(group.replicas, group.first_replica, group.local_replicas)
        self._newest: dict[str, _KeptFeed] = {}  # By use.
        # The records that were last trained on, and their classes. Others are read like them.
        self._training_source: ManagedSource | None = None
        self._class_names: list[str] | None = None
        self._met_unknown_labels = False

    def feed(self, use: str, data: Any, batch_size: int | None, spans_epochs: bool = False) -> Feed:
        """Returns a feed of `data`: the last one for this use if nothing has changed, or a new one.

        Args:
            use: "train", "evaluate" or "predict".
            data: Data in any of the forms that `Trainer` takes, or `Precomputed` clips.
            batch_size: For arrays and records, over all replicas.
            spans_epochs: Whether one stream runs on across epochs. Otherwise an epoch is one pass.
        """
        require_count("batch_size", batch_size, most=limits.LARGEST_BATCH)
        training_source = None if use == "train" else self._training_source
        conditions = _Conditions(batch_size, spans_epochs, file_versions_of(data), training_source)
        kept = self._newest.get(use)
        if kept and kept.data is data and kept.conditions == conditions and _cannot_change(data):
            feed = kept.feed
        else:
            feed = self._make(use, data, batch_size, spans_epochs)
            self._newest[use] = _KeptFeed(data, conditions, feed)

        if feed.endless and not spans_epochs:
            remedy = "Give steps_per_epoch." if use == "train" else "Drop its .repeat()."
            raise InputError(f"The data set to {use} on never ends. {remedy}")
        if feed.batches == 0:
            raise InputError(f"The data set to {use} on holds no batch.")
        return feed

    def _make(self, use: str, data: Any, batch_size: int | None, spans_epochs: bool) -> Feed:
        """Makes the kind of feed that suits `data`. The arguments are those of `feed`."""
        if isinstance(data, Precomputed):
            feed = self._make(use, data.source, batch_size, spans_epochs)
            feed.model_part = data.rest_of_model
            return feed

        unpack: Callable[[Nested], Batch] = _labelled_batch
        if use == "predict":
            unpack = self._unlabelled_batch
        seed = self._seed if use == "train" else None

        # These bring their own batches.
        if isinstance(data, PerWorker):
            if use == "predict":
                raise InputError(
                    "predict gives its rows in input order, which PerWorker data does not have. "
                    "Give it one Dataset of all batches."
                )
            return per_worker_feed(self._group, data, unpack, spans_epochs)
        if isinstance(data, tf.data.Dataset) or (callable(data) and use == "train"):
            return DatasetFeed(self._group, data, unpack, spans_epochs)
        if isinstance(data, keras.utils.PyDataset):
            return PyDatasetFeed(self._group, data, unpack, seed, spans_epochs)

        # tfloop batches these itself.
        is_arrays = isinstance(data, tuple | list | Mapping) or hasattr(data, "shape")
        if not is_arrays and not isinstance(data, ManagedSource):
            raise InputError(
                "Data must be a tf.data.Dataset, a keras.utils.PyDataset, a tuple of arrays, "
                f"tfloop.data.TFRecords or tfloop.data.PerWorker, not {type(data).__name__}."
            )
        if batch_size is None:
            raise InputError("Arrays and TFRecords need a batch_size.")
        if isinstance(data, ManagedSource):
            loader = self._open_records(use, data, batch_size, seed)
        else:
            loader = ArrayLoader(unpack(data), batch_size, seed, self._placement)
        return LoaderFeed(self._group, loader, spans_epochs)

    def _open_records(
        self, use: str, source: ManagedSource, batch_size: int, seed: int | None
    ) -> Loader:
        """Returns a loader that reads records as the model, the task and the run need them."""
        ignore_label = self._task.ignore_label
        if ignore_label is None and self._met_unknown_labels:
            ignore_label = math.nan  # As in the task that `Evaluator.task_for` now returns.
        request = Request(
            use=use,
            batch_size=batch_size,
            seed=seed,
            placement=self._placement,
            task=self._task.label_kind,
            num_classes=getattr(self._task, "num_classes", None),
            window=_input_length(self._model),
            stored=DataSpec.of_run(self._folder) if self._folder else None,
            ignore_label=ignore_label,
        )
        if use == "train":
            loader = loader_of(source, request, None)
            self._note_training_records(source, loader.spec)
        else:
            loader = loader_of(source, request, self._training_source)
        self._met_unknown_labels |= loader.has_unknown_labels
        return loader

    def _note_training_records(self, source: ManagedSource, spec: DataSpec | None) -> None:
        """Remembers what the model now trains on, and warns if its classes have changed."""
        old_names = self._class_names
        names = spec.classes.names if spec and spec.classes else None
        if old_names and names and old_names != names:
            log.warning(
                f"The outputs stood for {listing(old_names)}, and now for {listing(names)}. "
                "keep_labels holds the classes and their order fixed."
            )
        self._training_source = source
        self._class_names = names

    def _unlabelled_batch(self, element: Nested) -> Batch:
        """Returns a batch of the inputs alone, from `x`, `(x, y)` or `(x, y, weight)`.

        A flat tuple with as many items as the model has inputs is taken for `x` as a whole.
        """
        if not isinstance(element, tuple | list):
            return Batch(element)
        matches_inputs = len(element) > 1 and len(element) == input_count(self._model)
        if matches_inputs and not tf.nest.is_nested(element[0]):
            return Batch(tuple(element))
        return Batch(element[0])


def _cannot_change(data: object) -> bool:
    """Tells whether an object is sure to give the same data later. A list of arrays may not."""
    kinds = ManagedSource | Precomputed | PerWorker | tf.data.Dataset | keras.utils.PyDataset
    return isinstance(data, kinds) or callable(data)


def _input_length(model: keras.Model) -> int | None:
    """Returns the size of the second axis of a model's one input, if that is fixed."""
    shape = getattr(model, "input_shape", None)
    if isinstance(shape, tuple) and len(shape) > 1:
        return shape[1]
    return None


def _labelled_batch(element: Nested) -> Batch:
    """Returns `(x, y)` or `(x, y, weight)` as a batch. Raises InputError for anything else."""
    if isinstance(element, Mapping) and element:
        _refuse_dict(list(element))
    if not isinstance(element, tuple | list) or len(element) not in (2, 3):
        raise InputError("The data must be (x, y) or (x, y, weight); x may be a tuple or a dict.")
    return Batch(*element)


def _refuse_dict(keys: list[Any]) -> NoReturn:
    """Raises InputError for data of dicts with `keys`, and suggests a `map` to (x, y) pairs."""
    label_key = _first_match(_LABEL_KEY, keys, default=keys[-1])
    other_keys = [key for key in keys if key != label_key] or keys
    input_key = _first_match(_INPUT_KEY, other_keys, default=other_keys[0])
    raise InputError(
        f"The data's elements are dicts, of {listing(keys)}. Say which is the input and which "
        f"the label: data.map(lambda e: (e[{input_key!r}], e[{label_key!r}]))."
    )


def _first_match(pattern: re.Pattern[str], keys: Sequence[Hashable], default: Hashable) -> Hashable:
    return next((key for key in keys if pattern.search(str(key))), default)
