"""Writes the files that the train command adds to those of a `Trainer`."""

import io
import math
from collections.abc import Mapping
from typing import Any

from tfloop import storage
from tfloop.analysis import evaluation, thresholds
from tfloop.analysis.evaluation import Evaluation
from tfloop.analysis.scores import Scores
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, RunError, log
from tfloop.experiment import user_code
from tfloop.experiment.inference import predictions
from tfloop.experiment.predictor import Predictor, ScoresAndLoss
from tfloop.experiment.stored import completion, run_report, stored_flags
from tfloop.experiment.stored.stored_run import StoredRun, Thresholds
from tfloop.experiment.training import cross_validation
from tfloop.experiment.training.assembly import Parts
from tfloop.loop.feed_factory import Precomputed
from tfloop.run_dir.folder import RunFolder
from tfloop.run_dir.position import Progress
from tfloop.storage import atomic, stored_files
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.util.console import say


class RunFiles(Callback):
    """Writes flags.cfg at the start, and a fold's results, thresholds and the report at the end.

    It is a callback so that it works under the folder's lock, and before the trackers upload.

    Args:
        parts: What the job trains with.
        data_version: A hash of the data files' versions, by which a later command detects changes.
    """

    def __init__(self, parts: Parts, data_version: str) -> None:
        self._parts = parts
        self._settings = parts.settings
        self._data_version = data_version
        self._folder = RunFolder(parts.settings.flags.model_dir)

    def on_start(self, trainer: TrainerView) -> None:
        if not trainer.is_chief:
            return
        stored_flags.write(self._folder, self._settings.flags)
        self._folder.remove(self._folder.path / cross_validation.METRICS_FILE)
        completion.note_start(self._folder, user_code.source_hash(self._settings.model))

    def on_end(self, trainer: TrainerView) -> None:
        progress = trainer.progress
        if trainer.status != "finished" or not progress.step:
            return
        failure = self._failure_message(progress)
        if failure:
            trainer.status = "failed"
            raise RunError(failure)

        # All workers score together, and the chief alone writes.
        fold = self._parts.clips.fold
        held_out = None
        if fold and self._is_complete(progress):
            held_out = self._score_best(ClipSource(fold.held_out), progress)
        if trainer.is_chief:  # Before the report, which may take minutes and can be made again.
            self._record_end_of_training(progress, held_out)
            say("Training has ended. Writing the report.")
        valid = self._score_best(self._parts.fit_data.valid, progress)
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

    def _score_best(
        self, data: ClipSource | Precomputed | None, progress: Progress
    ) -> ScoresAndLoss | None:
        """Scores `data` with the best weights. Every worker must call it.

        Returns None if there is no data, there are no best weights, or the task has no
        `label_kind`.
        """
        parts = self._parts
        if data is None or not progress.best or not parts.task.label_kind:
            return None
        group = ReplicaGroup(parts.strategy)
        predictor = Predictor(parts.model, parts.task, group, spec=parts.clips.train.spec)
        feed = predictor.feed("evaluate", data, self._settings.batch_size)
        with predictor.with_weights(self._folder.weights("best").values):
            return predictor.score(feed)

    def _record_end_of_training(self, progress: Progress, held_out: ScoresAndLoss | None) -> None:
        """Deletes the old report, writes any fold's results, and marks a complete run as done."""
        self._folder.remove(self._folder.report)
        if held_out:
            self._write_fold_results(held_out)
        if self._is_complete(progress):
            completion.note_finish(
                self._folder,
                data=self._data_version,
                epochs=self._settings.epochs,
                patience=self._settings.loop.patience,
                trained_epochs=len(progress.history),
            )
        self._folder.upload()

    def _write_fold_results(self, held_out: ScoresAndLoss) -> None:
        """Writes the held-out clips' scores, then the metrics file, which marks the fold done."""
        scores = held_out.scores
        metrics = {**evaluation.evaluate(scores, resamples=0).metrics, "loss": held_out.loss}
        fold_column = [self._settings.flags.fold] * len(scores.ids)
        table = predictions.from_scores(scores, more_columns={"fold": fold_column})
        with atomic.replacing(self._folder.path / cross_validation.SCORES_FILE) as file:
            text = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
            table.write_csv(text)
            text.detach()
        defined = {name: value for name, value in metrics.items() if math.isfinite(value)}
        stored_files.write_json(
            self._folder.path / cross_validation.METRICS_FILE, {"figures": defined}
        )

    def _write_report(self, valid: ScoresAndLoss | None, best: Mapping[str, Any] | None) -> None:
        run = StoredRun(self._folder)
        details = None
        if valid and best:
            try:
                details = self._tune_and_evaluate(run, valid.scores, best["step"])
            except InputError as error:
                log.warning(f"The report leaves out the validation data: {error}")
        scored_on = "the validation data"
        if details and details.thresholds is not None:
            scored_on += run_report.TUNED_HERE
        atomic.write_text(self._folder.report, run_report.render(run, best, details, scored_on))
        self._folder.upload()
        self._folder.wait_for_uploads()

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


def _last_line(best: Mapping[str, Any] | None, report: str) -> str:
    if not best:
        return f"Done. Report: {report}"
    result = f"Best {best['monitor']} {best['value']:.4f}, in epoch {best['epoch']}."
    return f"Done. {result} Report: {report}"
