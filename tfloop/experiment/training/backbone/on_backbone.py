"""The approach that trains a new head on a pretrained encoder."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from tfloop.audio import models
from tfloop.audio.backbones.backbone import Backbone
from tfloop.audio.backbones.loading import pretrained
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import cache
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips.clips import RecordClips
from tfloop.data.settings import DataSettings
from tfloop.data.spec import DataSpec, ModelInput
from tfloop.data.transforms import choice
from tfloop.errors import InputError, log
from tfloop.experiment import model_building
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import load_model
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.training import defaults
from tfloop.experiment.training.approach import Approach, FitData
from tfloop.experiment.training.backbone import embedding_cache
from tfloop.experiment.training.backbone.augmented_versions import AugmentedVersions
from tfloop.experiment.training.backbone.embedding_cache import EmbeddingCache
from tfloop.experiment.training.defaults import ResolvedSettings
from tfloop.experiment.training.request import TrainingRequest
from tfloop.experiment.training.training_data import TrainingData
from tfloop.experiment.user_code import ModelFunction
from tfloop.loop.feed_factory import Precomputed
from tfloop.loop.state.parameter_groups import ParameterGroup
from tfloop.run_dir.frozen import LostFrozen
from tfloop.settings import options

_LONGEST_WINDOW_SECONDS = 10
_LEAST_BATCH_SIZE = 8
_AUGMENTED_VERSIONS = 4
# By default a thawed backbone trains for at least this many epochs and this many steps.
_THAWED_EPOCHS = 5
_THAWED_STEPS = 300
# The embeddings' mean and variance are estimated from this many clips, with and without the cache.
_SAMPLE_WITH_CACHE = 8192
_SAMPLE_WITHOUT_CACHE = 512
_SAMPLE_OF_FRAMES = 64  # For detection, where each window has many embeddings.
# If clips fill less than this share of a window, silence is taken for padding.
_WELL_FILLED = 0.9


class OnBackbone(Approach):
    """Trains a head on the embeddings of a backbone, which stays frozen or is thawed later.

    Making one loads the backbone, so it must be made in the strategy's scope.
    """

    def __init__(self, request: TrainingRequest) -> None:
        settings = request.settings
        self._backbone = _load_backbone(request)
        self._has_new_head = not request.resumed and not settings.init_from
        has_users_transforms = settings.transforms or request.objects.transforms
        self._augments = bool(settings.changes_acoustics or has_users_transforms)
        if settings.backbone_sample_rate:
            self._set_sample_rate(settings.backbone_sample_rate)
        if settings.freeze_epochs is None:
            self._backbone.trainable = False
        elif not self._backbone.trainable_weights:
            raise InputError(
                f"--freeze_epochs: {settings.backbone} has no weights that can be trained. Those "
                "of a SavedModel are fixed; a .keras file's must be saved as trainable."
            )

    @property
    def model_input(self) -> ModelInput:
        backbone = self._backbone
        return ModelInput(
            backbone.sample_rate,
            _LONGEST_WINDOW_SECONDS,
            backbone.shortest,
            backbone.longest,
            backbone.frame,
        )

    def adapt_to_data(self, given: TrainSettings, data: TrainingData) -> TrainSettings:
        self._fit_backbone_to(data.train, given)
        self._backbone.frames = self._count_frames(data.train.spec, given)
        uses_cache = self._uses_cache(given, data)
        batch_size = given.batch_size or self._batch_size(data, uses_cache)
        decided: dict[str, Any] = {
            "model": "linear",
            "batch_size": batch_size,
            "cache_embeddings": uses_cache,
            "backbone_revision": self._backbone.revision,
            "mixup": 0.0,
        }
        if uses_cache and self._augments:
            decided["augmented_versions"] = _AUGMENTED_VERSIONS
        elif given.augmented_versions:
            log.warning("--augmented_versions does nothing without both the cache and a transform.")
        if given.freeze_epochs is None:
            decided["gain_db"] = 0.0  # It would change the embeddings, and so rule out the cache.
        else:
            steps = defaults.epoch_steps(given, len(data.examples), batch_size)
            thawed_epochs = max(_THAWED_EPOCHS, math.ceil(_THAWED_STEPS / steps))
            decided["epochs"] = given.freeze_epochs + thawed_epochs
        return options.with_defaults(given, decided)

    def new_classifier(
        self, settings: ResolvedSettings, spec: DataSpec, function: ModelFunction | None
    ) -> keras.Model:
        return model_building.head(settings.model, spec, self._backbone, function)

    def stored_classifier(self, run: StoredRun) -> keras.Model:
        return load_model.rebuild_layer(run, "head")

    def whole_model(self, classifier: keras.Model, spec: DataSpec) -> keras.Model:
        return models.join_backbone_and_head(spec.window, self._backbone, classifier)

    def fit_data(
        self,
        group: ReplicaGroup,
        model: keras.Model,
        settings: ResolvedSettings,
        data: TrainingData,
    ) -> FitData:
        """Returns the data for `Trainer.fit`: cached embeddings if the cache is on, or else audio.

        It also sets a new head's standardizing layer from a sample of the embeddings. Every worker
        must call it.
        """
        head = model.get_layer("head")
        if not settings.flags.cache_embeddings:
            if self._has_new_head:
                _standardize(head, self._embed_a_sample(group, data.train))
            return super().fit_data(group, model, settings, data)

        augmented = _augmented_versions(settings, data.train.spec)
        embeddings = EmbeddingCache(group, self._backbone, augmented)
        all_folds = data.fold.all_clips if data.fold else None
        train = embeddings.embed(data.train, "training", all_folds)
        if self._has_new_head:
            sample_size = _SAMPLE_OF_FRAMES if self._backbone.frames else _SAMPLE_WITH_CACHE
            _standardize(head, train.sample(sample_size))
        valid = None
        if data.valid:
            valid_clips = embeddings.embed(data.valid, "validation", all_folds)
            valid = Precomputed(ClipSource(valid_clips), head)
        # The other transforms are for waveforms, and the embeddings have been through them.
        of_embeddings = DataSettings(mixup=settings.data.mixup, balance=settings.data.balance)
        unlabeled = [embeddings.embed(clips, "training") for clips in data.unlabeled]
        clips = data.joined([train, *unlabeled])
        source = ClipSource(clips, of_embeddings, transforms=[augmented] if augmented else [])
        return FitData(Precomputed(source, head), valid)

    def parameter_groups(self, settings: ResolvedSettings) -> list[ParameterGroup]:
        freeze_epochs = settings.flags.freeze_epochs
        if freeze_epochs is None:
            return []
        thawing = ParameterGroup(
            self._backbone,
            learning_rate_scale=settings.flags.backbone_learning_rate_scale,
            start_step=freeze_epochs * settings.epoch_steps,
        )
        return [thawing]

    def summary(self, settings: ResolvedSettings) -> dict[str, str]:
        backbone = self._backbone
        flags = settings.flags
        source = f"{flags.backbone}"
        if backbone.revision:
            source += f" at {backbone.revision[:10]}"
        embedding = f"{backbone.width:,} values"
        if backbone.frames:
            embedding = f"{backbone.frames:,} frames of {backbone.frame_width:,} values"
        if hasattr(backbone, "output_name"):
            embedding += f" from {backbone.output_name!r}"
        if backbone.peak is not None:
            embedding += f", of windows scaled to a peak of {backbone.peak:g}"
        if flags.freeze_epochs is not None:
            scale = flags.backbone_learning_rate_scale
            use = f"trained from epoch {flags.freeze_epochs + 1}, at {scale:g} times the rate"
        elif flags.cache_embeddings:
            use = "frozen, with cached embeddings"
            if self._augments:
                use += f", also of {flags.augmented_versions} augmented version(s)"
        else:
            use = "frozen"
        return {"Backbone": f"{source}, {embedding}; {use}"}

    def _set_sample_rate(self, sample_rate: int) -> None:
        stated = self._backbone.sample_rate
        if stated not in (None, sample_rate) and not self._backbone.rate_is_guessed:
            raise InputError(f"--backbone_sample_rate: the backbone states {stated} Hz.")
        self._backbone.sample_rate = sample_rate

    def _fit_backbone_to(self, train: RecordClips, given: TrainSettings) -> None:
        """Sets the backbone's sample rate if it has none, and whether it ignores silence.

        It ignores silence if clips are well short of the window, so that silence is padding.
        """
        backbone = self._backbone
        if not backbone.sample_rate:
            backbone.sample_rate = train.spec.schema.sample_rate
            log.warning(
                f"{given.backbone} does not state its rate, so it gets audio at "
                f"{backbone.sample_rate} Hz. --backbone_sample_rate sets another."
            )
        if not given.init_from:  # An earlier run's head was trained with that run's setting.
            length = np.percentile(train.lengths, backbone.fill_percentile)
            backbone.ignores_silence = bool(length < _WELL_FILLED * train.spec.window)

    def _count_frames(self, spec: DataSpec, given: TrainSettings) -> int | None:
        """Returns the backbone's frames in a detector's window, or None for any other task."""
        if not spec.frame:
            return None
        backbone = self._backbone
        backbone.compute_output_shape((None, spec.window))  # It refuses a window that does not fit.
        frames = backbone.count_frames(spec.window)
        if frames > 1 or backbone.frame:
            return frames
        raise InputError(
            f"Detection needs an embedding for each frame, but {given.backbone} gives just one for "
            f"a window of {spec.window:,} samples. If it has frames, name that output with "
            "--backbone_output, or raise --window_seconds. Or take another backbone, or none."
        )

    def _uses_cache(self, given: TrainSettings, data: TrainingData) -> bool:
        """Tells whether to cache embeddings. By default, if they never change and fit the cache."""
        changes_frames = given.speed_change or given.tempo_change or given.overlay
        moves_labels = changes_frames and data.train.spec.frame
        if given.cache_embeddings and moves_labels:
            raise InputError(
                "With --tempo_change, --overlay or --speed_change a detector's labels change, so "
                "the embeddings cannot be cached. Add --nocache_embeddings."
            )
        if given.cache_embeddings is not None:
            return given.cache_embeddings
        if given.freeze_epochs is not None or given.gain_db or moves_labels:
            return False
        size = sum(
            embedding_cache.size_in_bytes(self._backbone, clips) for clips in data.training_sets
        )
        if self._augments:
            size *= 1 + (given.augmented_versions or _AUGMENTED_VERSIONS)
        if data.valid:
            size += embedding_cache.size_in_bytes(self._backbone, data.valid)
        if size <= cache.limit():
            return True
        log.warning(
            f"The embeddings would take {size / 1e9:.3g} GB, more than TFLOOP_CACHE_GB "
            f"({cache.limit() / 1e9:g}), so the backbone runs at every step."
        )
        return False

    def _batch_size(self, data: TrainingData, uses_cache: bool) -> int:
        """Returns the default batch size, reduced if the backbone has to run on every batch."""
        usual = defaults.usual_batch_size(sum(map(len, data.training_sets)))
        if uses_cache:
            return usual
        fitting = self._backbone.windows_at_once(data.train.spec.window)
        return min(usual, max(fitting, _LEAST_BATCH_SIZE))

    def _embed_a_sample(self, group: ReplicaGroup, train: RecordClips) -> np.ndarray:
        """Returns the embeddings of the middle windows of some clips, spread over the set."""
        if train.spec.frame:
            return EmbeddingCache(group, self._backbone).sample_of_frames(train, _SAMPLE_OF_FRAMES)
        stride = math.ceil(len(train) / _SAMPLE_WITHOUT_CACHE)
        sample = train.subset(np.arange(0, len(train), stride))
        sample.spec = dataclasses.replace(sample.spec, pooling="center")
        embedded = EmbeddingCache(group, self._backbone).embed(sample, "sample")
        return embedded.sample(_SAMPLE_WITHOUT_CACHE)


def _augmented_versions(settings: ResolvedSettings, spec: DataSpec) -> AugmentedVersions | None:
    """Returns the versions of each training window to cache, or None if nothing augments them."""
    transforms = choice.acoustic_transforms(settings.data, spec)
    transforms += choice.ready_for(spec, settings.users_transforms)
    count = settings.flags.augmented_versions
    if not transforms or not count:
        return None
    return AugmentedVersions(transforms, count, settings.flags.seed, spec.window)


def _load_backbone(request: TrainingRequest) -> Backbone:
    """Loads the backbone from the resumed or `--init_from` run, or else from `--backbone`.

    A run's own copy is preferred, since the original source may be unreachable.
    """
    settings = request.settings
    earlier = request.resumed or request.earlier
    if not earlier:
        return _from_source(settings, settings.backbone_output)
    try:
        return _backbone_of_run(earlier, "last" if request.resumed else "best")
    except LostFrozen:
        log.warning(f"The frozen weights of {earlier.place} are lost. Loading them anew.")
    return _from_source_as_in(earlier, settings)


def _from_source(settings: TrainSettings, output: str | None) -> Backbone:
    """Loads the model that `--backbone` names, with `output` as its embedding."""
    assert settings.backbone
    return pretrained(settings.backbone, revision=settings.backbone_revision, output=output)


def _from_source_as_in(run: StoredRun, settings: TrainSettings) -> Backbone:
    """Loads a run's backbone from its source, with the output and the audio that the run chose."""
    config = load_model.layer_config(run, "backbone") or {}
    interface = config.get("config", {}).get("interface")
    if not interface:
        return _from_source(settings, settings.backbone_output)
    backbone = _from_source(settings, interface["output"])
    backbone.sample_rate = interface["sample_rate"]
    backbone.peak = interface.get("peak")
    return backbone


def _backbone_of_run(run: StoredRun, which: str) -> Backbone:
    """Rebuilds a run's backbone, with the "best" or the "last" weights."""
    weights = run.folder.weights(which)
    backbone = load_model.rebuild_layer(run, "backbone")
    if not backbone.trainable:  # That run kept it frozen, but this one may train it.
        backbone.thaw()
    # The backbone comes first in the model, and so do its weights.
    its_values = weights.values[: len(backbone.weights)]
    load_model.assign_weights(backbone, weights._replace(values=its_values))
    return backbone


def _standardize(head: keras.Model, embeddings: np.ndarray) -> None:
    """Sets the head's first layer, so that it gives such embeddings zero mean and unit variance."""
    embeddings = embeddings.reshape(-1, embeddings.shape[-1])  # Each frame counts as one.
    finite = embeddings[np.isfinite(embeddings).all(axis=1)]
    if not len(finite):
        raise InputError("The training clips hold NaN or infinity.")
    mean = finite.mean(axis=0, dtype=float)
    variance = finite.var(axis=0, dtype=float)
    # The floor keeps a dimension that hardly varies here from being amplified in other clips.
    floor = 0.01 * np.median(variance[variance > 0]) if variance.any() else 1
    head.get_layer("standardized").set_weights([mean, variance + floor])
