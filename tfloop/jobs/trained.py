"""A finished run as the later commands use it: its best model, and scores from that."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.strategy import local_strategy
from tfloop.data.clips import Clips
from tfloop.data.layout import Layout
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, log
from tfloop.jobs import building, loading, recipe, stored_flags
from tfloop.jobs.judging import Thresholds
from tfloop.loop import pooling
from tfloop.loop.trainer import Trainer
from tfloop.report.scored import Scored
from tfloop.run import files
from tfloop.run.folder import RunFolder


def layout_of(folder: RunFolder) -> Layout:
    layout = Layout.of_run(folder)
    if not layout:
        raise InputError(
            f"{folder.path} was not trained on TFRecords that tfloop read itself, so its input is "
            "unknown. Use tfloop.load_model from Python."
        )
    return layout


class Trained:
    """The model computes in float32, whatever it was trained in."""

    def __init__(
        self, folder: RunFolder, cpu_replicas: int | None = None, *, one_device: bool = False
    ) -> None:
        self.folder, self.layout = folder, layout_of(folder)
        assert self.layout.classes
        self.classes = self.layout.classes.names
        self.settings = stored_flags.read(folder)
        self.best, _ = folder.weights("best")
        self.thresholds = Thresholds.stored(folder, self.best["step"])
        strategy = tf.distribute.get_strategy() if one_device else local_strategy(cpu_replicas)
        with strategy.scope():
            self.model = loading.load_model(folder.path, model=self._rebuilt())
            self.task = recipe.make_task(self.layout, **files.read_json(folder.model)["task"])
            self.trainer = Trainer(self.model, keras.optimizers.SGD(), self.task, verbose=0)

    def _rebuilt(self) -> keras.Model:
        if self.settings and ":" in (self.settings.model or ""):
            try:
                model = building.build(self.settings, self.layout)
                building.warn_if_edited(self.settings, self.folder, model)
                return model
            except InputError as error:
                try:
                    model = loading.rebuild(self.folder, float32=True)
                except InputError:
                    raise InputError(
                        f"{error} If it has moved, mend {self.folder.flags}."
                    ) from None
                log.warning(f"{error} Using the model's stored config instead.")
                return model
        return loading.rebuild(self.folder, float32=True)


def probabilities(
    trainer: Trainer, clips: Clips, batch_size: int, pooled: bool = True
) -> Iterator[np.ndarray]:
    """float64 rows, a few at a time, in input order: one a clip, or else one a window."""
    for outputs in trainer._predictions(ClipSource(clips, pooled=pooled), batch_size):
        rows: Any = outputs[:, None] if outputs.ndim == 1 else outputs
        yield pooling.probabilities(trainer.task, tf.constant(rows, tf.float64)).numpy()


def score(trainer: Trainer, clips: Clips, batch_size: int) -> Scored:
    classes = clips.layout.classes
    assert classes and clips.labels
    labels = clips.labels.dense(np.arange(len(clips)))
    if classes.task == "multiclass":
        labels = labels.argmax(1)[:, None] == np.arange(labels.shape[1])
    rows = np.concatenate(list(probabilities(trainer, clips, batch_size)))
    return Scored(classes.task, classes.names, clips.ids(), labels >= 0.5, rows)
