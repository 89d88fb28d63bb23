"""The accuracy and the CPU time of `train` on real sets of clips, through the commands.

TFLOOP_DATA=FOLDER python benchmarks/real_sets.py urbansound,mridangam,fsdd [flags of train]

urbansound is cross-validated over its own four folds, and the others are scored on their test sets.
Each set starts with an empty cache, so its time includes any embedding.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

DATA = Path(os.environ["TFLOOP_DATA"]).resolve()
FOLDS = {"urbansound": 4}


def command(folder, name, *flags):
    env = {**os.environ, "TFLOOP_CACHE_DIR": f"{folder}/cache"}
    argv = [sys.executable, "-m", f"tfloop.{name}", *flags]
    return subprocess.run(argv, cwd=folder, env=env, check=True, stdout=subprocess.PIPE).stdout


def cpu_minutes_so_far():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) / 60


def measure(name, folder, flags):
    """Returns the accuracy on each fold or on the test set, and the CPU minutes of training."""
    command(folder, "prepare", f"--manifest={DATA / name}/manifest.csv", "--output_dir=data")
    if name in FOLDS:
        flags = [*flags, f"--folds={FOLDS[name]}"]
    before = cpu_minutes_so_far()
    command(folder, "train", "--flagfile=data/data.cfg", "--model_dir=run", *flags)
    minutes = cpu_minutes_so_far() - before
    if name in FOLDS:
        results = json.loads(Path(folder, "run/folds.json").read_text())
        return results["accuracy"]["values"], minutes
    printed = command(folder, "evaluate", "--model_dir=run", "--files=data/test-*", "--json")
    return [json.loads(printed)["accuracy"]], minutes


def main(names, *flags):
    for name in names.split(","):
        with tempfile.TemporaryDirectory() as folder:
            accuracies, minutes = measure(name, folder, flags)
        mean = sum(accuracies) / len(accuracies)
        each = ", ".join(f"{accuracy:.3f}" for accuracy in accuracies)
        print(f"| {name} | {mean:.3f} ({each}) | {minutes:.1f} CPU minutes |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
