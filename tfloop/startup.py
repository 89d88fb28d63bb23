"""Loads TensorFlow for a command, without its start-up noise."""

import gc
import importlib
import logging
import os
import sys
import tempfile

from tfloop.backend import require_keras_3_on_tensorflow

quiet = False  # Set by the commands. A program's logging is its own affair.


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
