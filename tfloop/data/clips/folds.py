"""Cross-validation: which clips a fold trains on, validates on and is scored on.

Stored runs rest on these very draws. They ignore a run's seed, so that runs can be paired.
"""

import re
from typing import NamedTuple

import numpy as np

from tfloop.data.clips.clips import RecordClips
from tfloop.data.labels.labels import Labels
from tfloop.data.paths import natural_key
from tfloop.errors import InputError, listing, log

_RANGES = 10  # Into which a regression's first label is cut, to be spread like classes.


class Split(NamedTuple):
    train: RecordClips
    valid: RecordClips | None
    held_out: RecordClips
    how: str


def split(
    clips: RecordClips,
    folds: int,
    fold: int,
    valid_fraction: float | None,
    group_key: str | None,
    fold_key: str | None,
) -> Split:
    """`fold` counts from 1. Validation clips are taken from the other folds, in whole groups."""
    groups, strata = _groups(clips, group_key), _strata(clips)
    if (homes := _own_folds(clips, folds, fold_key)) is not None:
        how = "the data's own"
    elif (count := groups.max() + 1) < folds:
        raise InputError(
            f"--folds={folds} needs as many groups, but the clips are in {count}. "
            "--group_key=none lets every clip go its own way."
        )
    else:
        homes, how = _spread(groups, strata, folds), f"stratified, over {count:,} groups"
    rest, valid = np.flatnonzero(homes != fold - 1), None
    if valid_fraction:
        inner = np.unique(groups[rest], return_inverse=True)[1]
        inner = inner if inner.any() else np.arange(len(rest))
        if len(rest) < 2:
            raise InputError(f"Fold {fold} leaves too few clips to train and validate on.")
        parts = min(max(round(1 / valid_fraction), 2), inner.max() + 1)
        chosen = _spread(inner, strata.of_clips(rest), parts) < max(
            round(valid_fraction * parts), 1
        )
        rest, valid = rest[~chosen], clips.subset(rest[chosen])
    return Split(clips.subset(rest), valid, clips.subset(np.flatnonzero(homes == fold - 1)), how)


def _feature(clips: RecordClips, key: str | None, usual: str) -> list[str] | None:
    if key == "none" or not (key or clips.index.has_feature(usual)):
        return None
    stored = clips.index.feature(key or usual, f"{usual}_key")
    if (wrong := stored.counts[clips.records] != 1).any():
        first = clips.index.where(int(clips.records[wrong.argmax()]))
        raise InputError(f"{first}: {key or usual!r} (--{usual}_key) must hold one value.")
    values = np.zeros(len(stored.counts))
    values[stored.rows] = stored.values
    return [stored.words[int(v)] if stored.words else f"{v:.9g}" for v in values[clips.records]]


def _groups(clips: RecordClips, key: str | None) -> np.ndarray:
    """Without a feature for them, the segments of one recording are a group."""
    names = _feature(clips, key, "group") or [
        re.sub(r"@[\d.]+-[\d.]+$", "", i) for i in clips.ids()
    ]
    return np.unique(names, return_inverse=True)[1]


def _own_folds(clips: RecordClips, folds: int, key: str | None) -> np.ndarray | None:
    if (names := _feature(clips, key, "fold")) is None:
        return None
    places = {name: i for i, name in enumerate(sorted(set(names), key=natural_key))}
    if len(places) == folds:
        return np.array([places[name] for name in names])
    misfit = f"The records have {len(places)} folds ({listing(list(places))}), not --folds={folds}"
    if key:
        raise InputError(f"{misfit}.")
    log.warning(f"{misfit}, so new ones are drawn.")
    return None


def _strata(clips: RecordClips) -> Labels:
    labels, classes, rows = clips.labels, clips.spec.classes, np.arange(len(clips))
    assert labels and classes
    if not classes.regression:
        return labels
    ranks = np.argsort(np.argsort(labels.dense(rows)[:, 0], kind="stable"))
    return Labels((len(rows), _RANGES), rows, ranks * _RANGES // len(rows), np.ones(len(rows)))


def _spread(groups: np.ndarray, labels: Labels, parts: int) -> np.ndarray:
    """Each clip's part. A group goes to the part that has least of its classes and of all clips."""
    count, width = groups.max() + 1, labels.shape[1] + 1
    rows = np.concatenate([groups[labels.rows], groups])
    columns = np.concatenate([labels.columns, np.full(len(groups), width - 1)])
    cells, sizes = np.unique(rows * width + columns, return_counts=True)
    owners, classes = np.divmod(cells, width)
    edges, totals = np.searchsorted(owners, np.arange(count + 1)), np.bincount(classes, sizes)
    shares = sizes / totals[classes]
    # Those that hold most of some class go first, while there is room to even them out.
    order = np.lexsort(
        (np.random.RandomState(0).permutation(count), -np.maximum.reduceat(shares, edges[:-1]))
    )
    held, homes = np.zeros((parts, width)), np.zeros(count, int)
    for group in order.tolist():
        own = slice(edges[group], edges[group + 1])
        homes[group] = home = (held[:, classes[own]] * shares[own]).sum(1).argmin()
        held[home, classes[own]] += shares[own]
    return homes[groups]
