"""What every command shares: it parses flags, calls one function, and exits with a status."""

import faulthandler
import importlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn, TextIO

from tfloop.cli import manual
from tfloop.errors import InputError, Interrupted, RunError, log, without_passwords
from tfloop.settings import parser
from tfloop.util import startup, terminal

_HELP_FLAGS = {"--help", "-h", "-help", "--helpfull", "--helpshort"}

# The exit statuses. The last two are those that a shell reports for SIGINT and SIGPIPE.
_DONE = 0
_FAILED = 1
_BAD_INPUT = 2
_STOPPED_AFTER_SAVING = 75
_QUIT = 130
_BROKEN_PIPE = 141

# How long the process may take to end, after a failure and otherwise.
_SECONDS_AFTER_FAILURE = 5
_SECONDS_TO_EXIT = 120


def run(
    introduction: str | None,
    settings_class: type,
    command_name: str,
    *,
    tensorflow: bool = False,
    earlier: parser.Earlier | None = None,
) -> NoReturn:
    """Runs a command with the flags on the command line, and ends the process.

    Args:
        introduction: The text above the flags in `--help`.
        settings_class: The dataclass of the command's flags.
        command_name: The function in `commands` that does the work.
        tensorflow: Whether to load TensorFlow first. Otherwise the command does, after its checks.
        earlier: A function from the given flags to the stored flags of the run that they would
            continue. Those then serve as defaults.
    """
    argv = sys.argv[1:]
    if _HELP_FLAGS.intersection(argv):
        help_text = manual.help_text(introduction or "", settings_class)
        sys.exit(_exit_status_of(lambda: print(help_text, flush=True)))
    _set_up_output()
    startup.quiet = True

    def command() -> None:
        settings: object = parser.parse(settings_class, argv, earlier)
        if tensorflow:
            startup.load_tensorflow()
        commands = importlib.import_module("tfloop.cli.commands")
        getattr(commands, command_name)(settings)

    _end_process(_exit_status_of(command))


def _exit_status_of(command: Callable[[], None]) -> int:
    """Runs a command, prints the cause of any failure, and returns the exit status."""
    try:
        command()
    except InputError as error:
        _print_error(f"Error: {error}")
        return _BAD_INPUT
    except Interrupted as error:
        _print_error(str(error))
        return _STOPPED_AFTER_SAVING
    except BrokenPipeError:  # As in `predict | head`.
        _discard_output(sys.stdout)
        return _BROKEN_PIPE
    except (RunError, OSError) as error:
        _print_error(f"Error: {error}")
        return _FAILED
    except KeyboardInterrupt:
        _print_error("Quit.")
        return _QUIT
    except Exception:
        _print_error(traceback.format_exc())
        return _FAILED
    return _DONE


def _end_process(status: int) -> NoReturn:
    """Calls `sys.exit(status)`, and forces the process to end if Python's shutdown then hangs.

    A job that hangs at its exit would keep its GPUs.
    """

    def set_deadlines() -> None:
        # The timer ends a wait for a stuck thread. faulthandler works even if no Python can run.
        seconds = _SECONDS_TO_EXIT if status == _DONE else _SECONDS_AFTER_FAILURE
        timer = threading.Timer(seconds, os._exit, [status])
        timer.daemon = True
        timer.start()
        faulthandler.dump_traceback_later(_SECONDS_TO_EXIT + 1, exit=True, file=2)

    try:
        sys.stdout.flush()
    except OSError:
        _discard_output(sys.stdout)
    # The deadlines start only if Python really ends, since a notebook may run a command too. This
    # hook, unlike `atexit`, runs before Python waits for its threads.
    threading._register_atexit(set_deadlines)  # type: ignore[attr-defined]
    sys.exit(status)


def _print_error(message: str) -> None:
    if not message:
        return
    try:
        print(without_passwords(message), file=sys.stderr, flush=True)
    except OSError:  # The terminal is gone.
        _discard_output(sys.stderr)


def _discard_output(stream: TextIO) -> None:
    """Redirects a broken stream to /dev/null.

    Python flushes the stream at exit, and a failure then would change the exit status.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Formatter(logging.Formatter):
    """Prefixes warnings and errors with "Warning:" and wraps them. Other messages are unchanged."""

    def format(self, record: logging.LogRecord) -> str:
        if record.levelno < logging.WARNING:
            return record.getMessage()
        return terminal.wrapped(f"Warning: {record.getMessage()}", indent=2, stream=sys.stderr)


def _set_up_output() -> None:
    """Sends tfloop's log to stderr, and makes stdout line-buffered and safe for any character."""
    # Each line is flushed, since a job's log file is read while the job runs. Characters that the
    # locale cannot encode, as in a file or class name, are escaped so that printing does not raise.
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False
