"""Real processes: signals, kills, two workers on loopback, and Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import support
from support import ended, rows_of, started, tf_configs

import tfloop
from tfloop.cluster import signals, slurm
from tfloop.cluster.description import described_cluster

MODELS = support.ROOT / "tests" / "tiny_model.py"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """41 clips in one file: fewer files than workers, and a last batch of one."""
    home = tmp_path_factory.mktemp("cluster")
    return [
        f"--train_files={support.tone_records(home / 'train', 41)}",
        f"--valid_files={support.tone_records(home / 'valid', 13, seed=1)}",
        f"--model={MODELS}:build",
        *[
            "--window_seconds=0.25",
            "--batch_size=4",
            "--epochs=6",
            "--log_interval=2",
            "--checkpoint_interval=3",
        ],
        *["--mixup=0.4", "--gain_db=6", "--ema_decay=0.9", "--nojit_compile", "--notensorboard"],
    ]


def reach(folder, step, workers):
    def there():
        assert all(worker.poll() is None for worker in workers), [
            w.stdout.read() for w in workers if w.poll() is not None
        ]
        path = folder / "metrics.jsonl"
        return path.exists() and f'"step": {step},' in path.read_text()

    support.wait_for(there)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_and_sigkill_in_mid_epoch_change_nothing(workers, flags, tmp_path):
    def run(folder):
        argv = ["-m", "tfloop.train", *flags, f"--model_dir={folder}", "--worker_timeout=60"]
        return (
            started(argv, tf_configs(2)) if workers == 2 else started([*argv, "--cpu_replicas=2"])
        )

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with run(whole) as processes:
        outputs = ended(processes, *[0] * workers)
    assert "2 CPU replicas" in outputs[0]
    assert not any(word in "".join(outputs[1:]) for word in ("Devices", "epoch", "Warning", "Done"))
    with run(broken) as processes:
        reach(broken, 4, processes)
        processes[-1].send_signal(signal.SIGTERM)
        assert "Stopped by SIGTERM" in ended(processes, *[75] * workers)[0]
    with run(broken) as processes:
        reach(broken, 38, processes)
        processes[-1].kill()
        outputs = ended(processes, *[1] * (workers - 1), -signal.SIGKILL)
    assert workers == 1 or "A worker was lost" in outputs[0]
    with run(broken) as processes:
        assert "Resumed" in ended(processes, *[0] * workers)[0]
    support.assert_same_run(broken, whole)


def test_two_workers_match_one_process(flags, tmp_path):
    flags = [
        *flags,
        f"--model={MODELS}:stateless",
        "--epochs=2",
        "--accum_steps=2",
        "--jit_compile=",
    ]
    with started(
        ["-m", "tfloop.train", *flags, f"--model_dir={tmp_path}/two"], tf_configs(2)
    ) as workers:
        support.job("train", *flags, f"--model_dir={tmp_path}/one")
        ended(workers, 0, 0)
    one, two = (support.steady(rows_of(tmp_path / name)) for name in ("one", "two"))
    assert two == [pytest.approx(row, abs=1e-5) for row in one]
    assert (two[-1]["examples"], two[-1]["val_examples"]) == (41, 13)
    support.assert_same_weights(
        *(tfloop.load_model(tmp_path / n).get_weights() for n in ("one", "two")), 1e-5
    )


OWN_PIPELINE = """
import json, sys, keras, numpy as np, tensorflow as tf, tfloop
strategy = tfloop.make_strategy()
x = np.random.default_rng(0).normal(size=(21, 3)).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, np.arange(21) % 3))

class StopOnOne(tfloop.Callback):
    def on_record(self, trainer, record):
        if not trainer.is_chief and record["event"] == "epoch" and record["epoch"] == 2:
            trainer.stop()

with strategy.scope():
    model = keras.Sequential([keras.layers.Dense(3)])
    options = {"callbacks": [StopOnOne()], "verbose": 0, "jit_compile": False}
    trainer = tfloop.Trainer(model, keras.optimizers.SGD(), tfloop.MultiClass(3), **options)
train = data.shuffle(21, seed=1).batch(4).filter(lambda *_: True)
history = trainer.fit(train, data.batch(5), epochs=None)
kernel, bias = model.get_weights()
np.testing.assert_allclose(trainer.predict(data.batch(4)), x @ kernel + bias, atol=1e-5)
try:
    trainer.evaluate(data.shuffle(21).batch(5))
except tfloop.InputError as error:
    print(json.dumps([history, str(error)]))
"""


def test_workers_share_a_users_pipeline_stop_together_and_notice_an_unseeded_shuffle():
    with started(["-c", OWN_PIPELINE], tf_configs(2)) as workers:
        outputs = [
            json.loads(next(line for line in text.splitlines() if line[:2] == "[["))
            for text in ended(workers, 0, 0)
        ]
    assert outputs[0] == outputs[1]
    history, message = outputs[0]
    assert [(row["examples"], row["val_examples"]) for row in history] == [(21, 21)] * 2
    assert "Give every shuffle a seed" in message


def test_a_worker_that_never_arrives_ends_the_other(flags, tmp_path):
    argv = ["-m", "tfloop.train", *flags, f"--model_dir={tmp_path}", "--worker_timeout=2"]
    with started(argv, tf_configs(2)[:1]) as workers:
        assert "Not every worker arrived" in ended(workers, 1)[0]


def test_a_second_ctrl_c_quits_at_once():
    with signals.deferred():
        signal.raise_signal(signal.SIGINT)
        assert signals.received() == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("hostlist", "hosts"),
    [
        ("n[9-11]", "n9 n10 n11"),
        ("gpu[008-010,12],login-1", "gpu008 gpu009 gpu010 gpu12 login-1"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
    ],
)
def test_host_lists(hostlist, hosts):
    assert slurm.expand_hosts(hostlist) == hosts.split()


STEP = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "n[9-11]",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
}


def test_a_slurm_step_gives_addresses_and_gpus():
    step = slurm.read_step(STEP)
    hosts, ports = zip(*(address.split(":") for address in step.addresses))
    assert hosts == ("n9", "n9", "n10", "n10", "n11") and step.index == 3
    assert np.diff(np.array(ports, int)).tolist() == [1, -1, 1, -1]
    assert not set(step.addresses) & set(slurm.read_step({**STEP, "SLURM_JOB_ID": "42"}).addresses)
    assert [list(step.own_gpus(visible)) for visible in (0, 1, 4)] == [[], [0], [2, 3]]
    assert list(slurm.read_step({**STEP, "SLURM_GPUS_PER_TASK": "2"}).own_gpus(2)) == [0, 1]


def test_a_batch_script_or_a_single_task_waits_for_nobody():
    assert slurm.read_step({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) is None
    assert slurm.read_step({**STEP, "SLURM_STEP_NUM_TASKS": "1"}) is None


@pytest.mark.parametrize(
    "text", ["{", '{"cluster": {}}', tf_configs(2)[1].replace('"index": 1', '"index": 2')]
)
def test_a_bad_tf_config_is_named(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(tfloop.InputError, match="TF_CONFIG is not valid"):
        described_cluster()


def slurm_is_up():
    return shutil.which("sinfo") and os.environ.get("TFLOOP_TEST_SLURM")


@pytest.mark.skipif(not slurm_is_up(), reason="needs Slurm, and TFLOOP_TEST_SLURM=1 to allow a job")
def test_the_sbatch_example_is_signalled_requeues_itself_and_finishes(flags, tmp_path):
    def call(*argv):
        env = {**os.environ, "PYTHON": sys.executable}
        return subprocess.run(
            argv, capture_output=True, text=True, check=True, env=env, cwd=tmp_path
        ).stdout.strip()

    script, folder = support.ROOT / "examples" / "several_nodes.sbatch", tmp_path / "run"
    # The script asks for GPUs, and a test cluster has none.
    (tmp_path / "job").write_text(
        "".join(line for line in script.read_text().splitlines(True) if "--gpus" not in line)
    )
    shape = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--output=log"]
    number = call(
        "sbatch", "--parsable", *shape, "job", *flags, "--epochs=12", f"--model_dir={folder}"
    )
    try:
        reach(folder, 4, [])
        call("scancel", "--signal=USR1", "--batch", number)
        for _ in range(200):
            time.sleep(1)
            job = call("scontrol", "show", "job", number)
            if "JobState=COMPLETED" in job:
                break
            if "JobState=PENDING" in job:  # A requeued job would wait for two minutes.
                subprocess.run(["scontrol", "update", f"jobid={number}", "StartTime=now"])
        assert "JobState=COMPLETED" in job and "Restarts=1" in job, job
    finally:
        subprocess.run(["scancel", number], capture_output=True)
    log = (tmp_path / "log").read_text()
    assert all(part in log for part in ("on 2 workers", "Stopped by SIGUSR1", "Resumed", "Done."))
    assert [row["epoch"] for row in rows_of(folder) if row["event"] == "epoch"] == list(
        range(1, 13)
    )
