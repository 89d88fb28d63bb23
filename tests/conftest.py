import gc
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import object_store
import pytest
from hypothesis import HealthCheck, settings

# Before TensorFlow loads, and inherited by the processes that tests start.
_cache = tempfile.TemporaryDirectory(prefix="tfloop-cache-")
os.environ.update(
    TFLOOP_CACHE_DIR=_cache.name, MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true"
)
for name in list(os.environ):
    if name != "SLURM_CONF" and name.startswith(
        ("SLURM_", "MLFLOW_TRACKING", "MLFLOW_RUN", "MLFLOW_EXPERIMENT", "TF_CONFIG")
    ):
        del os.environ[name]
# Tiny models spend their time in compiling and in collecting the garbage of tracing.
gc.set_threshold(50_000, 20, 20)
if not os.environ.get("TFLOOP_TEST_GPU"):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
    )

import tensorflow as tf  # noqa: E402

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
if not os.environ.get("TFLOOP_TEST_GPU"):
    tf.config.set_visible_devices([], "GPU")
tf.config.list_logical_devices()  # Settles that, before a test asks for fewer.
gc.freeze()

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("TFLOOP_DATA")
    if not folder:
        pytest.skip("TFLOOP_DATA does not name the folder with audioset/ and fsdd/")
    return Path(folder)


@pytest.fixture(scope="session")
def s3_server():
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH; conda-forge has it as seaweedfs")
    with object_store.seaweed() as port:
        yield port


@pytest.fixture
def proxy(s3_server, monkeypatch):
    """This test's own way to the server, with the environment pointing at it."""
    with object_store.Proxy(s3_server) as proxy:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def bucket(proxy):
    """The URL of an empty folder, behind `proxy`."""
    return f"s3://{object_store.BUCKET}/{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["stand-ins", pytest.param("GPUs", marks=pytest.mark.gpu)])
def strategy(request):
    """Replicas that are not the host. TF32 is off, since results are held to float32's rounding."""
    import support

    import tfloop
    from tfloop.cluster import gpus

    if request.param == "GPUs" and not tf.config.list_logical_devices("GPU"):
        pytest.skip("TensorFlow sees no GPU")
    with gpus.tf32_allowed(False):
        yield tfloop.make_strategy() if request.param == "GPUs" else support.stand_ins(3)


@pytest.fixture
def precision():
    """Sets Keras's global policy for one test."""
    import keras

    yield keras.mixed_precision.set_global_policy
    keras.mixed_precision.set_global_policy("float32")


def pytest_terminal_summary(terminalreporter):
    """`make test-gpu` ends with one table, to be pasted into a report."""
    if not os.environ.get("TFLOOP_TEST_GPU"):
        return
    gpus = tf.config.list_physical_devices("GPU")
    names = [tf.config.experimental.get_device_details(gpu).get("device_name", "?") for gpu in gpus]
    lines = [f"TensorFlow {tf.__version__}; GPUs: {', '.join(names) or 'none'}", ""]
    lines += ["| check | result | seconds |", "| --- | --- | --- |"]
    for outcome in ("failed", "error", "passed", "skipped"):
        for report in terminalreporter.stats.get(outcome, ()):
            check = report.nodeid.rpartition("::test_")[2].replace("_", " ")
            lines.append(f"| {check} | {outcome} | {report.duration:.1f} |")
    terminalreporter.write_line("\n" + "\n".join(lines))
