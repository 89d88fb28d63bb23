"""`TFRecords`: files of records as a source of data for the trainer."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from tfloop.data import paths, source_keywords
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import opening
from tfloop.data.clips.clips import RecordClips
from tfloop.data.index import prepared
from tfloop.data.index.index import Index
from tfloop.data.labels import class_names
from tfloop.data.loaders.loader import Loader, Request
from tfloop.data.loaders.parse_loader import ParseLoader
from tfloop.data.metadata.stated import StatedLabels
from tfloop.data.records.schema import Schema
from tfloop.data.settings import DataSettings
from tfloop.data.spec import DataSpec
from tfloop.data.transforms.base import Transform
from tfloop.data.transforms.choice import checked_transforms
from tfloop.errors import InputError, log
from tfloop.settings import options
from tfloop.settings.keywords import DataKeywords
from tfloop.storage import file_versions


class TFRecords:
    """TFRecord files that tfloop shuffles, shards, batches and resumes itself.

    Args:
        files: Files, folders or globs, also as s3:// or gs:// URLs: a list, or one string with
            commas. gzip and zlib are detected.
        parse: Turns one serialized record into `(x, y)`, with TensorFlow ops. Without it, the
            schema is inferred, and the model gets windows of each clip.
        transforms: Augmentations for training, such as `Noise` or a `Transform` of your own. They
            are applied in order, after those that the settings ask for.
        **settings: The data flags of `tfloop.train`, such as `audio_key`, `sample_rate`,
            `window_seconds` or `mixup`. Data for validation inherits the training data's settings,
            and each one that is given here overrides only itself.
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        parse: Callable[[Any], Any] | None = None,
        transforms: Sequence[Transform] = (),
        **settings: Unpack[DataKeywords],
    ) -> None:
        self._transforms = checked_transforms(transforms, "transforms")
        if parse and self._transforms:
            raise TypeError("TFRecords takes no 'transforms' together with parse.")
        self._keywords = source_keywords.checked(settings, with_parse=bool(parse))
        self._paths = paths.expand(files)
        self._parse = parse
        self._settings = DataSettings(**self._keywords)
        options.check(self._settings)
        self._part = opening.Part()
        # The clips as last opened with labels. After use by a trainer, they have its classes.
        self._labelled_clips: RecordClips | None = None

    def split(self, valid_fraction: float) -> tuple["TFRecords", "TFRecords"]:
        """Returns a part for training and a part for validation, the same at every call.

        The segments of a recording stay on one side, and so do clips that share a value of the
        feature "group". With `parse` neither is known, so each record goes its own way.

        Args:
            valid_fraction: The share of the clips that is held out, spread over the labels.
        """
        if not 0 < valid_fraction < 1:
            raise InputError(f"valid_fraction must lie between 0 and 1, not {valid_fraction}.")
        if self._parse and any(prepared.is_shard(path) for path in self._paths):
            log.warning(
                "With parse, split may divide a recording or a group, which flatters the scores. "
                "Use the validation shards of prepare instead."
            )
        train = self._restricted_to(opening.Part(valid_fraction, held_out=False))
        valid = self._restricted_to(opening.Part(valid_fraction, held_out=True))
        return train, valid

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one window, without the batch."""
        return self._clips_with_labels().spec.input_shape

    @property
    def class_names(self) -> list[str]:
        """The classes, in the order of the model's outputs."""
        classes = self._clips_with_labels().spec.classes
        if not classes:
            return []
        return list(classes.names)

    @property
    def ids(self) -> list[str]:
        """Each clip's stored id or, if it has none, "file name:record number".

        Clips that the choice of classes leaves out are not among them, though `predict` scores
        those too. `Run.predict` gives the ids of its own rows.
        """
        return self._clips_with_or_without_labels().ids()

    @property
    def labels(self) -> np.ndarray:
        """The labels as float32 [clips, classes], in the orders of `ids` and `class_names`."""
        clips = self._clips_with_labels()
        assert clips.labels
        return clips.labels.dense(np.arange(len(clips)))

    def __len__(self) -> int:
        """Returns the number of clips. The first call may have to index the files."""
        if self._parse:
            return len(self._part.records(Index(self._paths, self._settings)))
        return len(self._clips_with_or_without_labels())

    def __bool__(self) -> bool:
        """Returns True, so that `if records:` does not index the files to count the clips."""
        return True

    def _restricted_to(self, part: opening.Part) -> "TFRecords":
        """Returns a copy that reads only the training or only the validation side of a split."""
        source = copy.copy(self)
        source._part = part
        source._labelled_clips = None
        return source

    def _refuse_if_user_parses(self) -> None:
        """Raises InputError if `parse` was given, since the records' content is then unknown."""
        if self._parse:
            raise InputError("With parse, only that function knows what the records hold.")

    def _clips_with_labels(self) -> RecordClips:
        """Returns the clips as they were last read with labels, opening them if need be."""
        self._refuse_if_user_parses()
        if not self._labelled_clips:
            self._labelled_clips = opening.open_and_infer(
                self._paths, self._settings, self._part, labelled=True
            )
        return self._labelled_clips

    def _clips_with_or_without_labels(self) -> RecordClips:
        """Returns the clips with their labels if those can be read, and otherwise without."""
        self._refuse_if_user_parses()
        try:
            return self._clips_with_labels()
        except InputError:
            return opening.open_and_infer(self._paths, self._settings, self._part, labelled=False)

    def _loader(self, request: Request, training: "ManagedSource | None") -> Loader:
        """Returns a loader, which reads the records as the `training` source did, if given."""
        if self._parse:
            index = Index(self._paths, self._settings)
            return ParseLoader(index, self._part.records(index), self._parse, request)
        labelled = request.use != "predict"
        if isinstance(training, TFRecords) and training._labelled_clips:
            clips = self._open_like(training._labelled_clips.spec, training._keywords, labelled)
        elif request.stored and request.use != "train":
            spec = dataclasses.replace(request.stored, uses_metadata=True)
            clips = self._open_like(spec, training_keywords={}, labelled=labelled)
        else:
            clips = self._open_and_infer(request, labelled)
        if labelled:
            self._labelled_clips = clips
        return ClipSource(clips, self._settings, transforms=self._transforms).loader(request)

    def _open_and_infer(self, request: Request, labelled: bool) -> RecordClips:
        """Opens the clips with a spec inferred from these files, not taken from training data."""
        if self._settings.top_labels and request.use == "evaluate":
            log.warning(
                "top_labels is counted on the evaluated data, so the classes may not be the "
                "model's. Give the Trainer the run's model_dir, or name them in keep_labels."
            )
        settings = _completed_by_task(self._settings, request)
        return opening.open_and_infer(
            self._paths,
            settings,
            self._part,
            labelled,
            window=request.window,
            stored=request.stored,
        )

    def _open_like(
        self, spec: DataSpec, training_keywords: dict[str, Any], labelled: bool
    ) -> RecordClips:
        """Opens the clips with the training data's spec, overridden by this source's keywords.

        Args:
            spec: How the training data was read.
            training_keywords: The keywords that the training data was given.
            labelled: Whether to read labels.
        """
        overrides = source_keywords.schema_overrides(self._keywords, training_keywords)
        given = StatedLabels()
        if overrides:
            # These records may be stored in another way. The classes and the window stay.
            spec = dataclasses.replace(spec, schema=self._schema_like(spec, labelled))
        if overrides and spec.uses_metadata:
            given = _stated_labels(DataSettings(**overrides))
        keywords = {**training_keywords, **self._keywords}
        spec = dataclasses.replace(spec, pooling=keywords.get("pooling", spec.pooling))
        return opening.open_with_spec(
            self._paths, self._settings, spec, self._part, labelled, given
        )

    def _schema_like(self, spec: DataSpec, labelled: bool) -> Schema:
        """Returns the training data's schema, with the fields that this source's keywords state."""
        like = spec.schema
        settings = dataclasses.replace(
            self._settings,
            sample_rate=self._settings.sample_rate or like.stored_rate or like.sample_rate,
            pcm_bits=self._keywords.get("pcm_bits", like.pcm_bits),
            mask_key=None,  # Whether a set has it is checked when the labels are read.
        )
        schema = opening.infer_schema(
            self._paths, settings, labelled, like=like, uses_metadata=False
        )
        if schema.kind != "waveform" or not like.sample_rate or not spec.uses_metadata:
            return schema
        if schema.audio_format == like.audio_format:
            schema = dataclasses.replace(schema, channels=like.channels)
        # A stated rate is that of the records. The model still needs the rate that it learnt.
        return schema.resampled_to(like.sample_rate)


# Data that tfloop shuffles, shards, batches and resumes itself.
ManagedSource = TFRecords | ClipSource


def loader_of(source: ManagedSource, request: Request, training: ManagedSource | None) -> Loader:
    """Returns the loader that makes a source's batches.

    Args:
        source: The data.
        request: What the batches are for, their size, the seed, and this worker's replicas.
        training: The source that the model was trained on, if that is known. `TFRecords` are then
            read in the same way.
    """
    if isinstance(source, TFRecords):
        return source._loader(request, training)
    return source.loader(request)


def files_and_part_of(source: TFRecords) -> tuple[list[str], opening.Part]:
    """Returns a source's files, and which side of a split of them it is, if any."""
    return source._paths, source._part


def file_versions_of(source: object) -> object:
    """Returns a value that changes when the files of `TFRecords` do, or None for other data."""
    if isinstance(source, TFRecords):
        return file_versions(source._paths)
    return None


def _completed_by_task(settings: DataSettings, request: Request) -> DataSettings:
    """Returns the settings with any unset task, num_classes or ignore_label from `request`."""
    ignore_label = None
    if request.ignore_label is not None and not settings.mask_key:
        ignore_label = f"{request.ignore_label:g}"
    # If classes are selected or merged, the task has fewer classes than the records do.
    num_classes = None if settings.chooses_classes else request.num_classes
    return dataclasses.replace(
        settings,
        task=settings.task or request.task,
        num_classes=settings.num_classes or num_classes,
        ignore_label=settings.ignore_label or ignore_label,
    )


def _stated_labels(settings: DataSettings) -> StatedLabels:
    """Returns what the settings state about the labels in the records."""
    names = class_names.read(settings.class_names) if settings.class_names else None
    return StatedLabels(names, settings.label_format, settings.mask_key, settings.ignore_label)
