"""Kills a run at random moments, during saves too, and compares it with an unbroken one.

Most kills hit a process with two replicas. The others hit one of two workers.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tfloop.run_dir.folder import RunFolder

ROOT = Path(__file__).parent.parent
TIMINGS = ("_per_", "seconds", "input_wait")


def python(*argv):
    subprocess.run([sys.executable, *map(str, argv)], check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def started(flags, workers):
    """The processes of one job. The first is the chief."""
    with contextlib.ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)
        ]
        cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]}
    command = [sys.executable, "-m", "tfloop.train", *flags, *["--cpu_replicas=2"] * (workers == 1)]
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(workers))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen(command, env={**os.environ, "TF_CONFIG": json.dumps(config)}, **pipes)
        for config in configs
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with process:  # Closes its pipe, and waits.
                process.kill()


def finish(flags, workers):
    with started(flags, workers) as processes:
        for process in processes:
            said = process.communicate()[0]
            assert process.returncode == 0, said


def kill_once(flags, workers, folder, chance):
    """Returns whether the kill cut a save short."""
    during_save, victim = chance.random() < 0.5, chance.randrange(workers)
    with started(flags, workers) as processes:
        chief = processes[0]
        if chance.random() < 0.1:  # While it starts, or restores.
            time.sleep(chance.uniform(0, 8))
        else:
            for _ in range(chance.randint(1, 6)):  # So the run gets on, however slow its steps.
                assert any(" ms/step" in line for line in chief.stdout), "the run ended too soon"
            time.sleep(chance.uniform(0, 0.3))
            while during_save and chief.poll() is None and not any(folder.glob("*/.*.partial")):
                pass
            processes[victim].kill()
            statuses = sorted(process.wait(120) for process in processes)
            assert statuses == [-9, *[1] * (workers - 1)], f"the workers ended with {statuses}"
    return any(folder.glob("*/.*.partial"))


def outcome(folder):
    run = RunFolder(folder)
    rows = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    rows = [{k: v for k, v in row.items() if not any(t in k for t in TIMINGS)} for row in rows]
    return rows, [*run.checkpoints.newest().arrays.values(), *run.weights("best").values]


def identical(ours, theirs):
    (rows, arrays), (expected_rows, expected) = outcome(ours), outcome(theirs)
    pairs = zip(arrays, expected, strict=True)
    return rows == expected_rows and all(np.array_equal(a, b) for a, b in pairs)


def soak(scratch, workers, kills, chance):
    flags = [f"--flagfile={scratch}/data/data.cfg", f"--epochs={kills + 3}", "--batch_size=8"]
    flags += ["--log_interval=2", "--checkpoint_interval=3", "--ema_decay=0.9", "--nojit_compile"]
    flags.append("--worker_timeout=60")  # A survivor does not always notice the kill itself.
    whole, broken = scratch / f"whole-{workers}", scratch / f"broken-{workers}"
    finish([*flags, f"--model_dir={whole}"], workers)
    flags.append(f"--model_dir={broken}")
    cut = sum(kill_once(flags, workers, broken, chance) for _ in range(kills))
    finish(flags, workers)
    same = identical(broken, whole)
    result = "identical" if same else "DIFFERENT"
    print(f"{workers} worker(s), {kills} kills, {cut} of them inside a save: {result}.", flush=True)
    return same


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=85, help="of a single process")
    parser.add_argument("--worker_kills", type=int, default=15, help="of one of two workers")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    python(ROOT / "examples" / "synthesize_recordings.py", scratch / "audio")
    python("-m", "tfloop.prepare", f"--audio_dir={scratch}/audio", f"--output_dir={scratch}/data")
    chance, plan = random.Random(args.seed), {1: args.kills, 2: args.worker_kills}
    results = [soak(scratch, workers, kills, chance) for workers, kills in plan.items() if kills]
    return 0 if all(results) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
