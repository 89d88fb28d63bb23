"""The start of a command: when it began, and TensorFlow loaded without its noise."""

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

quiet = False  # Set by the commands. A program's logging is its own affair.
_job_began: contextvars.ContextVar[float] = contextvars.ContextVar("job_began")


@contextlib.contextmanager
def job() -> Iterator[None]:
    """Marks the start of the work that leads up to a `fit`, so that it counts as start-up."""
    token = _job_began.set(time.monotonic())
    try:
        yield
    finally:
        _job_began.reset(token)


def beginning_of_job() -> float:
    """Returns when the enclosing `job` began, by `time.monotonic`; or outside one, the present."""
    return _job_began.get(time.monotonic())


def load_tensorflow() -> None:
    """Setting TF_CPP_MIN_LOG_LEVEL brings the noise back."""
    require_keras_3_on_tensorflow()
    if not quiet or "TF_CPP_MIN_LOG_LEVEL" in os.environ or "tensorflow" in sys.modules:
        return
    os.environ.update(
        TF_CPP_MIN_LOG_LEVEL="3", GRPC_VERBOSITY=os.environ.get("GRPC_VERBOSITY", "NONE")
    )
    # Some of it is written by C++ before that variable is read.
    sys.stderr.flush()
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), 2)
        try:
            importlib.import_module("tensorflow")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    gc.freeze()  # Or every full collection stops training to walk through TensorFlow's modules.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)
