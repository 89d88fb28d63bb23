"""What a user is told when the first run on GPUs goes wrong."""

import os

import keras
import numpy as np
import pytest
import support
import tensorflow as tf

import tfloop
from tfloop.cluster import lost_workers, slurm, unused_gpus
from tfloop.loop import out_of_memory

without_gpus = pytest.mark.skipif(
    bool(tf.config.list_physical_devices("GPU")), reason="TensorFlow can use this machine's GPUs"
)


@pytest.fixture
def no_sign_of_gpus(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(unused_gpus, "_DEVICE_FILES", f"{tmp_path}/nvidia[0-9]*")


@without_gpus
@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"SLURM_JOB_GPUS": "0"}, "Slurm has allotted it GPUs (SLURM_JOB_GPUS=0)"),
        ({"SLURM_GPUS_ON_NODE": "4"}, "pip install 'tensorflow[and-cuda]'"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, "it was given GPUs"),
        ({"SLURM_JOB_GPUS": "2", "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES='' hides"),
    ],
)
def test_gpus_that_are_allotted_and_unused_get_a_warning(
    variables, said, no_sign_of_gpus, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in unused_gpus.warning("It")


@without_gpus
def test_gpus_that_are_present_get_a_warning_and_their_absence_none(
    no_sign_of_gpus, monkeypatch, tmp_path
):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "0")
    assert unused_gpus.warning("It") is None
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / name).touch()
    assert "although this machine has 2 NVIDIA GPU(s)" in unused_gpus.warning("It")


def tone_flags(folder, model="stateless"):
    path = support.tone_records(folder / "tones", 6)
    flags = [f"--train_files={path}", f"--valid_files={path}", f"--model_dir={folder}/run"]
    return [*flags, f"--model={support.TINY}:{model}", "--epochs=1", "--nojit_compile"]


@without_gpus
@pytest.mark.slow
def test_the_command_warns_once_unless_the_cpu_was_asked_for(tmp_path):
    environment = {**os.environ, "SLURM_JOB_GPUS": "0,1,2,3"}
    argv = ["-m", "tfloop.train", *tone_flags(tmp_path)]
    assert support.python(*argv, env=environment).stderr.count("runs on the CPU, although") == 1
    asked = support.python(*argv, "--epochs=2", "--cpu_replicas=1", env=environment)
    assert "runs on the CPU" not in asked.stderr


def test_a_failure_of_this_worker_is_not_taken_for_a_lost_one():
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="never_assigned")
    with pytest.raises(tfloop.RunError) as caught, lost_workers.watching_workers():
        tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
    assert "failed on this worker" in str(caught.value)
    assert "Could not find variable" in str(caught.value)
    assert "lost" not in str(caught.value)


def test_a_lost_worker_keeps_its_cause():
    error = tf.errors.FailedPreconditionError(None, None, "Device has another incarnation")
    expected = r"A worker was lost.*another incarnation"
    with pytest.raises(tfloop.RunError, match=expected), lost_workers.watching_workers():
        raise error


class Greedy(keras.layers.Identity):
    """Asks for more memory than any machine can address."""

    def call(self, x):
        size = tf.cast(tf.reduce_max(tf.sigmoid(x) + 1), tf.int64) * 2**50
        return x + tf.reduce_sum(tf.raw_ops.Fill(dims=[size], value=x[0, 0]))


@pytest.mark.slow  # TensorFlow waits ten seconds for memory to come free.
def test_running_out_of_memory_names_batches_that_keep_the_step():
    trainer = support.trainer(
        lambda: support.dense(3, Greedy()), tfloop.MultiLabel(3), accum_steps=3
    )
    data = support.tagged(32)
    with pytest.raises(tfloop.RunError, match=r"batch_size=8 with accum_steps=6.* 48 examples"):
        trainer.fit(data, batch_size=16)
    with pytest.raises(tfloop.RunError, match=r"Halve the size .* accum_steps=6"):
        trainer.fit(support.batched(data, 16))
    for score in (trainer.evaluate, trainer.predict):
        with pytest.raises(tfloop.RunError, match=r"ran out of memory\. Use smaller batches"):
            score(data, batch_size=16)


@pytest.mark.parametrize(
    ("batch_size", "said"),
    [(15, "batch_size=5 with accum_steps=3"), (4, "at most one example a replica")],
)
def test_the_advice_divides_any_batch_size_evenly(batch_size, said):
    assert said in out_of_memory.advice_for_training(batch_size, 1, replicas=4, has_folder=False)


def test_gpus_that_slurm_binds_to_neighbouring_tasks_are_noticed():
    step = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "n1",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_NODEID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_GPUS_PER_TASK": "1",
    }
    assert slurm.read_step(step).hides_neighbours_gpus
    assert not slurm.read_step({**step, "SLURM_GPU_BIND": "none"}).hides_neighbours_gpus


@pytest.mark.parametrize("allowed", [True, False])
def test_notf32_holds_for_training_and_scoring_and_is_then_undone(allowed, tmp_path):
    seen = set()

    class Witness(keras.layers.Identity):
        def call(self, x):
            def note():
                seen.add(tf.config.experimental.tensor_float_32_execution_enabled())
                return np.float32(0)

            return x + tf.ensure_shape(tf.numpy_function(note, [], tf.float32), [])

    def build(input_shape, num_classes):
        return keras.Sequential([keras.Input(input_shape), Witness(), keras.layers.Dense(3)])

    path = support.tone_records(tmp_path / "tones", 6)
    flags = {"train_files": path, "epochs": 1, "jit_compile": False, "tf32": allowed}
    run = tfloop.Run.train(model=build, model_dir=tmp_path / "run", **flags)
    run.predict(path)
    assert seen == {allowed}
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_the_summary_says_that_tf32_is_off(tmp_path):
    assert "float32 without TF32" in support.job("train", *tone_flags(tmp_path), "--notf32")
