"""What a set of clips amounts to: its task, its counts, and what looks wrong in it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tfloop.corpus.entries import SPLITS, Clip, natural
from tfloop.corpus.shards import Written
from tfloop.errors import InputError, listing, log


def task_of(clips: Sequence[Clip]) -> tuple[str, list[str]]:
    """The task and its classes. Refuses clips from which nothing can be learnt."""
    classes = natural({label for clip in clips for label in clip.labels})
    if not any(clip.split == "train" for clip in clips):
        raise InputError("No clip is in the training split. Put some there.")
    if clips[0].values:
        return "regression", [name for name, _ in clips[0].values]
    if not classes:
        raise InputError("No clip has a label. Fill in the labels, or give --label_column.")
    if any(len(clip.labels) != 1 or clip.unknown for clip in clips):
        return "binary" if len(classes) == 1 else "multilabel", classes
    if len(classes) > 1:
        return "multiclass", classes
    mend = (
        "Add rows of another class or with no label, or cut --negatives from between segments."
        if clips[0].line
        else "--audio_dir must be the folder right above two or more class folders."
    )
    raise InputError(f"Every clip has the class {classes[0]!r}, so none differs. {mend}")


def warn_of_odd_rows(clips: Sequence[Clip]) -> None:
    """Warns of the rows that make a task multi-label, where that may be a slip."""
    if len({label for clip in clips for label in clip.labels}) < 2:
        return
    if lines := [clip.line for clip in clips if not clip.labels and not clip.unknown]:
        log.warning(
            "Rows with no label count as negatives for every class, in a multi-label task: "
            f"line {listing(lines)}."
        )
    lines = [clip.line for clip in clips if len(clip.labels) > 1]
    if 0 < len(lines) <= len(clips) / 50:
        log.warning(
            "The task is multi-label only because a few clips have several labels, in one row "
            f"or in several: line {listing(lines)}."
        )


def table(written: Sequence[Written], classes: Sequence[str]) -> str:
    """The number of clips by class and split."""
    counts, clips, seconds = _counts(written), Counter[str](), defaultdict[str, float](float)
    for each in written:
        clips[each.clip.split] += 1
        seconds[each.clip.split] += each.seconds
    splits = [split for split in SPLITS if clips[split]]
    names = [*classes, ""] if classes and any(counts["", split] for split in splits) else classes
    rows = [
        ["class", *splits],
        *([name or "(no label)", *(f"{counts[name, s]:,}" for s in splits)] for name in names),
        ["all clips", *(f"{clips[split]:,}" for split in splits)],
        ["minutes", *(f"{seconds[split] / 60:,.1f}" for split in splits)],
    ]
    width = max(len(row[0]) for row in rows)
    return "\n".join(row[0].ljust(width) + "".join(f" {c:>9}" for c in row[1:]) for row in rows)


def warn(written: Sequence[Written], classes: Sequence[str], *, wants_valid: bool) -> None:
    """Warns of what would make validation and test figures mislead."""
    counts = _counts(written)
    if absent := [name for name in classes if not counts[name, "train"]]:
        log.warning(f"Classes with no training example: {listing(absent)}.")
    if any(each.clip.split == "valid" for each in written):
        if absent := [name for name in classes if not counts[name, "valid"]]:
            log.warning(f"Classes with no validation example: {listing(absent)}.")
    elif wants_valid:
        log.warning(
            "No class has a validation example: there are too few recordings or groups to spare "
            "one. Add some, or give --group_column=none if the groups are in the way."
        )
    if silent := sorted(each.clip.id for each in written if each.digest is None):
        log.warning(f"Clips that hold only silence: {listing(silent, 5)}.")
    copies, groups = defaultdict[bytes, dict[str, str]](dict), defaultdict[str, set[str]](set)
    for each in written:
        if each.digest:
            copies[each.digest][each.clip.split] = f"{each.clip.id} ({each.clip.split})"
        if each.clip.group:
            groups[each.clip.group].add(each.clip.split)
    if twice := sorted(" = ".join(same.values()) for same in copies.values() if len(same) > 1):
        log.warning(
            "The same recording is in two splits, which flatters the scores:\n  "
            + listing(twice, 10, "\n  ")
        )
    if shared := natural(group for group, splits in groups.items() if len(splits) > 1):
        log.warning(f"The manifest puts these groups in more than one split: {listing(shared)}.")


def _counts(written: Sequence[Written]) -> Counter[tuple[str, str]]:
    return Counter((name, w.clip.split) for w in written for name in w.clip.labels or ("",))
