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
# TensorFlow raises FailedPreconditionError with such a message for a restarted worker. It
# raises the same class when cuDNN does not start, or a variable has no value.
_RESTARTED_WORKER = re.compile(r"incarnation|was restarted|has restarted", re.IGNORECASE)

# What surrounds the cause in TensorFlow's messages: whole lines, inline tags, and an appendix.
_PREAMBLE_STARTS = ("Graph execution error", "Detected at node", "File ", "<stack traces")
_INLINE_BOILERPLATE = re.compile(r"\{\{function_node [^}]*\}\}|\d+ root error\(s\) found\.|\(0\) ")
_APPENDIX_START = re.compile(r"\[\[|\[Op:|Additional GRPC error|=== Source Location")
_LONGEST_CAUSE = 400


@contextlib.contextmanager
def watching_workers(complaint: str = LOST_WORKER) -> Iterator[None]:
    """Guards a `with` block that runs a collective, so that a lost worker cannot hang it.

    A network error is raised as a RunError with the message `complaint`. If the block outlasts
    `worker_timeout`, the watchdog prints that message and ends the process. A
    FailedPreconditionError also becomes a RunError, which says whether it is this worker's own.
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
    """Returns an error's message on one line, without TensorFlow's stack trace and node names."""
    lines = [line.strip() for line in error.message.splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith(_PREAMBLE_STARTS))
    text = _INLINE_BOILERPLATE.sub("", text)
    cause = _APPENDIX_START.split(text)[0]
    return cause.strip()[:_LONGEST_CAUSE]
