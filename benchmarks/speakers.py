"""Accuracy on FSDD with each speaker left out in turn, through the commands.

TFLOOP_DATA=FOLDER python benchmarks/speakers.py [flags of train]

Each run starts with an empty cache, so its time includes indexing and embedding.
"""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FSDD = Path(os.environ["TFLOOP_DATA"], "fsdd")


def command(folder, name, *flags):
    env = {**os.environ, "TFLOOP_CACHE_DIR": f"{folder}/cache"}
    argv = [sys.executable, "-m", f"tfloop.{name}", *flags]
    return subprocess.run(argv, cwd=folder, env=env, check=True, stdout=subprocess.PIPE).stdout


def left_out(speaker, rows, folder):
    with open(f"{folder}/manifest.csv", "w", newline="") as file:
        table = [
            (FSDD.resolve() / r["path"], r["label"], "test" if r["speaker"] == speaker else "train")
            for r in rows
        ]
        csv.writer(file).writerows([("path", "label", "split"), *table])
    command(folder, "prepare", "--manifest=manifest.csv", "--output_dir=data")
    start = time.monotonic()
    command(folder, "train", "--flagfile=data/data.cfg", "--model_dir=run", *sys.argv[1:])
    seconds = time.monotonic() - start
    said = command(folder, "evaluate", "--model_dir=run", "--files=data/test-*", "--json")
    return json.loads(said)["accuracy"], seconds


def main():
    rows, accuracies = list(csv.DictReader((FSDD / "manifest.csv").read_text().splitlines())), []
    for speaker in sorted({row["speaker"] for row in rows}):
        with tempfile.TemporaryDirectory() as folder:
            accuracy, seconds = left_out(speaker, rows, folder)
        print(f"| {speaker} | {accuracy:.3f} | {seconds:.0f} s |", flush=True)
        accuracies.append(accuracy)
    print(f"| mean | {statistics.mean(accuracies):.3f} | |")


if __name__ == "__main__":
    main()
