"""`--backbone`: a pretrained encoder under a new head, frozen or thawed."""

import dataclasses

import keras
import numpy as np

from tfloop.audio.backbones.backbone import Backbone, backbone_of
from tfloop.audio.backbones.loading import pretrained
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import cache
from tfloop.data.clips.clips import Clips, RecordClips
from tfloop.data.spec import ModelInput
from tfloop.errors import InputError, log
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import model_loading
from tfloop.experiment.training import embedding_cache
from tfloop.loop.state import layer_state
from tfloop.loop.state.parameter_groups import ParameterGroup
from tfloop.run_dir.folder import RunFolder
from tfloop.run_dir.frozen import LostFrozen

_LONGEST_SECONDS = 10
# How many clips give the embeddings' mean and variance, with the cache and without.
_CACHED_SAMPLE, _SAMPLE = 8192, 512


def backbone_for(settings: TrainSettings, resumed: RunFolder | None) -> Backbone:
    """With its weights. A run's own copy comes before the source, which may be out of reach."""
    earlier = resumed or (settings.init_from and RunFolder(settings.init_from))
    backbone = None
    if earlier:
        try:
            backbone = _stored(earlier, "last" if resumed else "best")
        except LostFrozen:
            log.warning(f"The frozen weights of {earlier.place} are lost. Loading them anew.")
    backbone = backbone or pretrained(
        settings.backbone or "",
        revision=settings.backbone_revision,
        output=settings.backbone_output,
    )
    if rate := settings.backbone_sample_rate:
        if backbone.sample_rate not in (None, rate):
            raise InputError(
                f"--backbone_sample_rate: the backbone states {backbone.sample_rate} Hz."
            )
        backbone.sample_rate = rate
    if settings.freeze_epochs is None:
        backbone.trainable = False
    elif not backbone.trainable_weights:
        raise InputError(
            f"--freeze_epochs: {settings.backbone} has no weights that can be trained. Those of a "
            "SavedModel are fixed; a .keras file's must be saved as trainable."
        )
    return backbone


def _stored(folder: RunFolder, which: str) -> Backbone:
    weights = folder.weights(which)
    backbone = model_loading.rebuild_part(folder, "backbone")
    if not backbone.trainable:  # That run kept it frozen, which this one need not.
        backbone.thaw()
    layer_state.restore(backbone, weights.layer_state)  # It comes first in the model.
    backbone.set_weights(weights.values[: len(backbone.weights)])
    layer_state.refresh(backbone)
    return backbone


def input_of(backbone: Backbone) -> ModelInput:
    return ModelInput(backbone.sample_rate, _LONGEST_SECONDS, backbone.shortest, backbone.longest)


def resolved(
    settings: TrainSettings, backbone: Backbone, train: RecordClips, valid: RecordClips | None
) -> TrainSettings:
    """Fits backbone and settings to each other and the data, before `recipe` fills in the rest."""
    if not backbone.sample_rate:
        backbone.sample_rate = rate = train.spec.schema.sample_rate
        log.warning(
            f"{settings.backbone} does not state its rate, so it gets audio at {rate} Hz. "
            "--backbone_sample_rate sets another."
        )
    if not settings.init_from:
        backbone.ignores_silence = bool(np.median(train.lengths) < 0.9 * train.spec.window)
    cached, frozen = settings.cache_embeddings, settings.freeze_epochs is None
    if cached is None and (cached := frozen and not settings.gain_db):
        needed = embedding_cache.size(backbone, train, valid)
        if not (cached := needed <= cache.limit()):
            log.warning(
                f"The embeddings would take {needed / 1e9:.3g} GB, more than TFLOOP_CACHE_GB "
                f"({cache.limit() / 1e9:g}), so the backbone runs at every step."
            )
    return dataclasses.replace(
        settings,
        cache_embeddings=cached,
        backbone_revision=settings.backbone_revision or backbone.revision,
    )


def embedded(
    group: ReplicaGroup,
    model: keras.Model,
    settings: TrainSettings,
    train: RecordClips,
    valid: RecordClips | None,
    among: RecordClips | None,
    fresh: bool,
) -> tuple[Clips, Clips | None]:
    """The clips to train and validate on. A `fresh` head is first set to the embeddings' scale."""
    backbone, head = backbone_of(model), model.get_layer("head")
    if not backbone or not (fresh or settings.cache_embeddings):
        return train, valid
    store = embedding_cache.EmbeddingCache(group, backbone, head)
    if not settings.cache_embeddings:
        few = train.subset(np.arange(0, len(train), -(-len(train) // _SAMPLE)))
        few.spec = dataclasses.replace(few.spec, pooling="center")
        _standardize(head, store.of(few, "sample").sample(_SAMPLE))
        return train, valid
    cached = store.of(train, "training", among)
    if fresh:
        _standardize(head, cached.sample(_CACHED_SAMPLE))
    return cached, valid and store.of(valid, "validation", among)


def _standardize(head: keras.Model, embeddings: np.ndarray) -> None:
    finite = embeddings[np.isfinite(embeddings).all(1)]
    if not len(finite):
        raise InputError("The training clips hold NaN or infinity.")
    variance = finite.var(0, dtype=float)
    # A value that hardly varies in these clips must not be blown up in others.
    floor = 0.01 * np.median(variance[variance > 0]) if variance.any() else 1
    head.get_layer("standardized").set_weights([finite.mean(0, dtype=float), variance + floor])


def parameter_groups(
    settings: TrainSettings, backbone: Backbone | None, steps: int
) -> list[ParameterGroup]:
    """An epoch has `steps` steps."""
    if not backbone or settings.freeze_epochs is None:
        return []
    scale, start = settings.backbone_learning_rate_scale, settings.freeze_epochs * steps
    return [ParameterGroup(backbone, learning_rate_scale=scale, start_step=start)]
