"""The ways to train a model: from scratch, which is here, or on a backbone, in `backbone/`."""

import abc
from typing import NamedTuple

import keras

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.spec import DataSpec, ModelInput
from tfloop.data.tfrecords import ClipSource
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
        """What the model asks of the audio, or None if the model is made to fit the audio."""
        return None

    def adapt_to_data(self, given: TrainSettings, data: TrainingData) -> TrainSettings:
        """Adapts this approach to the data, and returns the settings with its own defaults."""
        return given

    @abc.abstractmethod
    def new_classifier(
        self, settings: ResolvedSettings, spec: DataSpec, function: ModelFunction | None
    ) -> keras.Model:
        """Builds the classifier. `function` is the user's, if it was given as an object."""

    @abc.abstractmethod
    def stored_classifier(self, run: StoredRun) -> keras.Model:
        """Builds the classifier from a run's stored config, with fresh weights."""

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
        """Makes the clips ready for `fit`. Every worker must call it."""
        valid = ClipSource(data.valid) if data.valid else None
        return FitData(ClipSource(data.train, settings.data), valid)

    def parameter_groups(self, settings: ResolvedSettings) -> list[ParameterGroup]:
        """Returns the layers that have a learning rate or a first step of their own."""
        return []

    def summary(self, settings: ResolvedSettings) -> dict[str, str]:
        """Returns further lines for the summary that a job begins with, by their headings."""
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
