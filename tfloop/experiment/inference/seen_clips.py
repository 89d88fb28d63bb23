"""Finds the clips that a run, or some members of an ensemble, were trained on."""

from collections.abc import Sequence
from typing import NamedTuple

from tfloop.data import paths
from tfloop.data.clips import opening
from tfloop.data.clips.clips import Clips, RecordClips
from tfloop.data.index import record_columns
from tfloop.errors import InputError, listing, log
from tfloop.experiment.stored.stored_ensemble import StoredEnsemble
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.training import cross_validation


class Seen(NamedTuple):
    """How much of some clips a run has been trained on.

    Attributes:
        clip_count: The number of the clips that any member was trained on.
        members: The folders of the members that were trained on some of them.
        unchecked: The folders of the members whose training files cannot be read.
    """

    clip_count: int
    members: list[str]
    unchecked: list[str]


def find(run: StoredRun, clip_sets: Sequence[RecordClips]) -> Seen:
    """Compares some sets of clips with the training data of a run, or of each of its members."""
    identities = [identity for clips in clip_sets for identity in _identities(clips)]
    seen: set[tuple[int, str]] = set()
    members = []
    unchecked = []
    for member in run.members if identities else ():
        try:
            shared = _training_clips(member).intersection(identities)
        except InputError:
            unchecked.append(str(member.place))
            continue
        seen |= shared
        if shared:
            members.append(str(member.place))
    return Seen(sum(identity in seen for identity in identities), members, unchecked)


def warn(run: StoredRun, clips: Clips | None) -> None:
    """Logs a warning if `run` is an ensemble, and a member's training data has some of `clips`."""
    if not isinstance(run, StoredEnsemble) or not isinstance(clips, RecordClips):
        return
    seen = find(run, [clips])
    if seen.clip_count:
        advice = "Use clips that no member has seen."
        if run.folds_dir:
            advice += " folds.json has fair metrics for these."
        log.warning(
            f"Members of the ensemble were trained on {seen.clip_count:,} of these {len(clips):,} "
            f"clips, so the metrics are optimistic: {listing(seen.members, most=3)}. {advice}"
        )
    if seen.unchecked:
        log.warning(
            f"The training files of {listing(seen.unchecked, most=3)} cannot be read, so it is not "
            "known whether they hold these clips."
        )


def _training_clips(run: StoredRun) -> set[tuple[int, str]]:
    """Returns the identities of a run's training clips or, for a fold, of all folds' clips."""
    flags = run.settings
    if not flags:
        return set()
    file_names = paths.expand(flags.train_files, "the training files")
    part = opening.Part(flags.valid_fraction or 0, group_key=flags.group_key)
    if flags.folds:
        part = opening.Part()
    if flags.folds and flags.valid_files:
        valid_files = paths.expand(flags.valid_files, "the validation files")
        file_names, _ = cross_validation.with_prepared_validation(file_names, valid_files)
    spec = run.data_spec_for_new_files()
    return set(_identities(opening.open_with_spec(file_names, flags, spec, part, labelled=True)))


def _identities(clips: RecordClips) -> list[tuple[int, str]]:
    """Returns each clip's checksum and stored id. In large sets, checksums alone would collide."""
    ids = record_columns.ids_in(clips.index.columns)
    return list(zip(map(int, clips.checksums), (ids[record] for record in clips.records)))
