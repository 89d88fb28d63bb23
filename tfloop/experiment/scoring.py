"""A finished run as the later commands use it: its best model, and scores from that."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.cluster.strategy import local_strategy
from tfloop.data.clips import Clips
from tfloop.data.spec import DataSpec
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, log
from tfloop.experiment import model_building, model_loading, recipe, stored_flags
from tfloop.experiment.run_report import Thresholds
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.sources import Sources
from tfloop.progress import progress
from tfloop.report.disk_matrix import DiskMatrix
from tfloop.report.scored import Scored
from tfloop.run import files
from tfloop.run.folder import RunFolder


def spec_of(folder: RunFolder, resuming: bool = False) -> DataSpec:
    spec = DataSpec.of_run(folder)
    if not spec:
        raise InputError(
            f"{folder.path} was not trained on TFRecords that tfloop read itself, so its input is "
            "unknown. Use tfloop.load_model from Python."
        )
    return spec if resuming else dataclasses.replace(spec, skips_nan=True)


class Trained:
    """The model computes in float32, whatever it was trained in."""

    def __init__(
        self,
        folder: RunFolder,
        which: str,
        cpu_replicas: int | None = None,
        *,
        one_device: bool = False,
    ) -> None:
        self.folder, self.spec = folder, spec_of(folder)
        assert self.spec.classes
        self.classes = self.spec.classes.names
        self.settings = stored_flags.read(folder)
        self.which, weights = which, folder.weights(which)
        self.best = weights.header
        self.thresholds = Thresholds.stored(folder, self.best["step"]) if which == "best" else None
        strategy = tf.distribute.get_strategy() if one_device else local_strategy(cpu_replicas)
        with strategy.scope():
            self.model = model_loading.with_weights(self._rebuilt(), folder, weights)
            self.task, self.knows_loss = self._task()
            self.evaluator = Evaluator(ReplicaGroup(strategy), self.model, self.task)

    def _task(self) -> tuple[Any, bool]:
        """The run's task, and whether that has the loss that the run had."""
        keywords = files.read_json(self.folder.model)["task"]
        if "loss" not in keywords and not self.settings:
            log.warning(
                f"{self.folder.path} does not record its loss. The built-in one is assumed."
            )
        loss = keywords.pop("loss", None)
        if isinstance(loss, dict):
            keywords["loss"] = keras.losses.deserialize(loss)
        return recipe.make_task(self.spec, **keywords), not isinstance(loss, str)

    def _rebuilt(self) -> keras.Model:
        if self.settings and ":" in (self.settings.model or ""):
            try:
                model = model_building.build(self.settings, self.spec)
                model_building.warn_if_edited(self.settings, self.folder, model)
                return model
            except InputError as error:
                try:
                    model = model_loading.rebuild(self.folder, float32=True)
                except InputError:
                    raise InputError(
                        f"{error} If it has moved, mend {self.folder.flags}."
                    ) from None
                log.warning(f"{error} Using the model's stored config instead.")
                return model
        return model_loading.rebuild(self.folder, float32=True)


def feed_of(evaluator: Evaluator, use: str, data: Any, batch_size: int) -> Any:
    return Sources(evaluator.group, evaluator.model, evaluator.task, None, None).feed(
        use, data, batch_size
    )


def probabilities(
    evaluator: Evaluator, clips: Clips, batch_size: int, pooled: bool = True
) -> Iterator[np.ndarray]:
    """float64 rows, a few at a time, in input order: one a clip, or else one a window."""
    for outputs in evaluator.predict(
        feed_of(evaluator, "predict", ClipSource(clips, pooled=pooled), batch_size)
    ):
        rows: Any = outputs[:, None] if outputs.ndim == 1 else outputs
        yield evaluator.task.to_scores(tf.constant(rows, tf.float64)).numpy()


def score(evaluator: Evaluator, clips: Clips, batch_size: int) -> Scored:
    classes = clips.spec.classes
    assert classes and clips.labels
    labels, scores = DiskMatrix(len(classes.names), bool), DiskMatrix(len(classes.names), float)
    tell = progress(len(clips), "clips scored")
    for rows in probabilities(evaluator, clips, batch_size):
        truth = clips.labels.dense(np.arange(len(rows)) + len(scores))
        if classes.exclusive:
            truth = truth.argmax(1)[:, None] == np.arange(truth.shape[1])
        labels.append(truth >= 0.5)
        scores.append(rows)
        tell(len(scores))
    return Scored(classes.task, classes.names, clips.ids(), labels, scores)
