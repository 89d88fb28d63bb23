"""Summarizes a set of clips: its task, its counts, and what looks wrong in it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tfloop import label_kinds
from tfloop.audio_files import energy
from tfloop.corpus import leaks
from tfloop.corpus.clip import Clip
from tfloop.corpus.manifests.cells import probabilities
from tfloop.corpus.names import sorted_names
from tfloop.corpus.shards import WrittenClip
from tfloop.data.split_names import SPLITS, TRAIN, VALID
from tfloop.errors import InputError, listing, log
from tfloop.util import tables

_NO_LABEL = ""
# If at most one clip in this many has several labels, they may be mistakes.
_RARE_ONE_IN = 50
# Spaces, underscores, hyphens after a letter or digit, and leading zeros.
_SPELLING_DIFFERENCES = re.compile(r"[ _]|(?<=\w)-|^0+(?=\d)")


class Task(NamedTuple):
    """The kind of task, such as multiclass, and its class names or a regression's output names."""

    kind: label_kinds.LabelKind
    classes: list[str]


def task_of(clips: Sequence[Clip]) -> Task:
    """Infers the task from the labels, or raises an InputError if nothing can be learnt."""
    if not any(clip.split == TRAIN for clip in clips):
        raise InputError("No clip is in the training split. Put some there.")
    if clips[0].targets:
        return Task(label_kinds.REGRESSION, [target.name for target in clips[0].targets])
    if clips[0].probabilities:
        return Task(_kind_of_probabilities(clips), sorted_names(clips[0].tag_columns))

    classes = sorted_names(label for clip in clips for label in clip.labels)
    if not classes:
        raise InputError("No clip has a label. Fill in the labels, or give --label_column.")
    if clips[0].stretches is not None:
        return Task(label_kinds.DETECTION, classes)
    one_label_each = all(len(clip.labels) == 1 and not clip.unknown for clip in clips)
    if len(classes) > 1 and one_label_each:
        return Task(label_kinds.MULTICLASS, classes)
    if len(classes) > 1:
        return Task(label_kinds.MULTILABEL, classes)
    if not one_label_each:
        return Task(label_kinds.BINARY, classes)

    advice = "--audio_dir must be the folder right above two or more class folders."
    if clips[0].line:  # The clips come from a manifest.
        advice = (
            "Add rows of another class or with no label, or cut --negatives from between segments."
        )
    raise InputError(f"Every clip has the class {classes[0]!r}, so none differs. {advice}")


def _kind_of_probabilities(clips: Sequence[Clip]) -> label_kinds.LabelKind:
    if len(clips[0].probabilities) == 1:
        return label_kinds.BINARY
    if probabilities.are_exclusive([clip.probabilities for clip in clips]):
        return label_kinds.MULTICLASS
    return label_kinds.MULTILABEL


def warn_of_odd_rows(clips: Sequence[Clip]) -> None:
    """Warns of manifest rows that may make the task multi-label by mistake.

    Those are the rows with no label, and the rows with several labels if there are only a few.
    """
    classes = {label for clip in clips for label in clip.labels}
    if len(classes) < 2 or not clips[0].line:
        return
    without_label = [clip.line for clip in clips if not clip.labels and not clip.unknown]
    if without_label:
        log.warning(
            "Rows with no label count as negatives for every class, in a multi-label task: "
            f"line {listing(without_label)}."
        )
    with_several = [clip.line for clip in clips if len(clip.labels) > 1]
    if 0 < len(with_several) <= len(clips) / _RARE_ONE_IN:
        log.warning(
            "The task is multi-label only because a few clips have several labels, in one row "
            f"or in several: line {listing(with_several)}."
        )


def warn_of_lookalikes(classes: Sequence[str]) -> None:
    """Warns of classes that are probably one class typed in two ways."""
    spellings = defaultdict(list)
    for name in classes:
        spellings[_SPELLING_DIFFERENCES.sub("", name.casefold())].append(repr(name))
    lookalikes = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    if lookalikes:
        log.warning(
            f"These are kept as separate classes: {listing(lookalikes, 5, '; ')}. If they are the "
            "same, spell them the same."
        )


def table(written: Sequence[WrittenClip], classes: Sequence[str]) -> str:
    """Returns a table for the terminal that counts the clips, or the events, by class and split."""
    clips_in_split = Counter[str]()
    seconds_in_split = defaultdict[str, float](float)
    for record in written:
        clips_in_split[record.clip.split] += 1
        seconds_in_split[record.clip.split] += record.seconds
    splits = [split for split in SPLITS if clips_in_split[split]]

    counts = _counts_by_class_and_split(written)
    row_names = list(classes)
    if classes and any(counts[_NO_LABEL, split] for split in splits):
        row_names.append(_NO_LABEL)

    has_events = written[0].clip.stretches is not None
    heading = "events" if has_events else "class"
    if written[0].clip.probabilities:
        heading = "likely class"
    rows = [[heading, *splits]]
    for name in row_names:
        cells = [f"{counts[name, split]:,}" for split in splits]
        rows.append([name or "(no label)", *cells])
    if has_events:
        recordings = {(record.clip.name, record.clip.split) for record in written}
        recordings_in_split = Counter(split for _, split in recordings)
        rows.append(["recordings"] + [f"{recordings_in_split[split]:,}" for split in splits])
    else:
        rows.append(["all clips"] + [f"{clips_in_split[split]:,}" for split in splits])
    rows.append(["minutes"] + [f"{seconds_in_split[split] / 60:,.1f}" for split in splits])
    return "\n".join(tables.aligned(rows))


def warn_of_misleading_data(
    written: Sequence[WrittenClip], classes: Sequence[str], *, wants_valid: bool
) -> None:
    """Warns of classes that a split lacks, of clips that lost their sound, and of leaks.

    `wants_valid` says whether to warn if there are no validation clips at all.
    """
    _warn_of_missing_classes(written, classes, wants_valid)
    silent = sorted(record.clip.id for record in written if record.content_hash is None)
    if silent:
        log.warning(f"Clips that hold only silence: {listing(silent, 5)}.")
    losses = {record.clip.id: record.energy_loss for record in written if record.energy_loss}
    energy.warn_of_losses(losses)
    leaks.warn_of_leaks(written)


def _warn_of_missing_classes(
    written: Sequence[WrittenClip], classes: Sequence[str], wants_valid: bool
) -> None:
    counts = _counts_by_class_and_split(written)
    not_in_train = [name for name in classes if not counts[name, TRAIN]]
    if not_in_train:
        log.warning(f"Classes with no training example: {listing(not_in_train)}.")
    if any(record.clip.split == VALID for record in written):
        not_in_valid = [name for name in classes if not counts[name, VALID]]
        if not_in_valid:
            log.warning(f"Classes with no validation example: {listing(not_in_valid)}.")
    elif wants_valid:
        log.warning(
            "No class has a validation example: there are too few recordings or groups to spare "
            "one. Add some, or give --group_column=none if the groups are in the way."
        )


def _counts_by_class_and_split(written: Sequence[WrittenClip]) -> Counter[tuple[str, str]]:
    counts = Counter[tuple[str, str]]()
    for record in written:
        for name in _counted_names(record.clip):
            counts[name, record.clip.split] += 1
    return counts


def _counted_names(clip: Clip) -> Sequence[str]:
    """Returns a clip's classes or, for detection, the class of each sound that begins in it."""
    if clip.stretches is None:
        return clip.labels or (_NO_LABEL,)
    start = clip.span.start if clip.span else 0
    begun = [stretch for stretch in clip.stretches if stretch.span.start >= start]
    return [stretch.name for stretch in begun if stretch.is_heard]
