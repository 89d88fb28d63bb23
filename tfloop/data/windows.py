"""Where windows lie in clips, and how they are packed into batches for validation."""

import heapq

import numpy as np

from tfloop.data.spec import DataSpec

# A random window whose peak is below this share of the clip's is drawn again.
_QUIET = 0.01


def cut(clip: np.ndarray, start: int, out: np.ndarray) -> None:
    """Fills the zeroed `out` from `start` on, which is negative where a short waveform is padded.

    Frames have no value for silence, so a short clip of frames is repeated instead.
    """
    window = len(out)
    if clip.ndim > 1 and len(clip) < window:
        out[:] = clip[np.arange(window) % len(clip)]
    else:
        part = clip[max(start, 0) : start + window]
        out[max(-start, 0) :][: len(part)] = part


def random_start(clip: np.ndarray, window: int, draws: np.ndarray) -> int:
    """A start for training, from uniform `draws`, of which later ones replace a silent window."""
    spare = len(clip) - window
    if spare <= 0 or clip.ndim > 1:
        return int(np.sign(spare)) * int(draws[0] * (abs(spare) + 1)) if spare else 0
    # Every 8th sample tells well enough whether there is any sound.
    levels = np.abs(clip[::8])
    floor = _QUIET * levels.max()
    for draw in draws:
        start = int(draw * (spare + 1))
        if levels[start // 8 : (start + window) // 8 + 1].max() >= floor:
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
