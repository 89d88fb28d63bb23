"""Trains an audio classifier on TFRecords, on every GPU or on a cluster.

    python -m tfloop.train --flagfile=data/data.cfg --model_dir=runs/first
    python -m tfloop.train --train_files=shards/ --valid_fraction=0.1 --model_dir=runs/second

The schema, the task and the training settings follow from the data unless flags give them, and
are printed at the start. The run's folder gets flags.cfg, metrics.jsonl, checkpoints, the best
weights and report.html. The same command continues a run that was stopped or killed.
"""

from tfloop.cli import main
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import stored_flags

__all__: list[str] = []

if __name__ == "__main__":
    main.run(__doc__, TrainSettings, "train", earlier=stored_flags.inherited)
