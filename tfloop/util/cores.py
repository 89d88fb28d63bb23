"""How many threads are worth starting."""

import os


def available_cores() -> int:
    """Returns the number of cores that this process may run on.

    A scheduler such as Slurm may allow it fewer than the machine has.
    """
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
