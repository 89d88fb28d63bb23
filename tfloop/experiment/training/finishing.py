"""Writes the files that the train command adds to those of a `Trainer`."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tfloop import storage
from tfloop.analysis import evaluation, thresholds
from tfloop.analysis.evaluation import Evaluation
from tfloop.analysis.scores import Scores
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clip_source import ClipSource
from tfloop.data.detection import excerpts
from tfloop.data.transforms.chain import TransformChain
from tfloop.errors import InputError, RunError, log
from tfloop.experiment import model_building
from tfloop.experiment.detection import finding
from tfloop.experiment.detection.scoring import Scan
from tfloop.experiment.predictor import Predictor
from tfloop.experiment.settings import EvaluateSettings
from tfloop.experiment.stored import completion, out_of_fold, run_report, stored_flags
from tfloop.experiment.stored.stored_run import StoredRun, Thresholds
from tfloop.experiment.training import augmentation, cross_validation
from tfloop.experiment.training.assembly import Parts
from tfloop.experiment.training.folds import held_out
from tfloop.experiment.training.folds.agreement import FoldData
from tfloop.experiment.training.folds.held_out import HeldOut
from tfloop.experiment.training.request import TrainingRequest
from tfloop.run_dir import augmented_examples
from tfloop.run_dir.folder import RunFolder
from tfloop.run_dir.position import Progress
from tfloop.storage import atomic, stored_files
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.util.console import say


class RunFiles(Callback):
    """Writes the files of a run that are not the loop's own.

    Those are flags.cfg and a teacher's scores at the start, and a fold's results, the thresholds
    and the report at the end. It is a callback so that it works under the folder's lock, and before
    the trackers upload.

    Args:
        request: The job.
        parts: What the job trains with.
        data_version: A hash of the data files' versions, by which a later command detects changes.

    Raises:
        InputError: If the job is for a fold, and another fold has trained on other data.
    """

    def __init__(self, request: TrainingRequest, parts: Parts, data_version: str) -> None:
        self._parts = parts
        self._settings = parts.settings
        self._data_version = data_version
        self._folder = RunFolder(parts.settings.flags.model_dir)
        self._on_start = request.on_start
        self._fold_data = _fold_data(request, parts)
        if self._fold_data:
            cross_validation.require_same_data(parts.settings.flags, self._fold_data)

    def on_start(self, trainer: TrainerView) -> None:
        if not trainer.is_chief:
            return
        stored_flags.write(self._folder, self._settings.flags)
        scores = self._parts.teacher_scores
        if scores and not scores.are_stored:
            scores.write(self._folder.teacher_scores)
        self._folder.remove(self._folder.path / out_of_fold.METRICS_FILE)
        completion.note_start(
            self._folder,
            code=self._parts.code_hashes,
            model_needs_code=model_building.holds_users_code(self._parts.model),
            fold=dataclasses.asdict(self._fold_data) if self._fold_data else None,
            model_labelled=self._parts.clips.model_labelled_count,
        )
        if self._on_start:
            self._on_start()

    def on_end(self, trainer: TrainerView) -> None:
        progress = trainer.progress
        if trainer.status != "finished" or not progress.step:
            return
        failure = self._failure_message(progress)
        if failure:
            trainer.status = "failed"
            raise RunError(failure)

        # All workers score together, and the chief alone writes.
        fold_results = self._measure_fold(progress)
        if trainer.is_chief:  # Before the report, which may take minutes and can be made again.
            self._record_end_of_training(progress, fold_results)
            say("Training has ended. Writing the report.")
        valid = self._score_validation(progress)
        if trainer.is_chief:
            with signals.immediate("while writing the report. The run itself is finished."):
                self._write_report(valid, progress.best)
            say(_last_line(progress.best, storage.display_name(self._folder.report)))

    def _failure_message(self, progress: Progress) -> str | None:
        """Returns why a run that reached its end is unusable, or None if it is usable."""
        if progress.history and progress.history[-1]["skipped_steps"] >= progress.step:
            return "Training diverged: no step had a finite loss and gradient."
        if progress.validated_step and not progress.best:
            return (
                f"The run has no best weights: {self._settings.loop.monitor} was never finite. "
                "Look for NaN in the validation data, or for classes that it lacks. Checkpoints "
                "are kept, and --weights=last uses them."
            )
        return None

    def _is_complete(self, progress: Progress) -> bool:
        """Tells whether the run trained all its epochs or used up its patience.

        It is false if a callback stopped the run before that.
        """
        if len(progress.history) >= self._settings.epochs:
            return True
        patience = self._settings.loop.patience
        return patience is not None and progress.stale >= patience

    def _score_validation(self, progress: Progress) -> Scores | Scan | None:
        """Scores the validation data with the best weights. Every worker must call it.

        Returns None if there is no data, there are no best weights, or the task has no
        `label_kind`.
        """
        clips = self._parts.clips.valid
        if not clips or not progress.best or not self._parts.task.label_kind:
            return None
        batch_size = self._settings.batch_size
        with self._best_predictor() as predictor:
            if predictor.gives_frames:
                return Scan(predictor, clips, batch_size)
            feed = predictor.feed("evaluate", self._parts.fit_data.valid, batch_size)
            return predictor.score(feed).scores

    def _measure_fold(self, progress: Progress) -> HeldOut | None:
        """Returns a fold's results, or None if it is no fold or has no best weights.

        A fold that a callback has stopped has results too. Every worker must call it.
        """
        fold = self._parts.clips.fold
        if not fold or not progress.best:
            return None
        if not self._is_complete(progress):
            say(f"A callback has stopped the fold after {len(progress.history)} epoch(s).")
        with self._best_predictor() as predictor:
            if predictor.gives_frames:
                return held_out.measure_events(predictor, self._parts.clips, self._settings)
            feed = predictor.feed("evaluate", ClipSource(fold.held_out), self._settings.batch_size)
            return held_out.measure(predictor, feed, fold.held_out, self._settings.flags.fold)

    @contextlib.contextmanager
    def _best_predictor(self) -> Iterator[Predictor]:
        """Yields a predictor whose model has the best weights inside the `with` block."""
        parts = self._parts
        group = ReplicaGroup(parts.strategy)
        predictor = Predictor(parts.model, parts.task, group, spec=parts.clips.train.spec)
        with predictor.with_weights(self._folder.weights("best").values):
            yield predictor

    def _record_end_of_training(self, progress: Progress, fold_results: HeldOut | None) -> None:
        """Deletes the old report, writes any fold's results, and marks a complete run as done."""
        self._folder.remove(self._folder.report)
        if fold_results:
            self._write_fold_results(fold_results)
        if self._is_complete(progress):
            completion.note_finish(
                self._folder,
                data=self._data_version,
                epochs=self._settings.epochs,
                patience=self._settings.loop.patience,
                trained_epochs=len(progress.history),
            )
        self._folder.upload()

    def _write_fold_results(self, results: HeldOut) -> None:
        """Writes the held-out clips' scores, then the metrics file, which marks the fold done."""
        if results.write_table:
            with atomic.replacing(self._folder.path / out_of_fold.SCORES_FILE) as file:
                text = io.TextIOWrapper(
                    file, encoding="utf-8", errors="backslashreplace", newline=""
                )
                results.write_table(text)
                text.detach()
        defined = {name: value for name, value in results.metrics.items() if math.isfinite(value)}
        stored_files.write_json(self._folder.path / out_of_fold.METRICS_FILE, {"figures": defined})

    def _write_report(self, valid: Scores | Scan | None, best: Mapping[str, Any] | None) -> None:
        run = StoredRun(self._folder)
        details = None
        if valid and best:
            try:
                if isinstance(valid, Scan):
                    details = self._tune_detector(run, valid, best["step"])
                else:
                    details = self._tune_and_evaluate(run, valid, best["step"])
            except InputError as error:
                log.warning(f"The report leaves out the validation data: {error}")
        scored_on = "the validation data"
        if details and details.thresholds is not None:
            scored_on += run_report.TUNED_HERE
        self._store_augmented_examples()
        atomic.write_text(self._folder.report, run_report.render(run, best, details, scored_on))
        self._folder.upload()
        self._folder.wait_for_uploads()

    def _store_augmented_examples(self) -> None:
        parts = self._parts
        examples = augmentation.examples(
            parts.clips.train, parts.transforms, parts.settings.flags.seed
        )
        if examples:
            augmented_examples.write(self._folder.augmented_examples, examples)

    def _tune_detector(self, run: StoredRun, valid: Scan, best_step: int) -> Evaluation | None:
        """Tunes and stores how frames become events, and evaluates the validation audio so.

        It returns None if that audio has no events with times.
        """
        if not valid.has_events:
            log.warning("The validation audio has no events with times, so nothing is tuned.")
            return None
        tuned = valid.tune(self._settings.flags.max_false_alarms_per_hour)
        run.store_thresholds(tuned, best_step)
        collar = valid.fitting_collar()
        chosen = finding.decoding_of(tuned, len(valid.class_names))
        details = valid.evaluate(chosen, collar, EvaluateSettings.resamples)
        say(
            f"Tuned on the validation audio: event F1 {details.metrics['event_f1']:.3f} within "
            f"{collar:.2g} s, and {details.metrics['false_alarms_per_hour']:,.0f} false alarms an "
            "hour."
        )
        return details

    def _tune_and_evaluate(self, run: StoredRun, scores: Scores, best_step: int) -> Evaluation:
        """Evaluates the validation scores. Unless it is a regression, it first tunes thresholds.

        The thresholds are stored with the run, for the weights of `best_step`.
        """
        valid = self._parts.clips.valid
        assert valid and valid.spec.classes
        if not valid.spec.classes.kind.has_classes:
            return evaluation.evaluate(scores)
        tuned = Thresholds(thresholds.tune(scores), tuned_on=valid.fingerprint())
        run.store_thresholds(tuned, best_step)
        return evaluation.evaluate(scores, thresholds=tuned.values)


def _fold_data(request: TrainingRequest, parts: Parts) -> FoldData | None:
    """Returns what identifies the data of a job's fold, or None if the job is not for a fold."""
    fold = parts.clips.fold
    if not fold:
        return None
    valid = parts.clips.valid if request.valid_files else None
    return FoldData(
        clips=excerpts.examples_in(fold.all_clips).fingerprint(),
        valid=excerpts.examples_in(valid).fingerprint() if valid else None,
        clips_sum=int(fold.all_clips.checksums[~fold.all_clips.model_labelled].sum()),
        held_out_sum=int(fold.held_out.checksums.sum()),
        transforms=TransformChain(tuple(parts.transforms)).describe() if parts.transforms else None,
    )


def _last_line(best: Mapping[str, Any] | None, report: str) -> str:
    if not best:
        return f"Done. Report: {report}"
    result = f"Best {best['monitor']} {best['value']:.4f}, in epoch {best['epoch']}."
    return f"Done. {result} Report: {report}"
