"""The ways to train a model: from scratch, which is here, or on a backbone, in `backbone/`."""

import abc
from typing import NamedTuple

import keras

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clip_source import ClipSource
from tfloop.data.spec import DataSpec, ModelInput
from tfloop.experiment import model_building
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import load_model
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.training.defaults import ResolvedSettings
from tfloop.experiment.training.training_data import TrainingData
from tfloop.experiment.user_code import ModelFunction
from tfloop.loop.feed_factory import Precomputed
from tfloop.loop.state.parameter_groups import ParameterGroup


class FitData(NamedTuple):
    """The training and validation data, as `Trainer.fit` takes them."""

    train: ClipSource | Precomputed
    valid: ClipSource | Precomputed | None


class Approach(abc.ABC):
    """All that differs between training from scratch and training on a backbone.

    The *classifier* is the part of the model that `--model` names. From scratch, it is all of it.
    """

    @property
    def model_input(self) -> ModelInput | None:
        """The sample rate and lengths that the backbone requires, or None if there is none."""
        return None

    def adapt_to_data(self, given: TrainSettings, data: TrainingData) -> TrainSettings:
        """Adapts to the data, and returns `given` with this approach's defaults for unset flags."""
        return given

    @abc.abstractmethod
    def new_classifier(
        self, settings: ResolvedSettings, spec: DataSpec, function: ModelFunction | None
    ) -> keras.Model:
        """Builds the part of the model that `--model` names: a backbone's head, or the whole model.

        `function` is the user's model function, if it was given as an object.
        """

    @abc.abstractmethod
    def stored_classifier(self, run: StoredRun) -> keras.Model:
        """Rebuilds a backbone's head or the whole model from a run's config, with fresh weights."""

    def whole_model(self, classifier: keras.Model, spec: DataSpec) -> keras.Model:
        """Returns the model from windows to outputs that ends in `classifier`."""
        return classifier

    def fit_data(
        self,
        group: ReplicaGroup,
        model: keras.Model,
        settings: ResolvedSettings,
        data: TrainingData,
    ) -> FitData:
        """Returns the training and validation data for `Trainer.fit`. Every worker must call it."""
        valid = ClipSource(data.valid) if data.valid else None
        clips = data.joined(data.training_sets)
        train = ClipSource(clips, settings.data, transforms=settings.users_transforms)
        return FitData(train, valid)

    def parameter_groups(self, settings: ResolvedSettings) -> list[ParameterGroup]:
        """Returns the groups of layers that have their own learning rate, or are thawed later."""
        return []

    def summary(self, settings: ResolvedSettings) -> dict[str, str]:
        """Returns extra lines, by heading, for the summary that is printed before training."""
        return {}


class FromScratch(Approach):
    """Trains a whole model from random weights."""

    def new_classifier(
        self, settings: ResolvedSettings, spec: DataSpec, function: ModelFunction | None
    ) -> keras.Model:
        return model_building.whole_model(
            settings.model, spec, spec_augment=settings.flags.spec_augment, function=function
        )

    def stored_classifier(self, run: StoredRun) -> keras.Model:
        return load_model.rebuild(run)
