"""Runs variants in a process each, taking turns, so that noise hits all alike."""

import io
import multiprocessing
import os
import platform
import statistics
import sys
import time
from pathlib import Path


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
    """
    context, pipes, processes, results = multiprocessing.get_context("spawn"), {}, [], {}
    for name, (make, *arguments) in variants.items():
        pipes[name], theirs = context.Pipe()
        processes.append(
            context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        )
        processes[-1].start()
        theirs.close()

    def answer(name):
        try:
            return pipes[name].recv()
        except EOFError:
            return "the process died"

    for name in pipes:
        results[name] = answer(name) or []
    for _ in range(rounds):
        for name in [name for name in pipes if isinstance(results[name], list)]:
            pipes[name].send(True)
            result = answer(name)
            results[name] = result if isinstance(result, str) else [*results[name], result]
    for process in processes:
        process.kill()
        process.join()
    return results


def spread(values, digits=0):
    figures = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return "{} ({}-{})".format(*figures)


def verdict(what, value, target, higher=True):
    bound, met = ("at least", value >= target) if higher else ("at most", value <= target)
    print(
        f"  {what}: {value:.2f}; target {bound} {target}: {'met' if met else 'MISSED'}", flush=True
    )


def cpu_info():
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def print_machine():
    names = [
        line.partition(": ")[2] for line in cpu_info().splitlines() if line.startswith("model name")
    ]
    name = names[0] if names else platform.machine()
    print(f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}")
