"""Tells which of two runs is better on the same clips, and how sure that is.

    python -m tfloop.compare --model_dirs=runs/first,runs/second --files='data/test-*'
    python -m tfloop.compare --model_dirs='runs/small-*,runs/large-*' --files='data/test-*'

With several seeds a side, the intervals cover the luck of training as well as that of the clips. It
also lists the classes that changed most and the settings that differ, and writes a page of curves.
"""

from tfloop.cli import main
from tfloop.experiment.settings import CompareSettings

__all__: list[str] = []

if __name__ == "__main__":
    main.run(__doc__, CompareSettings, "compare", tensorflow=True)
