"""Keeps one MLflow run for a tfloop run, however many workers and restarts it has."""

import dataclasses
import importlib
import importlib.util
import os
import re
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfloop.errors import InputError, without_passwords
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import stored_files
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.delivery import Delivery, Record, scalars
from tfloop.util import lazy

if TYPE_CHECKING:
    from mlflow.entities import Run

_MLFLOW_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_IDENTITY_TAG = "tfloop.run"  # By it, a resumed run finds its MLflow run again.
_RECORD_COUNT_TAG = "tfloop.records"  # It says how many records the MLflow run has.
_DEFAULT_EXPERIMENT_ID = "0"
_LONGEST_PARAM = 500


@dataclasses.dataclass(frozen=True)
class _Settings:
    """The arguments of `MLflow`, with the environment's defaults filled in."""

    uri: str
    experiment: str | None
    run_name: str | None
    params: Mapping[str, Any] | None


class MLflow(Callback):
    """A callback that logs the settings, the metrics, the report and the best model to MLflow.

    A resumed run continues its MLflow run. A server that fails or does not answer causes a warning,
    and training goes on.

    Args:
        uri: The tracking server. The default is the variable MLFLOW_TRACKING_URI.
        experiment: The experiment's name. The default is the one that MLFLOW_EXPERIMENT_NAME or
            MLFLOW_EXPERIMENT_ID names, or else MLflow's default experiment.
        run_name: The name of the MLflow run. The default is the name of the run's folder.
        params: The settings to log. The default is those of the Trainer.
    """

    def __init__(
        self,
        uri: str | None = None,
        *,
        experiment: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            raise InputError("MLflow needs a uri, or MLFLOW_TRACKING_URI.")
        # MLflow reports its use to a host that the user did not name.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # Importing it takes seconds, so that is left to the background thread.
        if importlib.util.find_spec("mlflow") is None:
            lazy.require("mlflow", extra="mlflow", purpose="Tracking with MLflow")
        experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._settings = _Settings(uri, experiment, run_name, params)
        self._identity = uuid.uuid4().hex

    def on_start(self, trainer: TrainerView) -> None:
        if trainer.is_chief and trainer.model_dir:
            # The id has a file of its own, since a run may be killed before its first checkpoint.
            path = RunFolder(trainer.model_dir).identity
            if not path.exists():
                stored_files.write_json(path, {"id": self._identity})
            self._identity = stored_files.read_json(path)["id"]
        tracker = _MLflowRun(self._settings, self._identity, trainer)
        self._delivery = Delivery("MLflow", trainer, tracker, self._settings.uri)

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        self._delivery.add(record)

    def on_end(self, trainer: TrainerView) -> None:
        self._delivery.finish()


class _MLflowRun:
    """A run on the MLflow server, as a `delivery.Tracker`.

    Args:
        settings: Where the run is, and what it is called.
        identity: A random text that stays the same over all restarts of the tfloop run.
        trainer: The trainer of the run.
    """

    def __init__(self, settings: _Settings, identity: str, trainer: TrainerView) -> None:
        self._settings = settings
        self._identity = identity
        self._trainer = trainer

    def connect(self, earlier_records: int) -> int:
        """Opens the run and logs its settings. It returns how many records the server has."""
        mlflow = importlib.import_module("mlflow")
        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient(self._settings.uri)
        run = self._find_or_create_run()
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_params(already_logged=run.data.params)
        return int(run.data.tags.get(_RECORD_COUNT_TAG, 0))

    def send(self, records: list[Record], total: int) -> None:
        """Logs the records' metrics, and sets a tag to `total`, the count of records so far."""
        milliseconds = int(time.time() * 1000)
        # An epoch's record may repeat the step of a log interval's. The later value counts.
        metrics = {}
        for record in records:
            step = record["step"]
            for name, value in scalars(record).items():
                key = _sanitize_key(name)
                metrics[key, step] = self._entities.Metric(key, value, milliseconds, step)
        count_tag = self._entities.RunTag(_RECORD_COUNT_TAG, str(total))
        self._client.log_batch(self._run_id, metrics=list(metrics.values()), tags=[count_tag])

    def close(self) -> None:
        """Uploads the files of a finished run, and sets the run's status in any case."""
        trainer = self._trainer
        if trainer.status == "finished" and trainer.model_dir:
            self._upload_files(RunFolder(trainer.model_dir))
        self._client.update_run(self._run_id, status=_MLFLOW_STATUS[trainer.status])

    def _find_or_create_run(self) -> "Run":
        """Returns the MLflow run to log to.

        That is the one which MLFLOW_RUN_ID names, or else the one tagged with this tfloop run's
        random id. If there is none, it is created with that tag.
        """
        name = self._settings.run_name or None
        if not name and self._trainer.model_dir:
            name = self._trainer.model_dir.resolve().name
        if os.environ.get("MLFLOW_RUN_ID"):
            return self._client.get_run(os.environ["MLFLOW_RUN_ID"])
        experiment_id = self._find_or_create_experiment()
        has_our_identity = f"tags.`{_IDENTITY_TAG}` = '{self._identity}'"
        runs = self._client.search_runs([experiment_id], has_our_identity)
        if runs:
            return runs[0]
        tags = {_IDENTITY_TAG: self._identity}
        return self._client.create_run(experiment_id, tags=tags, run_name=name)

    def _find_or_create_experiment(self) -> str:
        """Returns the id of the run's experiment. One that is named and missing is created."""
        name = self._settings.experiment
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", _DEFAULT_EXPERIMENT_ID)
        experiment = self._client.get_experiment_by_name(name)
        if experiment:
            return experiment.experiment_id
        return self._client.create_experiment(name)

    def _log_params(self, already_logged: Mapping[str, str]) -> None:
        """Logs the run's settings as MLflow parameters.

        A parameter cannot change in MLflow, but a setting such as `epochs` may when a run resumes.
        Its new value then goes into a tag, `resumed.NAME`.
        """
        new_params = []
        changes = []
        for key, text in self._param_texts().items():
            if key not in already_logged:
                new_params.append(self._entities.Param(key, text))
            elif already_logged[key] != text:
                changes.append(self._entities.RunTag(f"resumed.{key}", text))
        self._client.log_batch(self._run_id, params=new_params, tags=changes)

    def _param_texts(self) -> dict[str, str]:
        """Returns the settings to log, as keys and texts that MLflow accepts, without passwords."""
        params = self._settings.params
        if not params:
            optimizer_name = type(self._trainer.optimizer).__name__
            params = {**vars(self._trainer.config), "optimizer": optimizer_name}
        return {
            _sanitize_key(name): without_passwords(str(value))[:_LONGEST_PARAM]
            for name, value in params.items()
        }

    def _upload_files(self, folder: RunFolder) -> None:
        """Uploads the report, the settings and the model, with its best or else newest weights.

        They are laid out as in the run's folder, so that `load_model` can open a downloaded copy.
        """
        paths: list[Path] = [
            folder.report,
            folder.flags,
            folder.model,
            folder.data_spec,
            folder.thresholds,
            folder.frozen.path,
        ]
        if folder.best.exists():
            paths.append(folder.best)
        else:
            paths += folder.checkpoints.fetch_newest()
        for path in paths:
            if path.exists():
                subfolder = None if path.parent == folder.path else path.parent.name
                self._client.log_artifact(self._run_id, str(path), artifact_path=subfolder)


def _sanitize_key(name: str) -> str:
    """Replaces the characters that MLflow does not allow in the name of a metric or parameter."""
    return re.sub(r"[^\w./ -]", "_", name)
