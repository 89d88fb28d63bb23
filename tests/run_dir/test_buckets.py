"""Runs in a bucket, against a real S3 server behind a proxy that adds faults."""

import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import object_store
import pytest
import support
from support import Records, job

import tfloop
from tfloop import InputError, RunError, storage
from tfloop.corpus import output
from tfloop.run_dir.folder import RunFolder, Weights
from tfloop.run_dir.remote import lease
from tfloop.run_dir.remote.mirror import Mirror
from tfloop.storage import atomic, stored_files

X, Y = support.tagged(22)


def names_in(url):
    return [name[len(url) + 1 :] for name in storage.find(url) if "/.lease/" not in name]


def downloaded(url, folder):
    for name in names_in(url):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(storage.read(f"{url}/{name}"))
    return folder


def elsewhere(url):
    """A copy of the run under a URL of which this process holds nothing."""
    for name in names_in(url):
        storage.write(f"{url}-moved/{name}", storage.read(f"{url}/{name}"))
    return f"{url}-moved"


def writes(proxy):
    changes = [r for r in proxy.log if r.method in ("PUT", "DELETE") and ".lease" not in r.path]
    return [(r.method, r.path.split("/", 3)[3]) for r in changes]


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)


def test_a_second_job_is_refused_while_the_first_renews(bucket, short_lease):
    with (
        lease.Lease(bucket),
        pytest.raises(InputError, match=f"Another job is training in {bucket}"),
        RunFolder(bucket).claimed(),
    ):
        pass
    with RunFolder(bucket).claimed():
        assert storage.find(bucket) == [f"{bucket}/.lease/000000002"]


def test_a_killed_job_of_this_machine_is_not_waited_for_and_its_copy_goes(bucket, tmp_path, caplog):
    code = (
        "import os, sys; from tfloop.run_dir.folder import RunFolder, Weights\n"
        "with RunFolder(sys.argv[1]).claimed(): os._exit(0)"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    support.python("-c", code, bucket, env=environment)
    assert len(list(tmp_path.iterdir())) == 1
    with RunFolder(bucket).claimed():
        assert "Waiting" not in caplog.text
    living = tmp_path / f"tfloop-copies-{socket.gethostname()}-12345678"
    living.mkdir()
    descriptor = os.open(living, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    code = "from tfloop import storage; storage.stand_in('s3://b/run')"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    os.close(descriptor)
    assert list(tmp_path.iterdir()) == [living]


def test_a_job_that_was_cut_off_is_taken_over_and_writes_no_more(
    bucket, proxy, short_lease, monkeypatch, caplog
):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    old, new = RunFolder(bucket), Mirror(bucket)
    with pytest.raises(RunError, match="Another job has taken over"), old.claimed():
        outage = proxy.fail("drop", method="PUT", path="000000001|metrics")
        atomic.write_text(old.metrics, "stale")
        old.upload()
        support.wait_for(lambda: ("PUT", "metrics.jsonl") in writes(proxy))
        with new.claimed():
            assert "Waiting up to" in caplog.text
        outage.end()
    assert names_in(bucket) == []


def save(folder, step, epoch=None):
    atomic.write_text(folder.metrics, '{"event": "epoch"}\n' * step)
    folder.checkpoints.save(step, {"progress": {"step": step}}, {}, 1, epoch)
    folder.upload()


def test_lagging_uploads_skip_ahead_in_an_order_that_a_kill_may_cut(bucket, proxy):
    folder = RunFolder(bucket)
    with folder.claimed():
        held = proxy.fail("hold", method="PUT", path="metrics")
        for step in (1, 2, 3):
            save(folder, step, epoch=step if step == 2 else None)
        stored_files.write_json(folder.command, {})
        folder.save_best(Weights({}, [], {}))
        save(folder, 4)
        held.end()
    assert writes(proxy) == [
        *(("PUT", "metrics.jsonl"), ("PUT", "checkpoints/step-000000001.npz")),
        *(("PUT", "best/weights.npz"), ("PUT", "metrics.jsonl")),
        *(("PUT", "checkpoints/epoch-00002.npz"), ("PUT", "checkpoints/step-000000004.npz")),
        *(("PUT", "command.json"), ("DELETE", "checkpoints/step-000000001.npz")),
    ]
    first = next(request for request in proxy.log if request.fault == "hold")
    assert first.bytes == len('{"event": "epoch"}\n')


def test_checkpoints_are_fetched_when_needed(bucket, proxy, caplog):
    with (folder := RunFolder(bucket)).claimed():
        for step in (1, 2, 3):
            save(folder, step, epoch=step)
    url = elsewhere(bucket)
    storage.write(f"{url}/checkpoints/step-000000003.npz", b"torn")
    proxy.log.clear()
    reader = RunFolder(url)
    assert reader.checkpoints.newest().path.name == "epoch-00003.npz"
    assert sum(request.path.endswith(".npz") for request in proxy.log) == 2
    assert f"{url}/checkpoints/step-000000003.npz is damaged" in caplog.text

    # A running job prunes the one that was listed.
    storage.write(f"{url}/checkpoints/step-000000004.npz", b"soon gone")
    reader.refresh()
    storage.upload(folder.checkpoints.paths()[0], f"{url}/checkpoints/step-000000005.npz")
    storage.delete(f"{url}/checkpoints/step-000000004.npz")
    assert reader.checkpoints.newest().path.name == "step-000000005.npz"


def test_files_that_vanish_from_the_copy_stay_in_the_bucket(bucket):
    with (folder := RunFolder(bucket)).claimed():
        save(folder, 1, epoch=1)
        folder.wait_for_uploads()
        for path in folder.checkpoints.paths():
            path.unlink()
    assert len(names_in(bucket)) == 3


def trainer(folder, *callbacks):
    return support.trainer(
        lambda: support.dense(3, keras.layers.Dropout(0.3)),
        tfloop.MultiLabel(3, metrics=[]),
        model_dir=folder,
        callbacks=callbacks,
        log_interval=1,
        monitor="val_loss",
        seed=5,
    )


def fit(trainer):
    return trainer.fit((X, Y), (X, Y), epochs=3, batch_size=4)


@pytest.fixture(scope="module")
def unbroken(s3_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    fit(trainer(folder))
    return folder


def test_only_a_signal_waits_for_uploads_and_the_run_goes_on_from_nothing(
    bucket, proxy, unbroken, tmp_path
):
    held = proxy.fail("hold", method="PUT", path="npz")

    def stop_in_the_last_epoch(trainer, record):
        (trainer.model_dir / "notes.txt").write_text("a callback's")
        if record["step"] == 14:  # Two saves have passed, and none has arrived.
            assert names_in(bucket) == []
            support.signal_now()
            threading.Timer(0.5, held.end).start()

    with pytest.raises(tfloop.Interrupted, match=r"step 15\. Saved"):
        fit(trainer(bucket, Records(stop_in_the_last_epoch)))
    assert {"checkpoints/step-000000015.npz", "notes.txt"} <= set(names_in(bucket))

    url, records = elsewhere(bucket), Records()
    run = tfloop.Run(url)
    assert (run.model_dir, len(run.history)) == (url, 2)
    proxy.fail("throttle", share=0.05)
    fit(trainer(url, records))
    proxy.heal()
    assert records.rows[0]["step"] == 16
    support.assert_same_run(downloaded(url, tmp_path), unbroken)
    support.assert_same_weights(tfloop.load_model(url).weights, tfloop.load_model(unbroken).weights)
    storage.write(f"{url}/metrics.jsonl", b"")
    assert run.history == []


def test_a_store_that_stays_down_ends_the_run_and_loses_nothing(
    bucket, proxy, unbroken, tmp_path, monkeypatch
):
    def go_down(trainer, record):
        if record["step"] == 8:
            RunFolder(bucket).wait_for_uploads()
            proxy.down = True

    monkeypatch.setenv("TFLOOP_STORE_TIMEOUT", "0.5")
    first = trainer(bucket, Records(go_down))
    with pytest.raises(RunError, match=f"The store of {bucket}"):
        fit(first)
    proxy.heal()
    monkeypatch.delenv("TFLOOP_STORE_TIMEOUT")
    with pytest.raises(InputError, match="Make a new Trainer"):
        fit(first)
    fit(trainer(bucket, records := Records()))
    assert records.rows[0]["step"] == 7
    support.assert_same_run(downloaded(bucket, tmp_path), unbroken)


@pytest.mark.slow
def test_the_commands_take_urls(bucket, proxy, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    data, run = support.tone_records("data/a.tfrecord", 12), f"{bucket}/run"
    flags = f"--train_files={data}\n--valid_files={data}\n--model={support.TINY}:stateless\n"
    storage.write(f"{bucket}/more.cfg", flags.encode())
    storage.write(f"{bucket}/classes.txt", b"low\nmid\nhigh\n")
    storage.write(
        f"{bucket}/data.cfg",
        b"--flagfile=$FLAGFILE_DIR/more.cfg\n--class_names=$FLAGFILE_DIR/classes.txt\n"
        b"--window_seconds=0.25\n--epochs=1\n--nojit_compile\n",
    )
    said = job("train", f"--flagfile={bucket}/data.cfg", f"--model_dir={run}/")
    assert f"Report: {run}/report.html" in said
    assert {"best/thresholds.json", "report.html", "flags.cfg"} <= set(names_in(run))
    assert any(name.startswith("tensorboard/") for name in names_in(run))

    run = elsewhere(run)
    assert f"{run} is done" in job("train", f"--model_dir={run}")
    scoring = f"--model_dir={run}", f"--files={data}"
    storage.delete(f"{run}/best/thresholds.json")
    storage.delete(f"{run}/report.html")
    with monkeypatch.context() as reader:
        reader.setenv("AWS_ACCESS_KEY_ID", object_store.READ_ONLY_KEY)
        job("evaluate", *scoring, "--resamples=0")
    assert f"Cannot store the thresholds in {run}" in caplog.text
    assert f"Cannot write the report in {run}" in caplog.text

    stored = tfloop.Run(run)
    assert stored.class_names == ["low", "mid", "high"]
    out = f"{bucket}/out"
    result = stored.evaluate(data, resamples=0, per_class=f"{out}/c.csv", report=f"{out}/r.html")
    assert stored.report(result) == f"{run}/report.html"
    assert {"best/thresholds.json", "report.html"} <= set(names_in(run))
    stored.predict(data, output=f"{out}/p.csv")
    assert storage.read(f"{out}/p.csv").startswith(b"id,low,mid,high\nclip0,")
    said = job("export", f"--model_dir={run}", f"--output={out}", "--format=keras")
    assert f"{out}/model.keras.json" in said
    assert names_in(out) == ["c.csv", "model.keras", "model.keras.json", "p.csv", "r.html"]
    with pytest.raises(InputError, match="something other than an earlier export"):
        stored.export(out)
    assert stored.export(f"{out}/saved") == f"{out}/saved"
    assert writes(proxy)[-1] == ("PUT", "out/saved/saved_model.pb")
    assert json.loads(storage.read(f"{out}/saved/metadata.json"))["thresholds_tuned"]
    assert os.listdir() == ["data"]


def test_prepare_uploads_its_flagfile_last_and_mends_a_cut_upload(
    bucket, proxy, tmp_path, monkeypatch
):
    random = np.random.default_rng(0)
    for i in range(4):
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        wav = support.wav_bytes(support.tone(i % 2, 800, random))
        (tmp_path / "ab"[i % 2] / f"{i}.wav").write_bytes(wav)
    flags = {"audio_dir": tmp_path, "output_dir": bucket, "valid_fraction": 0, "workers": 1}
    monkeypatch.setenv("TFLOOP_STORE_TIMEOUT", "0")
    outage = proxy.fail("drop", method="PUT", path="data.cfg")
    with pytest.raises(RunError):
        tfloop.prepare_data(**flags)
    outage.end()
    monkeypatch.delenv("TFLOOP_STORE_TIMEOUT")
    assert tfloop.prepare_data(**flags) == f"{bucket}/data.cfg"
    assert [name for method, name in writes(proxy) if method == "PUT"][-1] == "data.cfg"
    with pytest.raises(InputError, match="Give --overwrite"):
        tfloop.prepare_data(**flags)
    storage.write(f"{bucket}/tfloop.index", b"")
    assert output.check(bucket, overwrite=True) == [
        *("data.cfg", "classes.txt", "tfloop.index", "train-00000-of-00001.tfrecord")
    ]


def test_what_cannot_be_a_url_says_so(bucket):
    with pytest.raises(InputError, match="--audio_dir must be on a mounted"):
        tfloop.prepare_data(audio_dir=bucket, output_dir="data")
    with pytest.raises(InputError, match="log_dir must be a local folder"):
        tfloop.callbacks.TensorBoard(bucket)
    with pytest.raises(InputError, match="lost a slash"):
        tfloop.Run(Path(bucket))
    with pytest.raises(InputError, match="Code is not run from a URL"):
        tfloop.Run.train(model_dir=bucket, train_files="a", model=f"{bucket}/m.py:build")
    with pytest.raises(InputError, match=f"{bucket} holds no checkpoint"):
        tfloop.Run(bucket)


def test_frozen_weights_go_up_once_and_first(bucket, proxy):
    def fit(url, epochs):
        def model():
            wide = support.keras.layers.Dense(9000, kernel_initializer="ones", trainable=False)
            return support.dense(3, wide)

        trainer = support.trainer(model, tfloop.MultiLabel(3), model_dir=url)
        trainer.fit((X, Y), (X, Y), epochs=epochs, batch_size=8)
        return trainer.model.get_weights()

    fit(bucket, 2)
    sent = [name for method, name in writes(proxy) if method == "PUT"]
    assert sent.count("frozen.npz") == 1 and sent[0] == "frozen.npz"
    trained = fit(moved := elsewhere(bucket), 3)
    support.assert_same_weights(tfloop.load_model(elsewhere(moved), "last").get_weights(), trained)
