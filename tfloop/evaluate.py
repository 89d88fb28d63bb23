"""Judges a run's best model on labelled TFRecords.

    python -m tfloop.evaluate --model_dir=runs/first --files='data/test-*.tfrecord'

It gives exact macro and micro metrics with 95% bootstrap intervals, a table per class, and
report.html. Thresholds that were tuned on the validation data are applied too.
"""

from tfloop.cli import main
from tfloop.experiment.settings import EvaluateSettings

__all__: list[str] = []

if __name__ == "__main__":
    main.run(__doc__, EvaluateSettings, "evaluate", tensorflow=True)
