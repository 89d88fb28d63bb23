"""`Run`: all that the commands do, from Python.

TensorFlow is imported where it is first needed, so that a finished run is known at once.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfloop import storage
from tfloop.errors import InputError
from tfloop.experiment import user_code
from tfloop.experiment.settings import (
    EvaluateSettings,
    ExportSettings,
    PredictSettings,
    TrainSettings,
)
from tfloop.experiment.stored import stored_flags
from tfloop.experiment.training import preflight
from tfloop.run_dir import history
from tfloop.run_dir.folder import RunFolder
from tfloop.settings import parser
from tfloop.storage import files

if TYPE_CHECKING:
    from tfloop.experiment.inference.results import Embeddings, EvaluationResult, Predictions
    from tfloop.experiment.stored.stored_model import StoredModel


class Run:
    """A stored run, whether a command or a `Trainer` made it.

    Its methods take the flags of the command of the same name, as keywords with Python values.
    Where a command exits, they raise `InputError`, `RunError` or `Interrupted`.

    Args:
        model_dir: The run's folder, as a path or a URL.
        model: For a model that Keras cannot rebuild from its config: that model, which gets the
            run's weights, or the function that `train` was given.
        task: For a task or a loss of your own, which a run does not store.
    """

    def __init__(
        self, model_dir: str | os.PathLike[str], *, model: Any = None, task: Any = None
    ) -> None:
        self._folder, self._given = RunFolder(model_dir), user_code.Objects(model, task)
        self._folder.require_run("model_dir")
        self._loaded: tuple[Any, StoredModel] | None = None

    @classmethod
    def train(
        cls,
        *,
        flagfile: str | os.PathLike[str] | None = None,
        callbacks: Sequence[Any] = (),
        **flags: Any,
    ) -> "Run":
        """Trains or continues a run. The process's seeds and precision policy stay as they were.

        With `folds`, it returns the run of the last fold that it trained.

        Args:
            flagfile: A file of flags, such as the data.cfg that `prepare_data` writes.
            callbacks: `tfloop.Callback` or Keras callback objects, or names as for the flag.
            **flags: Those of `train`, which overrule the file's. `model` also takes a function
                `(input_shape, num_classes)`, and `task` a `tfloop.Task`.
        """
        objects = {}
        for name in ("model", "task"):
            if not isinstance(flags.get(name), str | None):
                objects[name], flags[name] = flags[name], user_code.name_of(flags[name])
        _check_objects(**objects)
        callbacks = [callbacks] if isinstance(callbacks, str) else list(callbacks)
        if names := [callback for callback in callbacks if isinstance(callback, str)]:
            flags["callbacks"] = names
        own = [callback for callback in callbacks if not isinstance(callback, str)]
        flags["flagfile"] = flagfile
        settings = parser.from_keywords(TrainSettings, flags, stored_flags.inherited)
        return cls(preflight.run(settings, user_code.Objects(**objects, callbacks=own)), **objects)

    @property
    def model_dir(self) -> Path | str:
        """The run's folder: a Path, or its URL."""
        return self._folder.place

    @property
    def history(self) -> list[dict[str, float]]:
        """The figures of each epoch, as `Trainer.fit` returns them."""
        rows = [row for row in history.read(self._fresh().metrics) if row.pop("event") == "epoch"]
        return [
            {
                k: float("nan") if v is None else v
                for k, v in row.items()
                if k not in history.TIMINGS
            }
            for row in rows
        ]

    @property
    def settings(self) -> dict[str, Any]:
        """Every flag as it was resolved; for a `Trainer`'s run, its options."""
        from tfloop.experiment.stored.run_report import settings_of

        return settings_of(self._fresh())

    @property
    def class_names(self) -> list[str]:
        """The columns of the scores. They are numbers for data that had no names."""
        if self._fresh().data_spec.exists():
            return files.read_json(self._folder.data_spec)["classes"]["names"]
        count = files.read_json(self._folder.model)["task"].get("num_classes")
        return list(map(str, range(count))) if count else self._model("best", None).class_names

    def evaluate(self, data: Any, **flags: Any) -> "EvaluationResult":
        """Exact figures with bootstrap intervals, as a dict that also has `per_class`.

        Args:
            data: TFRecord files, folders or globs, or anything that `Trainer.evaluate` takes.
            **flags: Those of `evaluate`, such as `weights`, `resamples` or `tune_thresholds`. The
                page is written only if `report` names a file.
        """
        from tfloop.experiment.inference import evaluating

        settings, data = self._settings(EvaluateSettings, data, flags)
        for flag in ("per_class", "report"):
            if (path := getattr(settings, flag)) and storage.names_folder(path):
                raise InputError(f"--{flag}={path} is a folder. Name a file.")
        stored = self._model(settings.weights, settings.cpu_replicas)
        result = evaluating.evaluate(stored, data, settings)
        if settings.report:
            self.report(result, settings.report)
        return result

    def predict(self, data: Any, **flags: Any) -> "Predictions":
        """An object with `ids` and `scores`: a row of probabilities a clip, in input order.

        Args:
            data: Audio or TFRecord files, folders or globs, or what `Trainer.predict` takes.
            **flags: Those of `predict`, such as `per_window`. A CSV file is written only if
                `output` names one.
        """
        from tfloop.experiment.inference import predicting

        settings, data = self._settings(PredictSettings, data, flags)
        if settings.embeddings:
            raise InputError("From Python, Run.embed gives the embeddings.")
        return predicting.predict(
            self._model(settings.weights, settings.cpu_replicas), data, settings
        )

    def embed(self, data: Any, **flags: Any) -> "Embeddings":
        """An object with `ids` and `embeddings`: what the classifier takes, a row a clip.

        Args:
            data: As for `predict`.
            **flags: Those of `predict`. An .npz file is written only if `output` names one.
        """
        from tfloop.experiment.inference import predicting

        settings, data = self._settings(PredictSettings, data, flags)
        return predicting.embed(
            self._model(settings.weights, settings.cpu_replicas), data, settings
        )

    def export(self, output: str | os.PathLike[str], **flags: Any) -> Path | str:
        """Writes the model for use without tfloop, and returns its path or URL.

        Args:
            output: A folder for a SavedModel, or a .tflite or .keras file.
            **flags: Those of `export`: `format` and `weights`.
        """
        import tensorflow as tf

        from tfloop.experiment.inference import exporting
        from tfloop.experiment.stored.stored_model import StoredModel

        flags |= {"model_dir": self.model_dir, "output": output}
        settings = parser.from_keywords(ExportSettings, flags)
        path, kind = exporting.destination(settings)
        with tf.device("CPU:0"):
            stored = StoredModel(
                self._fresh(), settings.weights, tf.distribute.get_strategy(), self._given
            )
            exporting.export(stored, path, kind)
        return path

    def report(
        self, data: Any = None, output: str | os.PathLike[str] | None = None, **flags: Any
    ) -> Path | str:
        """Writes the HTML page, and returns its path or URL.

        Args:
            data: What `evaluate` takes or returns. Without it the page has only the training.
            output: By default report.html in the run's folder.
            **flags: Those of `evaluate`.
        """
        from tfloop.experiment.inference import results
        from tfloop.experiment.stored import run_report

        if output and storage.is_url(output) and storage.names_folder(output):
            raise InputError(f"{output} is a folder. Name a file.")
        folder = self._fresh()
        if data is None:
            page = run_report.page_of(folder, None, "", folder.weights("best").header)
        else:
            done = (
                data if isinstance(data, results.EvaluationResult) else self.evaluate(data, **flags)
            )
            page = run_report.page_of(folder, done.assessment, done.scored_on, done.best)
        if output:
            target = os.path.expanduser(output)
            with storage.output(target) as path:
                files.write_text(path, page)
        else:
            target = storage.shown(folder.report)
            with folder.publishing(folder.report):
                files.write_text(folder.report, page)
        return target if storage.is_url(target) else Path(target)

    def __repr__(self) -> str:
        return f"Run({str(self.model_dir)!r})"

    def _repr_html_(self) -> str:
        from tfloop.report import page

        return page.fragment(str(self.model_dir), history.read(self._fresh().metrics))

    def _fresh(self) -> RunFolder:
        self._folder.refresh()
        return self._folder

    def _settings(self, kind: Any, data: Any, flags: dict[str, Any]) -> tuple[Any, Any]:
        """A command's settings, and the data unless it is the files that these name."""
        parts = data if isinstance(data, list | tuple) and data else [data]
        named = all(isinstance(part, str | os.PathLike) for part in parts)
        flags = {**flags, "model_dir": self.model_dir, "files": data if named else "data"}
        return parser.from_keywords(kind, flags), None if named else data

    def _model(self, weights: str, cpu_replicas: int | None) -> "StoredModel":
        from tfloop.cluster.strategy import local_strategy
        from tfloop.experiment.stored.stored_model import StoredModel

        folder = self._fresh()
        stored = [path for path in (folder.best, *folder.checkpoints.paths()[:1]) if path.exists()]
        key = weights, cpu_replicas, storage.file_versions(map(str, stored))
        # A model of the user's may have been given other weights in between.
        if not self._loaded or self._loaded[0] != key or hasattr(self._given.model, "weights"):
            self._loaded = (
                key,
                StoredModel(folder, weights, local_strategy(cpu_replicas), self._given),
            )
        return self._loaded[1]


def _check_objects(model: Any = None, task: Any = None) -> None:
    if model is not None and (hasattr(model, "weights") or not callable(model)):
        raise InputError(
            "model= takes a name or a function (input_shape, num_classes), which builds the model "
            f"on the run's devices; not {model!r}. A Trainer takes a model that is already built."
        )
    if isinstance(task, type) or (task is not None and not hasattr(task, "weighted_losses")):
        raise InputError(
            f"task= takes a name or a Task object, such as MultiLabel(50), not {task!r}."
        )
