"""Scores TFRecords or audio files with a run's best model.

    python -m tfloop.predict --model_dir=runs/first --files=recordings/ --output=scores.csv

Audio is resampled and windowed as in validation. The CSV has a row per clip, in input order: its
id, then a probability per class. --embeddings writes what the classifier takes instead, and
--events a Raven table or an Audacity track for each recording.
"""

from tfloop.cli import main
from tfloop.experiment.settings import PredictSettings

__all__: list[str] = []

if __name__ == "__main__":
    main.run(__doc__, PredictSettings, "predict", tensorflow=True)
