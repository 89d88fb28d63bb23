"""Where windows lie in clips, and how they are packed into batches for validation."""

import heapq
from typing import Any

import numpy as np

from tfloop.data.spec import DataSpec
from tfloop.decoding.sound import LEVEL_STEP

# A random window whose peak is below this share of the clip's is drawn again.
QUIET = 0.01


def cut(clip: Any, start: int, out: np.ndarray) -> None:
    """Fills `out` from `start` on, which is negative where the clip is shorter."""
    before = max(-start, 0) if clip.ndim == 1 else 0
    part = clip[max(start, 0) : max(start, 0) + len(out) - before]
    out[before : before + len(part)] = part
    if len(part) < len(out):
        pad(out, before, len(part))


def pad(window: np.ndarray, start: int, count: int) -> None:
    """Fills a window around `count` values. Frames have no value for silence, so they repeat."""
    if window.ndim > 1 and count:
        window[:] = window[np.arange(len(window)) % count]
    else:
        window[:start] = window[start + count :] = 0


def first_starts(spare: Any, draws: Any) -> Any:
    """Where uniform draws put windows in clips that are longer by `spare`, or shorter."""
    return np.int64(draws * (abs(spare) + 1) * (1 - 2 * (spare < 0)))


def random_start(clip: Any, window: int, draws: np.ndarray) -> int:
    """A start for training, from uniform `draws`, of which later ones replace a silent window."""
    spare = len(clip) - window
    if spare <= 0 or clip.ndim > 1:
        return int(first_starts(spare, float(draws[0])))
    if (level := getattr(clip, "level", None)) is None:
        clip = clip[0 : len(clip)]
        level = np.abs(clip[::LEVEL_STEP]).max()
    for start in first_starts(spare, draws).tolist():
        part = clip[start - start % LEVEL_STEP : start + window + 1]
        if np.abs(part[::LEVEL_STEP]).max() >= QUIET * level:
            break
    return start


def cover(
    lengths: np.ndarray, spec: DataSpec, every: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The clip and the start of each validation window, in order.

    Windows overlap by half, and the last ends where the clip does. A lone window is centred.
    `every` covers the clips even where the spec asks for the centre alone.
    """
    spare = lengths - spec.window
    counts = np.maximum(-(-spare // spec.hop), 0) + 1
    if spec.pooling == "center" and not every:
        counts[:] = 1
    clips = np.repeat(np.arange(len(lengths)), counts)
    places = np.arange(len(clips)) - (counts.cumsum() - counts)[clips]
    starts = np.minimum(places * spec.hop, spare[clips])
    return clips, np.where(counts[clips] == 1, spare[clips] // 2, starts)


def lanes(clips: np.ndarray, replicas: int, rows: int) -> np.ndarray:
    """Window numbers as [batch, replica, row], with -1 for padding.

    Each clip goes whole to the replica that has least so far, and may run over several batches.
    """
    counts = np.bincount(clips)
    lane, offset = np.zeros_like(counts), np.zeros_like(counts)
    loads = [(0, replica) for replica in range(replicas)]
    for clip, count in enumerate(counts.tolist()):
        offset[clip], lane[clip] = load, replica = loads[0]
        heapq.heapreplace(loads, (load + count, replica))
    rows = min(rows, max(loads)[0])  # A batch size may be far beyond the data's.
    table = np.full((replicas, -(-max(loads)[0] // rows) * rows), -1)
    numbers = np.arange(len(clips))
    table[lane[clips], offset[clips] + numbers - (counts.cumsum() - counts)[clips]] = numbers
    return table.reshape(replicas, -1, rows).swapaxes(0, 1)
