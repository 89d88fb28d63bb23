"""Runs variants in a process each, taking turns, so that noise hits all alike."""

import contextlib
import io
import json
import multiprocessing
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

_case = [""]
# Or glibc returns a step's buffers to the kernel, and where page faults are dear, the variants that
# allocate most lose up to half their speed.
_KEEP_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
    "MALLOC_TOP_PAD_": str(64 << 20),
}


class _Terminal(io.TextIOWrapper):
    """Keeps progress bars on, without showing them."""

    def isatty(self):
        return True


def _serve(pipe, make, arguments):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        sys.stdout = _Terminal(nowhere, encoding="utf-8")
        try:
            turn = make(*arguments)
            pipe.send(None)
            while pipe.recv():
                start = time.perf_counter()
                work = turn()
                pipe.send((work, time.perf_counter() - start))
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())[:60]}")
        os._exit(0)


def race(variants, rounds):
    """For each variant, its rounds as (result, seconds), or the error that it failed with.

    A variant is `(make, *arguments)`. `make` sets up, warms up and returns a function for a round.
    It is suspended between its turns, or its prefetching would go on in the others' time.
    """
    os.environ.update({**_KEEP_MEMORY, **os.environ})
    context, pipes, processes, results = multiprocessing.get_context("spawn"), {}, {}, {}
    for name, (make, *arguments) in variants.items():
        pipes[name], theirs = context.Pipe()
        processes[name] = context.Process(
            target=_serve, args=(theirs, make, arguments), daemon=True
        )
        processes[name].start()
        theirs.close()

    def answer(name):
        try:
            result = pipes[name].recv()
        except (EOFError, ConnectionResetError):
            processes[name].join()
            return f"the process died with exit code {processes[name].exitcode}"
        os.kill(processes[name].pid, signal.SIGSTOP)
        return result

    try:
        for name in pipes:
            results[name] = answer(name) or []
        for _ in range(rounds):
            for name in [name for name in pipes if isinstance(results[name], list)]:
                os.kill(processes[name].pid, signal.SIGCONT)
                with contextlib.suppress(BrokenPipeError):  # `answer` reports a dead process.
                    pipes[name].send(True)
                result = answer(name)
                results[name] = result if isinstance(result, str) else [*results[name], result]
    finally:
        for process in processes.values():
            process.kill()
            process.join()
    return results


def spread(values, digits=0):
    figures = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return "{} ({}-{})".format(*figures)


def verdict(what, value, target=None, higher=True):
    """Prints a result, and keeps it for table.py if TFLOOP_BENCH_RESULTS names a file."""
    outcome = ""
    if target is not None:
        bound, met = ("at least", value >= target) if higher else ("at most", value <= target)
        outcome = f"{bound} {target}: {'met' if met else 'MISSED'}"
    print(f"  {what}: {value:.2f}" + f"; target {outcome}" * bool(outcome), flush=True)
    if path := os.environ.get("TFLOOP_BENCH_RESULTS"):
        with open(path, "a") as file:
            print(json.dumps([_case[-1], what, f"{value:.2f}", outcome]), file=file)


def case(name, columns=""):
    """Begins the results of one workload."""
    _case.append(name)
    print(f"\n{name}{': ' * bool(columns)}{columns}", flush=True)


def cpu_info():
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def print_machine():
    names = [
        line.partition(": ")[2] for line in cpu_info().splitlines() if line.startswith("model name")
    ]
    name = names[0] if names else platform.machine()
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    found = (
        subprocess.run(query, capture_output=True, text=True) if shutil.which(query[0]) else None
    )
    gpus = ", ".join(found.stdout.splitlines()) if found and not found.returncode else "none"
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in ("tensorflow", "keras", "tfloop"))
    print(f"{name}, {len(os.sched_getaffinity(0))} cores; GPUs: {gpus}; {versions}")
