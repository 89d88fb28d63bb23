"""Has the run or the ensemble that `--teacher` names score clips, and caches its scores."""

import contextlib
import copy
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data import cache
from tfloop.data.clips.clips import RecordClips
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, RunError, listing
from tfloop.experiment.predictor import stop_if_signalled
from tfloop.experiment.settings import ScoreSettings
from tfloop.experiment.stored import completion
from tfloop.experiment.stored.load_ensemble import load_predictor
from tfloop.experiment.stored.load_predictor import StoredPredictor
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.keras_internals.random_state import seeded
from tfloop.storage import stored_files
from tfloop.util.content_hashes import content_hash
from tfloop.util.progress import progress_bar

_LEAST_PROBABILITY = 1e-30  # So that a row can be scaled to add up to one.


class Teacher:
    """Gives a stored run's scores for a student's classes. Every worker must make the same calls.

    The run's model is loaded only for scores that are not in the cache.

    Args:
        run: The teacher.
        student: How the student reads its clips, and its classes.
        group: The replicas that share the work.

    Raises:
        InputError: If the teacher cannot score such clips for these classes.
    """

    def __init__(self, run: StoredRun, student: DataSpec, group: ReplicaGroup) -> None:
        assert student.classes
        self._run = run
        self._classes = student.classes
        self._group = group
        try:
            self._columns = _matching_columns(run.data_spec, student)
        except InputError as error:
            raise InputError(f"--teacher={run.place}: {error}") from error
        self._identity = [_identity_of(member) for member in run.members]

    def scores(self, clips: RecordClips) -> np.ndarray:
        """Returns the float32 scores [clips, the student's classes]."""
        audio = copy.copy(clips)
        audio.labels = None  # The scores do not depend on them.
        schema = dataclasses.asdict(clips.spec.schema)
        classes = [self._classes.names, self._classes.kind.exclusive]
        recipe = ["teacher", self._identity, audio.fingerprint(), schema, classes]
        path = cache.entry([], recipe, ".npz")
        scores = _read_cached(path)
        if self._group.exchange.all_true(scores is not None):
            assert scores is not None
            return scores
        # Loading a model draws seeds, and the student must be the same with and without the cache.
        with seeded(0):
            scores = self._compute(audio)
        with contextlib.suppress(RunError):  # A full disk only costs the same work again.
            stored_files.write_archive(path, {}, {"scores": scores})
        cache.trim()
        return scores

    @functools.cached_property
    def _predictor(self) -> StoredPredictor:
        return load_predictor(self._run, "best", self._group.strategy)

    def _compute(self, clips: RecordClips) -> np.ndarray:
        scores = np.empty((len(clips), len(self._columns)), np.float32)
        check_signals = functools.partial(stop_if_signalled, self._group, "the teacher was scoring")
        done = 0
        with progress_bar(len(clips), "clips scored by the teacher") as advance:
            for rows in self._predictor.scores_of(clips, ScoreSettings.batch_size, check_signals):
                scores[done : done + len(rows)] = self._for_student(rows)
                done += len(rows)
                advance(len(rows))
        failed = ~np.isfinite(scores).all(axis=1)
        if failed.any():
            raise InputError(
                f"The teacher gives NaN or infinity for {clips.ids()[failed.argmax()]!r}. If the "
                "clip itself holds those, --skip_damaged leaves it out."
            )
        return scores

    def _for_student(self, rows: np.ndarray) -> np.ndarray:
        """Returns the student's columns of some scores, which add up to one if its classes must."""
        rows = rows[:, self._columns]
        if not self._classes.kind.exclusive:
            return rows
        rows = np.maximum(rows, _LEAST_PROBABILITY)
        return rows / rows.sum(axis=1, keepdims=True)


def _matching_columns(teacher: DataSpec | None, student: DataSpec) -> list[int]:
    """Returns the teacher's column for each of the student's classes, or raises InputError."""
    if not teacher:
        raise InputError("it was trained on a pipeline of its own, so it cannot read these clips.")
    assert teacher.classes and student.classes
    if teacher.frame:
        raise InputError("it is a detector, but a teacher must score whole clips.")
    if teacher.classes.kind.has_classes != student.classes.kind.has_classes:
        raise InputError(
            f"its task is {teacher.classes.task}, and that of the labels {student.classes.task}."
        )
    if teacher.schema.input_form != student.schema.input_form:
        raise InputError(
            f"it takes {teacher.schema.input_form}, but the training clips are "
            f"{student.schema.input_form}."
        )
    names = teacher.classes.names
    if names == student.classes.names:  # They may repeat a name.
        return list(range(len(names)))
    lacking = [name for name in student.classes.names if name not in names]
    if lacking:
        raise InputError(
            f"it has no scores for {listing(lacking)}, only for {listing(names)}. Classes are "
            "matched by name, and --keep_labels trains on some of them."
        )
    return [names.index(name) for name in student.classes.names]


def _identity_of(run: StoredRun) -> str:
    """Returns text that changes with anything that the run's scores depend on."""
    weights = run.folder.weights("best")
    arrays = [*weights.values, *weights.layer_state.values()]
    stored = [vars(run.description), run.data_spec_for_new_files().to_json()]
    return json.dumps([content_hash(arrays), stored, completion.code_hashes(run.folder)])


def _read_cached(path: Path) -> np.ndarray | None:
    try:
        return stored_files.read_archive(path).arrays["scores"]
    except stored_files.Damaged:
        return None
