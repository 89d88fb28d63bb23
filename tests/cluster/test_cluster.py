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
from tfloop.cluster import gpus, signals, slurm
from tfloop.cluster.environment import described_cluster
from tfloop.cluster.strategy import communication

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


@pytest.mark.slow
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
    assert ("ring all-reduce over gRPC" if workers == 2 else "ReductionToOneDevice") in outputs[0]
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


@pytest.mark.slow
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


@pytest.mark.slow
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


DESERTED = """
import signal, sys, keras, tfloop
strategy = tfloop.make_strategy()
tfloop.make_strategy(worker_timeout=2)  # Only now, since the workers may start far apart.
if strategy.cluster_resolver.task_id == int(sys.argv[1]):
    signal.pause()
with strategy.scope():
    keras.layers.Dense(1).build([None, 2])
"""


@pytest.mark.slow
@pytest.mark.parametrize("stuck", [0, 1])
def test_a_worker_does_not_wait_for_ever_to_make_a_variable(stuck):
    with started(["-c", DESERTED, str(stuck)], tf_configs(2)) as workers:
        assert "A worker was lost or is stuck" in ended([workers[1 - stuck]], 1)[0]


def test_workers_with_other_flags_all_exit_2_and_name_the_flag(flags, tmp_path):
    argv, configs = ["-m", "tfloop.train", *flags, f"--model_dir={tmp_path}"], tf_configs(2)
    with (
        started([*argv, "--nonccl"], configs[:1]) as first,
        started([*argv, "--nonccl", "--learning_rate=0.5"], configs[1:]) as second,
    ):
        for said in ended(first + second, 2, 2):
            assert "differ in --learning_rate: it is 0.001 on worker 0 and 0.5 on worker 1" in said
    assert not (tmp_path / "metrics.jsonl").exists()


DIFFERING = """
import keras, numpy as np, tfloop
strategy = tfloop.make_strategy()
other = strategy.cluster_resolver.task_id == 1

def fit(rate=0.1, activation=None, bias=0.0, rows=8, clip_norm=None):
    with strategy.scope():
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, activation)])
        optimizer = keras.optimizers.SGD(tfloop.schedules.cosine(rate, 9))
        options = {"clip_norm": clip_norm, "verbose": 0, "jit_compile": False}
        trainer = tfloop.Trainer(model, optimizer, tfloop.Binary(), **options)
    model.weights[1].assign([bias])
    trainer.fit((np.ones((rows, 2)), np.ones(rows)), batch_size=4)

for change in ({"rate": 0.2}, {"activation": "relu"}, {"bias": 1.0}, {"rows": 9}, {"clip_norm": 1}):
    try:
        fit(**change if other else {})
    except tfloop.InputError as error:
        print(error)
fit()

with tfloop.make_strategy().scope():  # The replicas' statistics may differ.
    model = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    trainer = tfloop.Trainer(model, keras.optimizers.SGD(), tfloop.Binary(), jit_compile=False)
for epochs in np.arange(1, 3):
    trainer.fit((np.eye(4), np.ones(4)), batch_size=4, epochs=epochs)
"""


@pytest.mark.slow
def test_workers_compare_their_settings_data_model_and_weights():
    with started(["-c", DIFFERING], tf_configs(2)) as workers:
        for said in ended(workers, 0, 0):
            for difference in (
                "the optimizer: the learning_rate at step 0 is '0.1' on worker 0 and '0.2'",
                "the model: activation is 'linear' on worker 0 and 'relu'",
                "the first weights: the checksum of weight 1 (bias)",
                "train_data: it is '8 examples' on worker 0 and '9 examples'",
                "clip_norm: it is None on worker 0 and 1",
            ):
                assert f"The workers differ in {difference}" in said


def test_workers_with_gpus_ask_for_nccl_unless_it_is_turned_off():
    kinds = [communication(nccl).implementation.name for nccl in (True, False)]
    assert kinds == ["NCCL", "RING"]


DRIVER = """
extern "C" int cuInit(unsigned) { return 0; }
extern "C" int cuDeviceGet(int* device, int ordinal) { *device = ordinal + 7; return ordinal > 1; }
extern "C" int cuDeviceGetUuid(char* uuid, int device) { uuid[0] = device; return 0; }
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, for a stand-in for the driver")
def test_workers_that_hold_the_same_gpu_are_refused(tmp_path):
    driver = str(tmp_path / "driver.so")
    build = ["g++", "-xc++", "-shared", "-fPIC", "-", "-o", driver]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    first, second = gpus.identities([0, 1], driver)
    assert (first, second) == ("07" + "0" * 30, "08" + "0" * 30)
    gpus.check_assignment([[first], [second]], may_share=False)
    for held, message in [
        ([[first], [second], [first]], "Workers 0 and 2 have the same GPU"),
        ([[first, second], []], "have 2, 0 GPUs"),
    ]:
        with pytest.raises(tfloop.InputError, match=message):
            gpus.check_assignment(held, may_share=False)


@pytest.mark.parametrize(
    ("variables", "own"),
    [
        ({"SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, [2, 3]),
        (
            {"SLURM_TRES_PER_TASK": "cpu:4,gres/gpu:2", "SLURM_TRES_BIND": "gres/gpu:verbose,none"},
            [2, 3],
        ),
        ({"SLURM_TRES_PER_TASK": "cpu=4", "SLURM_GPU_BIND": "verbose"}, [2, 3]),
        ({"SLURM_TRES_BIND": "gres/nic:none+gres/gpu:per_task:4"}, [0, 1, 2, 3]),
    ],
)
def test_an_explicit_binding_overrules_gpus_per_task(variables, own):
    assert list(slurm.read_step({**STEP, **variables}).own_gpus(4)) == own


def test_thread_counts_follow_the_affinity():
    code = "import os, tfloop.util.cores; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
    assert support.python("-c", code + "print(tfloop.util.cores.available_cores())").stdout == "1\n"


# As on nodes of their own: no lock holds between them, and their process ids are the same.
COLD_NODE = """
import fcntl, os, sys, time, pathlib, tfloop.data.tfrecords, tfloop
fcntl.flock, os.getpid, fsync = lambda *_: None, lambda: 7, os.fsync
os.fsync = lambda file: (time.sleep(0.5), fsync(file))
(pathlib.Path(sys.argv[2]) / os.urandom(4).hex()).touch()
while len(os.listdir(sys.argv[2])) < 3:
    time.sleep(0.01)
print(tfloop.data.TFRecords(sys.argv[1]).class_names)
"""


@pytest.mark.slow
def test_a_cold_cache_is_safe_without_locks(tmp_path):
    records = [support.example(audio=np.ones(9000), label=i % 3) for i in range(60)]
    path = support.write_records(tmp_path / "packed", records, "GZIP")
    (tmp_path / "arrived").mkdir()
    with started(["-c", COLD_NODE, path, str(tmp_path / "arrived")], [""] * 3) as nodes:
        assert all("['0', '1', '2']" in said for said in ended(nodes, 0, 0, 0))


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


@pytest.mark.slow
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
                time.sleep(2)  # Slurm fails a job that starts in the second of its requeue.
                subprocess.run(["scontrol", "update", f"jobid={number}", "StartTime=now"])
        assert "JobState=COMPLETED" in job and "Restarts=1" in job, job
    finally:
        subprocess.run(["scancel", number], capture_output=True)
    log = (tmp_path / "log").read_text()
    assert all(part in log for part in ("on 2 workers", "Stopped by SIGUSR1", "Resumed", "Done."))
    assert [row["epoch"] for row in rows_of(folder) if row["event"] == "epoch"] == list(
        range(1, 13)
    )


@pytest.mark.skipif(not slurm_is_up(), reason="needs Slurm, and TFLOOP_TEST_SLURM=1 to allow a job")
def test_an_interactive_shell_is_alone_but_the_steps_that_it_starts_are_clusters(tmp_path):
    (tmp_path / "count.py").write_text(
        "import sys; from tfloop.cluster.environment import described_cluster as read\n"
        "print(len(read().addresses) if read() else 1, file=open(sys.argv[1], 'a'))\n"
    )
    count = f"{sys.executable} {tmp_path}/count.py {tmp_path}"
    shell = f"if [ $SLURM_PROCID = 0 ]; then {count}/shell; srun --overlap -n2 {count}/step; fi"
    terminal, theirs = os.openpty()
    try:
        command = ["srun", "--pty", "-n2", "bash", "-c", shell]
        subprocess.run(command, stdin=theirs, stdout=theirs, check=True, timeout=120)
    finally:
        os.close(terminal)
        os.close(theirs)
    assert [(tmp_path / name).read_text().split() for name in ("shell", "step")] == [
        ["1"],
        ["2", "2"],
    ]
