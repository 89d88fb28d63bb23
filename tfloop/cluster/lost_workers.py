"""Tells a lost worker apart from this worker's own failure, and reports either with its cause."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from tfloop.cluster.watchdog import watchdog
from tfloop.errors import RunError

LOST_WORKER = "A worker was lost or is stuck. The same command continues from the last checkpoint."

_NETWORK_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)
# TensorFlow raises FailedPreconditionError for a worker that was restarted, in these words. It
# raises the same class when cuDNN does not start, or a variable has no value.
_RESTARTED_WORKER = re.compile(r"incarnation|was restarted|has restarted", re.IGNORECASE)

# What surrounds the cause in TensorFlow's messages: whole lines, marks inside it, and an appendix.
_PREAMBLE_STARTS = ("Graph execution error", "Detected at node", "File ", "<stack traces")
_MARKS = re.compile(r"\{\{function_node [^}]*\}\}|\d+ root error\(s\) found\.|\(0\) ")
_APPENDIX_START = re.compile(r"\[\[|\[Op:|Additional GRPC error|=== Source Location")
_LONGEST_CAUSE = 400


@contextlib.contextmanager
def watching_workers(complaint: str = LOST_WORKER) -> Iterator[None]:
    """Wraps work that holds a collective, so that a lost worker ends it with `complaint`.

    An error of the network becomes a RunError. If the work hangs, the watchdog ends the process.
    """
    try:
        with watchdog.waiting(complaint):
            yield
    except _NETWORK_ERRORS as error:
        raise RunError(f"{complaint} TensorFlow says: {cause_of(error)}") from error
    except tf.errors.FailedPreconditionError as error:
        if _RESTARTED_WORKER.search(error.message):
            raise RunError(f"{complaint} TensorFlow says: {cause_of(error)}") from error
        raise RunError(f"TensorFlow failed on this worker: {cause_of(error)}") from error


def cause_of(error: tf.errors.OpError) -> str:
    """Returns an error's own words on one line, without TensorFlow's stack and node names."""
    lines = [line.strip() for line in error.message.splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith(_PREAMBLE_STARTS))
    text = _MARKS.sub("", text)
    cause = _APPENDIX_START.split(text)[0]
    return cause.strip()[:_LONGEST_CAUSE]
