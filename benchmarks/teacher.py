"""What `small` gains on FSDD from a teacher, with 120 labelled clips and 2,580 without labels.

TFLOOP_DATA=FOLDER python benchmarks/teacher.py

The labelled clips are two of each digit by each speaker. All three runs have their default
settings, and are scored on the official test set.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FSDD = Path(os.environ["TFLOOP_DATA"], "fsdd").resolve()
LABELLED_TAKES = ("_5.wav", "_6.wav")
RUNS = {
    "alone": [],
    "teacher": ["--backbone=openai/whisper-tiny"],
    "student": ["--teacher=teacher", "--unlabeled_files=unlabelled"],
}


def command(name, *flags):
    argv = [sys.executable, "-m", f"tfloop.{name}", *flags]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE).stdout


def divide_the_clips():
    """Writes manifest.csv with the labelled and the test clips, and links to the others."""
    Path("unlabelled").mkdir()
    table = [("path", "label", "split")]
    for row in csv.DictReader((FSDD / "manifest.csv").read_text().splitlines()):
        path = FSDD / row["path"]
        if row["split"] == "test" or path.name.endswith(LABELLED_TAKES):
            table.append((path, row["label"], row["split"]))
        else:
            Path("unlabelled", path.name).symlink_to(path)
    with open("manifest.csv", "w", newline="") as file:
        csv.writer(file).writerows(table)


def main():
    divide_the_clips()
    command("prepare", "--manifest=manifest.csv", "--output_dir=data")
    for name, flags in RUNS.items():
        command("train", "--flagfile=data/data.cfg", f"--model_dir={name}", *flags)
        printed = command("evaluate", f"--model_dir={name}", "--files=data/test-*", "--json")
        print(f"| {name} | {json.loads(printed)['accuracy']:.3f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        main()
