"""`TFRecords`: files of records as a source for the trainer."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfloop.data import paths
from tfloop.data.clips import opening
from tfloop.data.clips.clips import Clips, RecordClips
from tfloop.data.index.index import Index
from tfloop.data.loaders.clip_loaders import CoveringLoader, TrainingLoader
from tfloop.data.loaders.loader import Loader, Request
from tfloop.data.loaders.parse_loader import ParseLoader
from tfloop.data.settings import DataSettings, ReadSettings, SchemaSettings
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, log, nearest
from tfloop.settings import options
from tfloop.storage import file_versions


class ClipSource:
    """Clips that are already open."""

    def __init__(
        self, clips: Clips, settings: DataSettings | None = None, pooled: bool = True
    ) -> None:
        self._clips, self._settings, self._pooled = clips, settings or DataSettings(), pooled

    def loader(self, request: Request) -> Loader:
        clips, settings = self._clips, self._settings
        if request.use != "train":
            return CoveringLoader(clips, request, pooled=self._pooled)
        if settings.gain_db and clips.spec.schema.kind != "waveform":
            raise InputError("gain_db is for waveforms, but the records hold features.")
        mixup, gain_db = settings.mixup or 0, settings.gain_db or 0
        return TrainingLoader(
            clips, request, mixup=mixup, gain_db=gain_db, balance=settings.balance
        )


class TFRecords:
    """TFRecord files that tfloop shuffles, shards, batches and resumes itself.

    Args:
        files: Files, folders or globs, also as s3:// or gs:// URLs: a list, or one string with
            commas. gzip and zlib are detected.
        parse: Turns one serialized record into `(x, y)`, with TensorFlow ops. Without it, the
            schema is inferred, and the model gets windows of each clip.
        **settings: The data flags of `tfloop.train`, such as `audio_key`, `sample_rate`,
            `window_seconds` or `mixup`. Data for validation is read as the training data was, but
            for what is given here.
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        parse: Callable[[Any], Any] | None = None,
        **settings: Any,
    ) -> None:
        known = options.options_of(ReadSettings if parse else DataSettings)
        for name, value in settings.items():
            if name not in known:
                reason = " together with parse" if parse else ""
                raise TypeError(f"TFRecords takes no {name!r}{reason}.{nearest(name, known)}")
            if name == "ignore_label" and value is not None:
                settings[name] = str(value)
            if getattr(DataSettings, name) == ():
                values = [value] if isinstance(value, str | int | os.PathLike) else value or ()
                settings[name] = tuple(v if name == "feature_shape" else str(v) for v in values)
        self._paths, self._parse, self._given = paths.expand(files), parse, settings
        self._settings, self._part = DataSettings(**settings), opening.Part()
        options.check(self._settings)
        self._opened: RecordClips | None = None

    def split(self, valid_fraction: float) -> tuple["TFRecords", "TFRecords"]:
        """Training and validation parts, the same at every call.

        Args:
            valid_fraction: The share of the clips that is held out, spread over the labels.
        """
        if not 0 < valid_fraction < 1:
            raise InputError(f"valid_fraction must lie between 0 and 1, not {valid_fraction}.")
        train, valid = copy.copy(self), copy.copy(self)
        train._part, valid._part = (opening.Part(valid_fraction, held) for held in (False, True))
        train._opened = valid._opened = None
        return train, valid

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one window, without the batch."""
        return self._described().spec.input_shape

    @property
    def class_names(self) -> list[str]:
        """The classes, in the order of the model's outputs."""
        classes = self._described().spec.classes
        return list(classes.names) if classes else []

    @property
    def ids(self) -> list[str]:
        """Each clip's id, or else its file and number.

        Clips that the choice of classes leaves out are not among them, though `predict` scores
        those too. `Run.predict` gives the ids of its own rows.
        """
        return self._described(need_labels=False).ids()

    @property
    def labels(self) -> np.ndarray:
        """float32 [clips, classes], in the orders of `ids` and `class_names`."""
        clips = self._described()
        assert clips.labels
        return clips.labels.dense(np.arange(len(clips)))

    def __len__(self) -> int:
        """The number of clips. The first call may have to index the files."""
        if self._parse:
            return len(self._part.records(Index(self._paths, self._settings)))
        return len(self._described(need_labels=False))

    def __bool__(self) -> bool:
        return True

    def _described(self, need_labels: bool = True) -> RecordClips:
        """The clips as they were last read with labels, by a model's classes if there was one."""
        if self._parse:
            raise InputError("With parse, only that function knows what the records hold.")
        try:
            self._opened = self._opened or opening.open_and_infer(
                self._paths, self._settings, self._part, True
            )
        except InputError:
            if need_labels:
                raise
            return opening.open_and_infer(self._paths, self._settings, self._part, False)
        return self._opened

    def _loader(self, request: Request, training: Any) -> Loader:
        if self._parse:
            index = Index(self._paths, self._settings)
            return ParseLoader(index, self._part.records(index), self._parse, request)
        labelled = request.use != "predict"
        if isinstance(training, TFRecords) and training._opened:
            clips = self._like(training._opened.spec, training._given, labelled)
        elif request.stored and request.use != "train":
            clips = self._like(request.stored, {}, labelled)
        else:
            if self._settings.top_labels and request.use == "evaluate":
                log.warning(
                    "top_labels is counted on the evaluated data, so the classes may not be the "
                    "model's. Give the Trainer the run's model_dir, or name them in keep_labels."
                )
            clips = opening.open_and_infer(
                self._paths,
                self._for_task(request),
                self._part,
                labelled,
                window=request.window,
                stored=request.stored,
            )
        self._opened = clips if labelled else self._opened
        return ClipSource(clips, self._settings).loader(request)

    def _for_task(self, request: Request) -> DataSettings:
        """The settings, with what the trainer's task tells where they are silent."""
        settings = self._settings
        unmarked = request.ignore_label is None or settings.mask_key
        marks = None if unmarked else f"{request.ignore_label:g}"
        classes = None if settings.chooses_classes else request.num_classes
        return dataclasses.replace(
            settings,
            task=settings.task or request.task,
            num_classes=settings.num_classes or classes,
            ignore_label=settings.ignore_label or marks,
        )

    def _like(self, spec: DataSpec, known: dict[str, Any], labelled: bool) -> RecordClips:
        """Read by the training data's `spec`, which the keywords `known` gave."""
        given = {**known, **self._given}
        changed = {name for name in given if name not in known or given[name] != known[name]}
        if changed & (options.options_of(SchemaSettings).keys() - options.options_of(ReadSettings)):
            # Stored in another way, perhaps; the classes and the window are still the model's.
            rate = given.get("sample_rate") or spec.schema.sample_rate
            settings = DataSettings(**{**given, "sample_rate": rate})
            schema = opening.infer_schema(self._paths, settings, labelled)
            spec = dataclasses.replace(spec, schema=schema)
        spec = dataclasses.replace(spec, pooling=given.get("pooling", spec.pooling))
        return opening.open_with_spec(self._paths, self._settings, spec, self._part, labelled)


OwnSource = TFRecords | ClipSource  # Data that tfloop shuffles, shards, batches and resumes itself.


def loader_of(source: OwnSource, request: Request, training: OwnSource | None) -> Loader:
    """`training` is the source that the model was trained on, if that is known."""
    return (
        source._loader(request, training)
        if isinstance(source, TFRecords)
        else source.loader(request)
    )


def file_versions_of(source: Any) -> Any:
    """Something that changes when the source's files do."""
    return file_versions(source._paths) if isinstance(source, TFRecords) else None
