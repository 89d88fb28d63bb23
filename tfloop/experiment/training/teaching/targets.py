"""Makes a student's targets from its labels and its teacher's scores, and stores those scores."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clips.taught import JoinedClips
from tfloop.errors import InputError, log
from tfloop.experiment.inference import seen_clips
from tfloop.experiment.stored.stored_ensemble import open_runs
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.training.request import TrainingRequest
from tfloop.experiment.training.teaching.teacher import Teacher
from tfloop.experiment.training.training_data import TrainingData
from tfloop.storage import stored_files


class TeacherScores(NamedTuple):
    """A teacher's scores for all training clips, as a run's teacher.npz holds them.

    Attributes:
        clips: The fingerprint of the clips' audio.
        values: The scores, as float32 [clips, classes].
        are_stored: Whether they come from that file, so that it need not be written.
    """

    clips: str
    values: np.ndarray
    are_stored: bool = False

    def write(self, path: Path) -> None:
        """Writes or replaces the file."""
        stored_files.write_archive(path, {"clips": self.clips}, {"scores": self.values})


def get_scores(request: TrainingRequest, data: TrainingData, group: ReplicaGroup) -> TeacherScores:
    """Returns the scores that a resumed run has stored, or else has the teacher give them.

    Every worker must call it.
    """
    fingerprint = JoinedClips(data.training_sets).fingerprint()
    stored = _read_stored(request.resumed) if request.resumed else None
    if group.exchange.all_true(stored is not None):
        assert stored
        if stored.clips != fingerprint:
            raise InputError(
                f"The run in {request.settings.model_dir} cannot go on: its training data "
                f"(train_files and unlabeled_files) was {stored.clips} and is now {fingerprint}. "
                "Change it back, or use another model_dir."
            )
        return stored

    assert request.settings.teacher
    run = open_runs(request.settings.teacher, "--teacher")
    teacher = Teacher(run, data.train.spec, group)
    _warn_if_it_knows_the_answers(run, data)
    values = np.concatenate([teacher.scores(clips) for clips in data.training_sets])
    return TeacherScores(fingerprint, values)


def with_targets(data: TrainingData, scores: TeacherScores, teacher_weight: float) -> TrainingData:
    """Returns the data with its `targets`.

    A label that is known is moved towards the teacher's score by the share `teacher_weight`. For
    any other, the target is that score.
    """
    assert data.train.labels
    labels = data.train.labels.dense(np.arange(len(data.train)))
    targets = scores.values.copy()
    of_labelled = targets[: len(labels)]
    blended = (1 - teacher_weight) * labels + teacher_weight * of_labelled
    np.copyto(of_labelled, blended, where=~np.isnan(labels))
    return dataclasses.replace(data, targets=targets)


def _read_stored(run: StoredRun) -> TeacherScores | None:
    """Returns a run's stored scores, or None with a warning if they are missing or damaged."""
    try:
        header, arrays = stored_files.read_archive(run.folder.teacher_scores)
    except stored_files.Damaged as error:
        log.warning(f"The teacher has to score the clips again, since {error}.")
        return None
    return TeacherScores(header["clips"], arrays["scores"], are_stored=True)


def _warn_if_it_knows_the_answers(teacher: StoredRun, data: TrainingData) -> None:
    """Warns if the teacher was trained on clips that the student is judged on."""
    seen_count = seen_clips.find(teacher, data.reserved).clip_count
    if seen_count:
        log.warning(
            f"The teacher was trained on {seen_count:,} of the validation or held-out clips, so "
            "the student's metrics on those are optimistic. Evaluate it on test clips."
        )
