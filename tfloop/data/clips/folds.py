"""Cross-validation: which clips a fold trains on, validates on and is scored on.

Stored runs depend on these exact draws. They ignore a run's seed, so that runs can be paired.
"""

import re
from typing import NamedTuple

import numpy as np

from tfloop.data import splitting
from tfloop.data.clips.clips import RecordClips
from tfloop.data.labels.labels import Labels
from tfloop.data.paths import natural_key
from tfloop.data.records import keys
from tfloop.errors import InputError, listing, log

_REGRESSION_STRATA = 10
_SEGMENT_TIMES = re.compile(r"@[\d.]+-[\d.]+$")  # The end of an id such as "a.wav@1.5-3".


class Split(NamedTuple):
    """The clips of one fold.

    Attributes:
        train: The clips to train on.
        valid: The clips that pick the best weights, or None if none were asked for.
        held_out: The clips that the fold is scored on.
        how: The folds' origin for the log, such as "stratified, over 120 groups".
    """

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
    """Divides the clips for one fold, by the records' own folds or else by drawing them.

    Args:
        clips: The clips of all folds.
        folds: The number of folds.
        fold: The fold to hold out, counted from 1.
        valid_fraction: The share of the other folds to validate on, taken in whole groups.
        group_key: The feature that names a clip's group. None means the feature that `prepare`
            writes, if the records have it, and "none" means no feature.
        fold_key: The feature that names a clip's fold, given in the same way.
    """
    groups = _group_numbers(clips, group_key)
    strata = _strata(clips)
    fold_of_clip = _stored_folds(clips, folds, fold_key)
    origin = "the data's own"
    if fold_of_clip is None:
        num_groups = groups.max() + 1
        if num_groups < folds:
            raise InputError(
                f"--folds={folds} needs as many groups, but the clips are in {num_groups}. "
                "--group_key=none lets every clip go its own way."
            )
        fold_of_clip = splitting.spread(groups, strata, folds)
        origin = f"stratified, over {num_groups:,} groups"

    held_out = clips.subset(np.flatnonzero(fold_of_clip == fold - 1))
    rest = np.flatnonzero(fold_of_clip != fold - 1)
    if not valid_fraction:
        return Split(train=clips.subset(rest), valid=None, held_out=held_out, how=origin)

    if len(rest) < 2:
        raise InputError(f"Fold {fold} leaves too few clips to train and validate on.")
    is_valid = _validation_mask(groups[rest], strata.of_clips(rest), valid_fraction)
    train = clips.subset(rest[~is_valid])
    valid = clips.subset(rest[is_valid])
    return Split(train=train, valid=valid, held_out=held_out, how=origin)


def _validation_mask(groups: np.ndarray, strata: Labels, fraction: float) -> np.ndarray:
    """Returns a mask of the clips to validate on. Groups stay whole, unless there is only one."""
    distinct, renumbered = np.unique(groups, return_inverse=True)
    if len(distinct) == 1:
        renumbered = np.arange(len(groups))
    return splitting.hold_out_parts(renumbered, strata, fraction)


def _feature_texts(clips: RecordClips, key: str | None, usual_key: str) -> list[str] | None:
    """Returns each clip's one value of a feature as text, or None if no feature is to be used.

    Args:
        clips: The clips to look up.
        key: The feature that the user named, "none" for no feature, or None for `usual_key`.
        usual_key: The feature that is used by default if the records have it.
    """
    if key == "none":
        return None
    if not key and not clips.index.has_feature(usual_key):
        return None
    key = key or usual_key
    flag = f"{usual_key}_key"
    feature = clips.index.feature(key, flag)

    is_faulty = feature.counts[clips.records] != 1
    if is_faulty.any():
        location = clips.index.where(int(clips.records[is_faulty.argmax()]))
        raise InputError(f"{location}: {key!r} (--{flag}) must hold one value.")

    record_values = np.zeros(len(feature.counts))
    record_values[feature.rows] = feature.values
    clip_values = record_values[clips.records]
    if feature.words:
        return [feature.words[int(value)] for value in clip_values]
    return [f"{value:.9g}" for value in clip_values]


def _group_numbers(clips: RecordClips, key: str | None) -> np.ndarray:
    """Returns each clip's group as a number from 0, going by the feature `key` or the default one.

    Without such a feature, the segments of one recording form a group.
    """
    names = _feature_texts(clips, key, keys.GROUP)
    if not names:
        names = [_SEGMENT_TIMES.sub("", clip_id) for clip_id in clips.ids()]
    _, numbers = np.unique(names, return_inverse=True)
    return numbers


def _stored_folds(clips: RecordClips, folds: int, key: str | None) -> np.ndarray | None:
    """Returns the fold, from 0, that each clip's record names, or None if folds must be drawn."""
    clip_folds = _feature_texts(clips, key, keys.FOLD)
    if clip_folds is None:
        return None
    names = sorted(set(clip_folds), key=natural_key)
    if len(names) == folds:
        numbers = {name: number for number, name in enumerate(names)}
        return np.array([numbers[name] for name in clip_folds])

    mismatch = f"The records have {len(names)} folds ({listing(names)}), not --folds={folds}"
    if key:
        raise InputError(f"{mismatch}.")
    log.warning(f"{mismatch}, so new ones are drawn.")
    return None


def _strata(clips: RecordClips) -> Labels:
    """Returns the labels to stratify the folds by: the classes, or a regression's deciles.

    The deciles are those of the regression's first output.
    """
    labels = clips.labels
    classes = clips.spec.classes
    assert labels and classes
    if classes.kind.has_classes:
        return labels

    num_clips = len(clips)
    rows = np.arange(num_clips)
    first_output = labels.dense(rows)[:, 0]
    ranks = np.argsort(np.argsort(first_output, kind="stable"))
    strata = ranks * _REGRESSION_STRATA // num_clips
    return Labels((num_clips, _REGRESSION_STRATA), rows, strata, np.ones(num_clips))
