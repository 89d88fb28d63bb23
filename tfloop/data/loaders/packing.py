"""How the windows that cover some clips are divided into batches."""

import heapq

import numpy as np

from tfloop.data.clips.windows import places_in_clips
from tfloop.data.rounding import divide_up

PADDING = -1  # In place of a window's number, for a row that holds none.


def pack_by_clip(clips: np.ndarray, replicas: int, rows: int) -> np.ndarray:
    """Returns window indices of shape [batch, replica, row], with each clip on one replica.

    So a replica can pool a clip's windows by itself. Each clip goes to the replica that has the
    fewest windows so far, and may run over several batches. Rows that are left over hold `PADDING`.

    Args:
        clips: The clip of each window, in rising order.
        replicas: How many replicas all workers have together.
        rows: The most rows that a replica takes in one batch.
    """
    counts = np.bincount(clips)
    replica_of_clip = np.zeros_like(counts)
    offset_of_clip = np.zeros_like(counts)
    loads = [(0, replica) for replica in range(replicas)]  # A heap, with the lightest first.
    for clip, count in enumerate(counts.tolist()):
        load, replica = loads[0]
        replica_of_clip[clip] = replica
        offset_of_clip[clip] = load
        heapq.heapreplace(loads, (load + count, replica))

    heaviest_load = max(load for load, _ in loads)
    rows = min(rows, heaviest_load)  # A batch size may be far beyond the data's.
    batches = divide_up(heaviest_load, rows)
    table = np.full((replicas, batches * rows), PADDING)
    offsets = offset_of_clip[clips] + places_in_clips(clips, counts)
    table[replica_of_clip[clips], offsets] = np.arange(len(clips))
    return table.reshape(replicas, batches, rows).swapaxes(0, 1)
