"""TensorBoard, MLflow and the profiler, read back from real files and a real server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
import support
from support import Records, dense, rows_of, tagged

import tfloop
from tfloop.callbacks import MLflow, Profiler, TensorBoard
from tfloop.tracking import delivery

DATA = tagged(16)


def fit(folder, *callbacks, epochs=2):
    trainer = support.trainer(
        lambda: dense(3),
        tfloop.MultiLabel(3),
        model_dir=folder,
        log_interval=3,
        callbacks=callbacks,
    )
    return trainer.fit(DATA, DATA, epochs=epochs, batch_size=4)


def logged(folder, name):
    return {row["step"]: pytest.approx(row[name]) for row in rows_of(folder) if name in row}


def test_event_files_hold_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit(tmp_path, TensorBoard(), Profiler(2, 3))
    (tmp_path / "checkpoints" / "step-000000008.npz").unlink()  # As if killed before that save.
    fit(tmp_path, TensorBoard(), epochs=3)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "val_auc_pr", "learning_rate", "grad_norm", "examples_per_second"):
        assert {event.step: event.value for event in events.Scalars(name)} == logged(tmp_path, name)
    assert [event.step for event in events.Scalars("val_loss")] == [4, 8, 12]
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


@contextlib.contextmanager
def server(folder):
    (port,) = support.free_ports(1)
    uri = f"http://127.0.0.1:{port}"
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
    ]
    command += [
        f"--backend-store-uri=sqlite:///{folder}/db",
        f"--artifacts-destination={folder}/artifacts",
    ]
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with open(folder / "server.log", "w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=folder, env=env, start_new_session=True
        )

    def up():
        assert process.poll() is None, (folder / "server.log").read_text()
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{uri}/health", timeout=5).status == 200

    def stop():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    try:
        support.wait_for(up)
        yield uri, stop
    finally:
        stop()
        process.wait()


@pytest.mark.slow
def test_mlflow_gets_one_run_and_training_outlives_the_server(tmp_path, monkeypatch, caplog):
    import mlflow

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    path, run = support.tone_records(tmp_path / "a", 20), tmp_path / "run"
    flags = [
        f"--train_files={path}",
        "--valid_fraction=0.3",
        f"--model_dir={run}",
        "--batch_size=4",
        "--log_interval=3",
    ]
    flags += [f"--model={support.ROOT}/tests/tiny_model.py:mostly_frozen", "--nojit_compile"]
    with server(tmp_path) as (uri, stop):
        flags.append("--mlflow_experiment=owls")
        support.job("train", *flags, f"--mlflow_uri={uri}", "--epochs=1")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        with support.started(
            ["-m", "tfloop.train", *flags, "--epochs=2"], support.tf_configs(2)
        ) as workers:
            support.ended(workers, 0, 0)
        client = mlflow.MlflowClient(uri)
        (found,) = client.search_runs([client.get_experiment_by_name("owls").experiment_id])
        assert (found.info.status, found.data.params["batch_size"]) == ("FINISHED", "4")
        for name in ("loss", "val_auc_pr", "learning_rate", "grad_norm", "steps_per_second"):
            history = client.get_metric_history(found.info.run_id, name)
            assert {point.step: point.value for point in history} == logged(run, name)
            assert len(history) == len(logged(run, name))
        download = client.download_artifacts(found.info.run_id, "", str(tmp_path / "download"))
        assert {"report.html", "frozen.npz"} <= set(os.listdir(download))
        support.assert_same_weights(*(tfloop.load_model(f).get_weights() for f in (download, run)))

        halfway = Records(lambda trainer, record: record["step"] == 4 and stop())
        assert len(fit(tmp_path / "other", MLflow(), halfway)) == 2
    assert "MLflow failed" in caplog.text and rows_of(tmp_path / "other")[-1]["step"] == 8


def test_a_server_that_never_answers_does_not_hold_up_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(delivery._PATIENCE, "finished", 0.5)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert len(fit(tmp_path, MLflow(f"http://127.0.0.1:{silent.getsockname()[1]}"))) == 2
    assert "MLflow does not answer" in caplog.text
