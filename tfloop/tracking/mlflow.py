"""One MLflow run for a tfloop run, however many workers and restarts it has."""

import importlib
import importlib.util
import os
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any

from tfloop.errors import InputError, without_passwords
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import files
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.delivery import Delivery, scalars
from tfloop.util import lazy

_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_IDENTITY, _SENT = "tfloop.run", "tfloop.records"


class MLflow(Callback):
    """Logs settings, figures, the report and the best model to MLflow.

    Args:
        uri: The tracking server; by default MLFLOW_TRACKING_URI.
        experiment: By default MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID, else MLflow's own.
        run_name: By default the name of the run's folder.
        params: The settings to log; by default the Trainer's.
    """

    def __init__(
        self,
        uri: str | None = None,
        *,
        experiment: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        self._uri = uri or os.environ.get("MLFLOW_TRACKING_URI", "")
        if not self._uri:
            raise InputError("MLflow needs a uri, or MLFLOW_TRACKING_URI.")
        # MLflow reports its use to a host that the user did not name.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if importlib.util.find_spec("mlflow") is None:  # Importing takes seconds; the thread does.
            lazy.require("mlflow", extra="mlflow", purpose="Tracking with MLflow")
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._run_name, self._params = run_name, params
        self._identity = uuid.uuid4().hex

    def on_start(self, trainer: TrainerView) -> None:
        if trainer.is_chief and trainer.model_dir:
            # Not in the checkpoint: a run may be killed before it has one.
            path = RunFolder(trainer.model_dir).identity
            if not path.exists():
                files.write_json(path, {"id": self._identity})
            self._identity = files.read_json(path)["id"]
        self._delivery = Delivery(
            "MLflow", trainer, self._connect, self._send, self._close, self._uri
        )

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        self._delivery.add(record)

    def on_end(self, trainer: TrainerView) -> None:
        self._delivery.finish()

    def _connect(self, trainer: TrainerView, earlier: int) -> int:
        self._mlflow = importlib.import_module("mlflow")
        self._client = client = self._mlflow.MlflowClient(self._uri)
        run = self._find_run(
            self._run_name or (trainer.model_dir.resolve().name if trainer.model_dir else None)
        )
        self._run = run.info.run_id
        client.update_run(self._run, "RUNNING")
        params = self._params or {
            **vars(trainer.config),
            "optimizer": type(trainer.optimizer).__name__,
        }
        texts = {_name(key): without_passwords(str(value))[:500] for key, value in params.items()}
        entities, known = self._mlflow.entities, run.data.params
        client.log_batch(
            self._run,
            params=[entities.Param(k, v) for k, v in texts.items() if k not in known],
            # A parameter cannot change, but `epochs` may.
            tags=[
                entities.RunTag(f"resumed.{k}", v) for k, v in texts.items() if known.get(k, v) != v
            ],
        )
        return int(run.data.tags.get(_SENT, 0))

    def _find_run(self, name: str | None) -> Any:
        client = self._client
        if os.environ.get("MLFLOW_RUN_ID"):
            return client.get_run(os.environ["MLFLOW_RUN_ID"])
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if self._experiment:
            found = client.get_experiment_by_name(self._experiment)
            experiment = (
                found.experiment_id if found else client.create_experiment(self._experiment)
            )
        runs = client.search_runs([experiment], f"tags.`{_IDENTITY}` = '{self._identity}'")
        return (
            runs[0]
            if runs
            else client.create_run(experiment, tags={_IDENTITY: self._identity}, run_name=name)
        )

    def _send(self, records: list[Mapping[str, Any]], total: int) -> None:
        entities, now = self._mlflow.entities, int(time.time() * 1000)
        # An epoch's record may repeat the step of a log interval's.
        values = {(_name(k), r["step"]): v for r in records for k, v in scalars(r).items()}
        metrics = [
            entities.Metric(name, value, now, step) for (name, step), value in values.items()
        ]
        self._client.log_batch(
            self._run, metrics=metrics, tags=[entities.RunTag(_SENT, str(total))]
        )

    def _close(self, trainer: TrainerView) -> None:
        if trainer.status == "finished" and trainer.model_dir:
            folder = RunFolder(trainer.model_dir)
            weights = [folder.best] if folder.best.exists() else folder.checkpoints.fetch_newest()
            # Laid out as in the run's folder, so that `load_model` opens a download.
            for path in (
                folder.report,
                folder.flags,
                folder.model,
                folder.data_spec,
                folder.thresholds,
                folder.frozen.path,
                *weights,
            ):
                if path.exists():
                    inside = None if path.parent == folder.path else path.parent.name
                    self._client.log_artifact(self._run, str(path), inside)
        self._client.update_run(self._run, _STATUS[trainer.status])


def _name(text: str) -> str:
    return re.sub(r"[^\w./ -]", "_", text)
