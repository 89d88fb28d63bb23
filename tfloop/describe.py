"""Shows what TFRecords hold: schema, counts, durations, label balance and damage.

    python -m tfloop.describe --files=shards/

It ends with the flags that would train on the files. Where the records are ambiguous, it says
which flag settles that.
"""

from tfloop.cli import main
from tfloop.experiment.settings import DescribeSettings

__all__: list[str] = []

if __name__ == "__main__":
    main.run(__doc__, DescribeSettings, "describe", tensorflow=True)
