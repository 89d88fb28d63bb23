"""Suggests a learning rate, from a short run in which the rate grows at every step.

    python -m tfloop.find_lr --flagfile=data/data.cfg

It takes the flags of train, and leaves no run behind. It plots each step's loss, and its last line
is the flag to train with.
"""

from tfloop.cli import main
from tfloop.experiment.settings import FindLrSettings

__all__: list[str] = []

if __name__ == "__main__":
    main.run(__doc__, FindLrSettings, "find_lr")
