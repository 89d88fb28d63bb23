"""What every command shares: flags in, one function called, an exit status out."""

import faulthandler
import importlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from tfloop.cli import manual
from tfloop.errors import InputError, Interrupted, RunError, log, without_passwords
from tfloop.settings import parser
from tfloop.util import startup, terminal

_SECONDS_AFTER_FAILURE, _SECONDS_TO_EXIT = 5, 120


def run(
    introduction: str | None,
    kind: Any,
    name: str,
    *,
    tensorflow: bool = False,
    earlier: parser.Earlier | None = None,
) -> NoReturn:
    """Parses the command line into `kind` and calls the function `name` in `commands`.

    One that does not ask for `tensorflow` loads it itself, after its quick checks.
    """
    argv = sys.argv[1:]
    if {"--help", "-h", "-help", "--helpfull", "--helpshort"} & set(argv):
        print(manual.help_text(introduction or "", kind))
        sys.exit(0)
    _set_up_output()
    startup.quiet = True

    def command() -> None:
        settings = parser.parse(kind, argv, earlier)
        if tensorflow:
            startup.load_tensorflow()
        getattr(importlib.import_module("tfloop.cli.commands"), name)(settings)

    _leave(_status_of(command))


def _leave(status: int) -> NoReturn:
    """Ends the process for certain: a job that hangs at its exit keeps its GPUs."""

    def set_deadlines() -> None:
        # The first ends a wait for a stuck thread; the second works when no Python code can run.
        timer = threading.Timer(
            _SECONDS_AFTER_FAILURE if status else _SECONDS_TO_EXIT, os._exit, [status]
        )
        timer.daemon = True
        timer.start()
        faulthandler.dump_traceback_later(_SECONDS_TO_EXIT + 1, exit=True, file=2)

    try:
        sys.stdout.flush()
    except OSError:
        _silence(sys.stdout)
    # Only once Python does end, before it waits for threads: a notebook may run a command too.
    threading._register_atexit(set_deadlines)  # type: ignore[attr-defined]
    sys.exit(status)


def _silence(stream: Any) -> None:
    """Or Python would change the exit status, when it fails to flush the stream."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.levelno < logging.WARNING:
            return record.getMessage()
        return terminal.wrapped(f"Warning: {record.getMessage()}", indent=2, stream=sys.stderr)


def _set_up_output() -> None:
    # A job's log is read while the job runs, and must survive any name in any locale.
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False


def _status_of(command: Callable[[], None]) -> int:
    try:
        command()
    except InputError as error:
        return _fail(2, f"Error: {error}")
    except Interrupted as error:
        return _fail(75, str(error))
    except BrokenPipeError:  # As in `predict | head`.
        _silence(sys.stdout)
        return 141
    except (RunError, OSError) as error:
        return _fail(1, f"Error: {error}")
    except KeyboardInterrupt:
        return _fail(130, "Quit.")
    except Exception:
        return _fail(1, traceback.format_exc())
    return 0


def _fail(status: int, message: str) -> int:
    if message:
        try:
            print(without_passwords(message), file=sys.stderr, flush=True)
        except OSError:  # The terminal is gone.
            _silence(sys.stderr)
    return status
