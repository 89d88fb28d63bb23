"""`Run`: all that the commands do, from Python.

TensorFlow is imported where it is first needed, so `Run.train` returns at once for a finished run.
"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from typing_extensions import Unpack

from tfloop import storage
from tfloop.errors import InputError
from tfloop.experiment import user_code
from tfloop.experiment.settings import (
    EvaluateSettings,
    ExportSettings,
    PredictSettings,
    ScoreSettings,
    TrainSettings,
)
from tfloop.experiment.stored import stored_flags
from tfloop.experiment.stored.stored_ensemble import Places, open_runs
from tfloop.experiment.training import preflight
from tfloop.experiment.user_code import ModelFunction, Objects
from tfloop.run_dir.history import TIMINGS
from tfloop.settings import parser
from tfloop.settings.keywords import (
    EvaluateKeywords,
    ExportKeywords,
    PredictKeywords,
    TrainKeywords,
)

if TYPE_CHECKING:
    import keras

    from tfloop.experiment.detection.finding import FoundEvent
    from tfloop.experiment.inference.evaluating import EvaluationResult
    from tfloop.experiment.inference.predictions import Embeddings, Predictions
    from tfloop.experiment.stored.load_predictor import StoredPredictor
    from tfloop.tasks import Task
    from tfloop.tracking.callback import Callback

Settings = TypeVar("Settings", bound=ScoreSettings)


class Run:
    """A stored run, whether a command or a `Trainer` made it; or an ensemble of runs.

    Its methods take the flags of the command of the same name, as keywords with Python values.
    Where a command exits, they raise `InputError`, `RunError` or `Interrupted`.

    Args:
        model_dir: The run's folder, as a path or a URL. A folder of folds, a list or a glob stands
            for the ensemble of those runs, whose scores are the mean of theirs.
        model: For a model that Keras cannot rebuild from its config: that model, which gets the
            run's weights, or the function that `train` was given.
        task: The run's task, if it or its loss is code of your own, which a run does not store.
    """

    def __init__(
        self,
        model_dir: Places,
        *,
        model: "ModelFunction | keras.Model | None" = None,
        task: "Task | None" = None,
    ) -> None:
        self._run = open_runs(model_dir)
        self._given = Objects(model, task)
        # The last predictor is cached. Its key holds the settings and file versions that made it.
        self._predictor: StoredPredictor | None = None
        self._predictor_key: object = None

    @classmethod
    def train(
        cls,
        *,
        flagfile: str | os.PathLike[str] | None = None,
        callbacks: "Sequence[Callback | keras.callbacks.Callback | str]" = (),
        **flags: Unpack[TrainKeywords],
    ) -> "Run":
        """Trains or continues a run. The process's seeds and precision policy stay as they were.

        Args:
            flagfile: A file of flags, such as the data.cfg that `prepare_data` writes.
            callbacks: `tfloop.Callback` or Keras callback objects, or names as for the flag.
            **flags: The flags of `train`, which overrule the file's. `model` also takes a function
                `(input_shape, num_classes)`, `task` a `tfloop.Task`, `teacher` a `Run`, and
                `transforms` objects of `tfloop.data.Transform`.

        Returns:
            The run. With `folds`, it is the run of the last fold that was trained.
        """
        keywords, objects = _separate_objects(flags, callbacks)
        keywords["flagfile"] = flagfile
        settings = parser.from_keywords(TrainSettings, keywords, stored_flags.inherited)
        model_dir = preflight.train(settings, objects)
        return cls(model_dir, model=objects.model, task=objects.task)

    @property
    def model_dir(self) -> Path | str:
        """The run's folder: a Path, or its URL. A list of runs gives one text with commas."""
        return self._run.place

    @property
    def history(self) -> list[dict[str, float]]:
        """The metrics of each epoch, as `Trainer.fit` returns them. An ensemble has none."""
        records = self._run.refreshed().records()
        return [_metrics_in(record) for record in records if record["event"] == "epoch"]

    @property
    def settings(self) -> dict[str, Any]:
        """The run's flags by name, defaults included; or the options of its `Trainer`."""
        return self._run.refreshed().settings_by_name()

    @property
    def class_names(self) -> list[str]:
        """The names of the scores' columns. They are numbers for data that had no names."""
        names = self._run.refreshed().class_names()
        return names or self._load_predictor(ScoreSettings()).class_names

    def evaluate(self, data: Any, **flags: Unpack[EvaluateKeywords]) -> "EvaluationResult":
        """Returns exact metrics with bootstrap intervals, as a dict that also has `per_class`.

        Args:
            data: TFRecord files, folders or globs, or anything that `Trainer.evaluate` takes.
            **flags: The flags of `evaluate`, such as `weights`, `resamples` or `tune_thresholds`.
                The page is written only if `report` names a file.
        """
        from tfloop.experiment.inference import evaluating

        settings = self._parse(EvaluateSettings, data, flags)
        evaluating.check_outputs(self._run, settings)
        return evaluating.evaluate(self._load_predictor(settings), settings, _none_if_paths(data))

    def predict(self, data: Any, **flags: Unpack[PredictKeywords]) -> "Predictions":
        """Returns an object with `ids` and `scores`: each clip's probabilities, in input order.

        Args:
            data: Audio or TFRecord files, folders or globs, or what `Trainer.predict` takes.
            **flags: The flags of `predict`, such as `per_window`. A CSV file is written only if
                `output` names one.
        """
        from tfloop.experiment.inference import predicting

        settings = self._parse(PredictSettings, data, flags)
        if settings.embeddings:
            raise InputError("From Python, Run.embed gives the embeddings.")
        return predicting.predict(self._load_predictor(settings), settings, _none_if_paths(data))

    def detect(self, recordings: Any, **flags: Unpack[PredictKeywords]) -> "list[FoundEvent]":
        """Returns the events that are found, each with `path`, `start`, `end`, `label` and `score`.

        They come recording by recording, in the order of their starts. Times are in seconds.

        Args:
            recordings: Audio or TFRecord files, folders or globs.
            **flags: The flags of `predict`, such as `threshold` or `min_event_seconds`. Tables are
                written only if `output` names a place: a CSV file, unless `events` says otherwise.
        """
        from tfloop.experiment.detection import finding
        from tfloop.experiment.inference import predicting

        settings = self._parse(PredictSettings, recordings, flags)
        predictor = self._load_predictor(settings)
        results = predicting.find_events(predictor, settings, _none_if_paths(recordings))
        return finding.by_name(results.found, predictor.class_names)

    def embed(self, data: Any, **flags: Unpack[PredictKeywords]) -> "Embeddings":
        """Returns an object with `ids` and `embeddings`: the classifying layer's input for a clip.

        Args:
            data: Anything that `predict` takes.
            **flags: The flags of `predict`. An .npz file is written only if `output` names one.
        """
        from tfloop.experiment.inference import predicting

        settings = self._parse(PredictSettings, data, flags)
        return predicting.embed(self._load_predictor(settings), settings, _none_if_paths(data))

    def export(self, output: str | os.PathLike[str], **flags: Unpack[ExportKeywords]) -> Path | str:
        """Writes the model for use without tfloop, and returns its path or URL.

        Args:
            output: A folder for a SavedModel, or a .tflite or .keras file.
            **flags: The flags of `export`, such as `format`, `quantize` and `per_window`.
        """
        from tfloop.experiment.inference import exporting

        keywords = {**flags, "model_dir": self.model_dir, "output": output}
        settings = parser.from_keywords(ExportSettings, keywords)
        return exporting.export(self._run.refreshed(), settings, self._given)

    def report(
        self,
        data: Any = None,
        output: str | os.PathLike[str] | None = None,
        **flags: Unpack[EvaluateKeywords],
    ) -> Path | str:
        """Writes the HTML page, and returns its path or URL.

        Args:
            data: What `evaluate` takes or returns. Without it the page has only the training.
            output: Where the page goes; by default report.html in the run's folder.
            **flags: The flags of `evaluate`.
        """
        from tfloop.experiment.inference import evaluating
        from tfloop.experiment.stored import run_report

        run = self._run.refreshed()
        if output:
            files = self._parse(EvaluateSettings, data, {}).files if _are_paths(data) else ()
            run_report.check_output("output", os.path.expanduser(output), run, files)
        if data is None:
            html = run_report.render(run, run.folder.weights("best").header)
            return run_report.write(run, html, output)
        if not isinstance(data, evaluating.EvaluationResult):
            data = self.evaluate(data, **flags)
        return evaluating.write_report(run, data, output)

    def __repr__(self) -> str:
        return f"Run({str(self.model_dir)!r})"

    def _repr_html_(self) -> str:
        """Returns the learning curves, which a notebook shows for a run or for each member."""
        from tfloop.report import page

        members = self._run.refreshed().members
        return "".join(page.fragment(str(run.place), run.records()) for run in members)

    def _parse(self, kind: type[Settings], data: Any, flags: Mapping[str, object]) -> Settings:
        """Returns settings of the class `kind`, from `flags`, this run's folder and `data`."""
        # `files` is required, so arrays or a Dataset get a dummy file name that is never opened.
        files = data if _are_paths(data) else "data"
        return parser.from_keywords(kind, {**flags, "model_dir": self.model_dir, "files": files})

    def _load_predictor(self, settings: ScoreSettings) -> "StoredPredictor":
        """Returns the run's predictor, which is reused while settings and weights are unchanged."""
        from tfloop.cluster.strategy import local_strategy
        from tfloop.experiment.stored.load_ensemble import load_predictor

        run = self._run.refreshed()
        archives = []
        for member in run.members:
            archives += [member.folder.best, *member.folder.checkpoints.paths()[:1]]
        versions = storage.file_versions([str(path) for path in archives if path.exists()])
        key = (settings.weights, settings.cpu_replicas, versions)
        # The user may have changed the weights of their own Keras model since the last call.
        is_users_model = hasattr(self._given.model, "weights")
        if self._predictor is None or key != self._predictor_key or is_users_model:
            strategy = local_strategy(settings.cpu_replicas)
            self._predictor = load_predictor(run, settings.weights, strategy, self._given)
            self._predictor_key = key
        return self._predictor


def _separate_objects(
    flags: Mapping[str, Any], callbacks: Sequence[Any]
) -> tuple[dict[str, Any], Objects]:
    """Splits the arguments of `Run.train` into flags and Python objects.

    A model or a task that is an object gets a name among the flags, which flags.cfg then holds.
    """
    keywords = dict(flags)
    if isinstance(flags.get("teacher"), Run):
        keywords["teacher"] = flags["teacher"].model_dir
    objects = {}
    for flag in ("model", "task"):
        if not isinstance(flags.get(flag), str | None):
            objects[flag] = flags[flag]
            keywords[flag] = user_code.name_of(flags[flag])
    _check_objects(**objects)
    lists = {"callbacks": callbacks, "transforms": keywords.pop("transforms", None) or ()}
    for flag, given in lists.items():
        items = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        names = [item for item in items if isinstance(item, str)]
        objects[flag] = [item for item in items if not isinstance(item, str)]
        if names:
            keywords[flag] = names
    return keywords, Objects(**objects)


def _check_objects(model: object = None, task: object = None) -> None:
    """Raises InputError unless `model` is a function and `task` a `Task` object, or None.

    It looks at attributes and not at classes, so that it need not import TensorFlow.
    """
    if model is not None and (hasattr(model, "weights") or not callable(model)):
        raise InputError(
            "model= takes a name or a function (input_shape, num_classes), which builds the model "
            f"on the run's devices; not {model!r}. A Trainer takes a model that is already built."
        )
    if isinstance(task, type) or (task is not None and not hasattr(task, "weighted_losses")):
        raise InputError(
            f"task= takes a name or a Task object, such as MultiLabel(50), not {task!r}."
        )


def _metrics_in(record: Mapping[str, Any]) -> dict[str, float]:
    """Returns a row of metrics.jsonl without its timings, and with NaN where JSON has null."""
    metrics = {}
    for name, value in record.items():
        if name != "event" and name not in TIMINGS:
            metrics[name] = math.nan if value is None else value
    return metrics


def _are_paths(data: Any) -> bool:
    """Tells whether `data` is one path or several, and not arrays or a Dataset."""
    if isinstance(data, list | tuple) and data:
        return all(isinstance(part, str | os.PathLike) for part in data)
    return isinstance(data, str | os.PathLike)


def _none_if_paths(data: Any) -> Any:
    """Returns `data`, or None if it is file paths, which are passed as `settings.files` instead."""
    return None if _are_paths(data) else data
