"""What `small` gains on FSDD from a teacher, with 120 labelled clips and 2,580 without labels.

TFLOOP_DATA=FOLDER python benchmarks/teacher.py

The labelled clips are two takes of each digit by each speaker, and each choice of takes gives a
row. All runs have their default settings, and are scored on the official test set.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FSDD = Path(os.environ["TFLOOP_DATA"], "fsdd").resolve()
LABELLED_TAKES = [(5, 6), (7, 8), (9, 10), (11, 12)]
RUNS = {
    "alone": [],
    "teacher": ["--backbone=openai/whisper-tiny"],
    "student": ["--teacher=teacher", "--unlabeled_files=unlabelled"],
}


def command(name, *flags):
    argv = [sys.executable, "-m", f"tfloop.{name}", *flags]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE).stdout


def divide_the_clips(takes):
    """Writes manifest.csv with the labelled and the test clips, and links to the others."""
    Path("unlabelled").mkdir()
    table = [("path", "label", "split")]
    for row in csv.DictReader((FSDD / "manifest.csv").read_text().splitlines()):
        path = FSDD / row["path"]
        take = int(path.stem.rpartition("_")[2])
        if row["split"] == "test" or take in takes:
            table.append((path, row["label"], row["split"]))
        else:
            Path("unlabelled", path.name).symlink_to(path)
    with open("manifest.csv", "w", newline="") as file:
        csv.writer(file).writerows(table)


def accuracies(takes):
    """Trains each of `RUNS` in the current folder, and yields its accuracy."""
    divide_the_clips(takes)
    command("prepare", "--manifest=manifest.csv", "--output_dir=data")
    for name, flags in RUNS.items():
        command("train", "--flagfile=data/data.cfg", f"--model_dir={name}", *flags)
        printed = command("evaluate", f"--model_dir={name}", "--files=data/test-*", "--json")
        yield json.loads(printed)["accuracy"]


def main():
    print(f"| labelled takes | {' | '.join(RUNS)} |")
    for takes in LABELLED_TAKES:
        with tempfile.TemporaryDirectory() as work:
            os.chdir(work)
            cells = [f"{accuracy:.3f}" for accuracy in accuracies(takes)]
        print(f"| {takes[0]} and {takes[1]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
