"""Records when a job began, and imports TensorFlow without its log messages."""

import contextlib
import contextvars
import gc
import importlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator

from tfloop.util.backend import require_keras_3_on_tensorflow

_STDERR_DESCRIPTOR = 2

# Whether to silence TensorFlow. Only the commands set it: a program's logging is its own affair.
quiet = False
_job_began: contextvars.ContextVar[float] = contextvars.ContextVar("job_began")


@contextlib.contextmanager
def job() -> Iterator[None]:
    """Records the present time as the start of the training job inside a `with` block.

    The work before `fit`, such as opening the data, then counts as start-up in the run's timings.
    """
    token = _job_began.set(time.monotonic())
    try:
        yield
    finally:
        _job_began.reset(token)


def beginning_of_job() -> float:
    """Returns the `time.monotonic` at which the enclosing `job` block began, or else now."""
    return _job_began.get(time.monotonic())


def load_tensorflow() -> None:
    """Checks Keras's back end and, if `quiet` is set, imports TensorFlow with its logs off.

    A user who sets TF_CPP_MIN_LOG_LEVEL keeps the logs. Then, and without `quiet`, which only
    the commands set, the import is left to the first module that needs it.
    """
    require_keras_3_on_tensorflow()
    if not quiet or "TF_CPP_MIN_LOG_LEVEL" in os.environ or "tensorflow" in sys.modules:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # Fatal errors only.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with _stderr_discarded():  # Some lines are written by C++ before those variables are read.
        importlib.import_module("tensorflow")
    gc.freeze()  # Or every full collection stops training to walk through TensorFlow's modules.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    """Discards all that the process writes to stderr during the block, from C++ too."""
    sys.stderr.flush()
    real_stderr = os.dup(_STDERR_DESCRIPTOR)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(real_stderr, _STDERR_DESCRIPTOR)
            os.close(real_stderr)
