"""Kills a run at random moments, during saves too, and compares it with an unbroken one."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tfloop.run.folder import RunFolder

ROOT = Path(__file__).parent.parent
TIMINGS = ("_per_", "seconds", "input_wait")


def python(*argv):
    subprocess.run([sys.executable, *map(str, argv)], check=True, stdout=subprocess.DEVNULL)


def kill_once(command, folder, chance):
    """Returns whether the kill cut a save short."""
    during_save = chance.random() < 0.5
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as process:
        if chance.random() < 0.1:  # While it starts, or restores.
            time.sleep(chance.uniform(0, 8))
        else:
            assert any(" ms/step" in line for line in process.stdout), "the run ended too soon"
            time.sleep(chance.uniform(0, 0.3))
            while during_save and process.poll() is None and not any(folder.glob("*/.*.partial")):
                pass
        process.kill()
    return any(folder.glob("*/.*.partial"))


def outcome(folder):
    run = RunFolder(folder)
    rows = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    rows = [{k: v for k, v in row.items() if not any(t in k for t in TIMINGS)} for row in rows]
    return rows, [*run.checkpoints.newest().arrays.values(), *run.weights("best")[1]]


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    python(ROOT / "examples" / "synthesize_recordings.py", scratch / "audio")
    python("-m", "tfloop.prepare", f"--audio_dir={scratch}/audio", f"--output_dir={scratch}/data")
    command = ["-m", "tfloop.train", f"--flagfile={scratch}/data/data.cfg", "--cpu_replicas=2"]
    command += [
        f"--epochs={args.kills}",
        "--batch_size=8",
        "--log_interval=2",
        "--checkpoint_interval=3",
    ]
    command += ["--ema_decay=0.9", "--nojit_compile"]
    whole, broken, chance = scratch / "whole", scratch / "broken", random.Random(args.seed)
    python(*command, f"--model_dir={whole}")
    cut = sum(
        kill_once([*command, f"--model_dir={broken}"], broken, chance) for _ in range(args.kills)
    )
    python(*command, f"--model_dir={broken}")
    (rows, arrays), (expected_rows, expected) = outcome(broken), outcome(whole)
    same = rows == expected_rows and all(
        np.array_equal(a, b) for a, b in zip(arrays, expected, strict=True)
    )
    print(
        f"{args.kills} kills, {cut} of them inside a save: {'identical' if same else 'DIFFERENT'}."
    )
    return 0 if same else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
