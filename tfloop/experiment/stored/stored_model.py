"""A run's model and task, put together again for scoring or export."""

import copy
from typing import Any

import keras
import tensorflow as tf

from tfloop import storage, tasks
from tfloop.audio.backbones.backbone import backbone_of
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.feeds.feed import Feed
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, log
from tfloop.experiment import user_code
from tfloop.experiment.inference.embedding import ClassifierInputs
from tfloop.experiment.stored import model_building, model_loading, stored_flags
from tfloop.experiment.stored.run_report import Thresholds
from tfloop.experiment.training import defaults
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.feed_factory import FeedFactory
from tfloop.run_dir import history
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import files


class StoredModel:
    """A model that is rebuilt computes in float32, whatever it was trained in.

    Attributes:
        knows_loss: False if the run's loss was code of the user's that is not at hand.
    """

    def __init__(
        self,
        folder: RunFolder,
        which: str,
        strategy: tf.distribute.Strategy,
        given: user_code.Objects,
    ) -> None:
        self.folder, self.which, self.settings = folder, which, stored_flags.read(folder)
        weights, self.described = folder.weights(which), files.read_json(folder.model)
        self.spec, self.best, self.knows_loss = DataSpec.of_run(folder), weights.header, True
        if isinstance(given.model, keras.Layer):
            made_in = (getattr(w.value, "distribute_strategy", None) for w in given.model.weights)
            strategy = next(made_in, None) or tf.distribute.get_strategy()
        with strategy.scope(), model_loading.precision("float32"):
            self.model = model_loading.with_weights(self._model(given.model), folder, weights)
        self.task = given.task or self._task()
        group = ReplicaGroup(strategy)
        self._tf32 = self.settings.tf32 if self.settings else True
        self.evaluator = Evaluator(group, self.model, self.task, tf32=self._tf32)
        self._feeds = FeedFactory(group, self.model, self.task, None, folder)

    @property
    def class_names(self) -> list[str]:
        if self.spec and self.spec.classes:
            return self.spec.classes.names
        return [str(number) for number in range(getattr(self.task, "num_classes", 0))]

    @property
    def thresholds(self) -> Thresholds | None:
        return Thresholds.stored(self.folder, self.best["step"]) if self.which == "best" else None

    def feed(self, use: str, data: Any, batch_size: int) -> Feed:
        if self.spec and (backbone := backbone_of(self.model)):
            most = backbone.rows_at_once(self.spec.window) * self.evaluator.group.replicas
            batch_size = min(batch_size, most)
        return self._feeds.feed(use, data, batch_size)

    def embedder(self) -> "StoredModel":
        """The same, with what its classifier takes as the outputs."""
        twin, group = copy.copy(self), self.evaluator.group
        twin.task = ClassifierInputs(self.task)
        twin.evaluator = Evaluator(group, self.model, twin.task, tf32=self._tf32)
        return twin

    def _model(self, given: Any) -> keras.Model:
        settings, spec = self.settings, self.spec
        if isinstance(given, keras.Layer):
            return given
        if given is not None:
            if not (spec and spec.classes):
                raise InputError("For a run on data of your own, model= must be a Keras model.")
            if settings and settings.backbone:
                return model_building.build(settings, spec, given, self._backbone())
            return given(spec.input_shape, len(spec.classes.names))
        if not (settings and spec and user_code.is_code(settings.model)):
            return model_loading.rebuild(self.folder, float32=True)
        try:
            model = model_building.build(settings, spec, None, self._backbone())
            model_building.warn_if_edited(settings, self.folder, model)
            return model
        except InputError as error:
            unnamed = (settings.model or "").startswith(user_code.FROM_PYTHON)
            try:
                model = model_loading.rebuild(self.folder, float32=True)
            except InputError:
                mend = f" If it has moved, mend {storage.shown(self.folder.flags)}."
                raise InputError(f"{error}" + mend * (not unnamed)) from None
            if not unnamed:
                log.warning(f"{error} Using the model's stored config instead.")
            return model

    def _backbone(self) -> Any:
        has_one = self.settings and self.settings.backbone
        return model_loading.rebuild_part(self.folder, "backbone") if has_one else None

    def _task(self) -> tasks.Task:
        name, classes = (
            (self.settings and self.settings.task) or "",
            self.spec and self.spec.classes,
        )
        if classes and user_code.is_code(name) and not name.startswith(user_code.FROM_PYTHON):
            return defaults.named_task(name, len(classes.names))
        config, kind = self.described["task"], self.described.get("task_class")
        self.knows_loss = not isinstance(config.get("loss"), str)
        if self.described.get("own_forward"):
            log.warning(
                "The run's task had a `forward` of its own, which is not used. Give Run the task."
            )
        if classes and kind in (None, "Task"):  # Format 1 names no task; the labels tell.
            if kind:
                log.warning(
                    "The run's own task is not stored, so its outputs are taken for "
                    f"{classes.task} logits. Give Run the task, or train with --task=file.py:name."
                )
            kind = type(tasks.for_labels(classes.task, len(classes.names))).__name__
            config = {**config, "num_classes": len(classes.names)}
        elif kind is None:
            kind, config = self._by_figures(config)
        if "loss" not in config and not self.settings:
            log.warning(
                f"{self.folder.place} does not record its loss. The built-in one is assumed."
            )
        return tasks.from_stored(kind, config)

    def _by_figures(self, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """For a run of format 1 on data of the user's: the task that logs what it logged."""
        logged = set().union(*history.read(self.folder.metrics))
        if "class_weights" not in config or not {"f1", "auc_pr"} <= logged:
            self.knows_loss = False
            return "Task", {"loss": ""}
        width = self.model(model_loading.blank_inputs(self.described)).shape[1:].num_elements()
        kind = "Binary" if width == 1 else "MultiClass" if "accuracy" in logged else "MultiLabel"
        return kind, {**config, "num_classes": width}
