"""What `Run.train` adds to the folder that a Trainer writes."""

import io
import math
from typing import Any

from tfloop import storage
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clips import Clips
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, RunError, log
from tfloop.experiment import (
    completion,
    cross_validation,
    run_report,
    scoring,
    stored_flags,
    user_code,
)
from tfloop.experiment.flags import TrainSettings
from tfloop.experiment.results import predictions_of
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.sources import Sources
from tfloop.loop.trainer import Trainer
from tfloop.report import assessment, thresholds
from tfloop.report.scored import Scored
from tfloop.run import files
from tfloop.run.folder import RunFolder
from tfloop.tracking.callback import Callback


class RunFiles(Callback):
    """Writes flags.cfg once the folder is claimed, and the thresholds and the report at the end.

    It is a callback so that it works under the folder's lock, and before the trackers upload.
    """

    def __init__(
        self, settings: TrainSettings, valid: Clips | None, held_out: Clips | None, data_stamp: str
    ) -> None:
        """`held_out` are the clips of a fold."""
        self._held_out = held_out
        self._settings, self._valid, self._data_stamp = settings, valid, data_stamp
        self._folder = RunFolder(settings.model_dir)

    def on_start(self, trainer: Any) -> None:
        if trainer.is_chief:
            stored_flags.write(self._folder, self._settings)
            self._folder.remove(self._folder.path / cross_validation.FIGURES)
            completion.begin(self._folder, user_code.digest(self._settings.model))

    def on_end(self, trainer: Any) -> None:
        if trainer.status != "finished" or not trainer.step:
            return
        epochs, folder = trainer.progress.history, self._folder
        if epochs and epochs[-1]["skipped_steps"] >= trainer.step:
            trainer.status = "failed"
            raise RunError("Training diverged: no step had a finite loss and gradient.")
        if trainer.progress.validated_step and not trainer.best:
            trainer.status = "failed"
            raise RunError(
                f"The run has no best weights: {self._settings.monitor} was never finite. Look for "
                "NaN in the validation data, or for classes that it lacks. Checkpoints are kept, "
                "and --weights=last uses them."
            )
        best, settings, stale = trainer.best, self._settings, trainer.progress.stale
        # What a callback has stopped, the same command continues.
        complete = len(epochs) >= (settings.epochs or 0) or stale >= (settings.patience or math.inf)
        held_out = self._score(trainer, self._held_out) if complete else None
        if trainer.is_chief:  # Before the report, which may take minutes and can be made again.
            folder.remove(folder.report)
            if held_out:
                self._write_fold(*held_out)
            if complete:
                completion.finish(folder, settings, self._data_stamp, len(epochs))
            folder.upload()
            print("Training has ended. Writing the report.")
        scored, _ = self._score(trainer, self._valid) or (None, 0)
        if not trainer.is_chief:
            return
        with signals.immediate("while writing the report. The run itself is finished."):
            scored_on = "the validation data" + run_report.TUNED_HERE * (
                not (scored and scored.regression)
            )
            page = run_report.page_of(folder, self._judge(scored, best), scored_on, best)
            files.write_text(folder.report, page)
            folder.upload()
            folder.uploaded()
        found = best and f"Best {best['monitor']} {best['value']:.4f}, in epoch {best['epoch']}. "
        print(f"Done. {found or ''}Report: {storage.shown(folder.report)}")

    def _write_fold(self, scored: Scored, loss: float) -> None:
        figures = {**assessment.assess(scored, resamples=0).figures, "loss": loss}
        with files.replacing(self._folder.path / cross_validation.SCORES) as raw:
            text = io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", newline="")
            predictions_of(scored, {"fold": [self._settings.fold] * len(scored.ids)}).write_csv(
                text
            )
            text.detach()
        defined = {name: value for name, value in figures.items() if math.isfinite(value)}
        files.write_json(self._folder.path / cross_validation.FIGURES, {"figures": defined})

    def _score(self, trainer: Trainer, clips: Clips | None) -> tuple[Scored, float] | None:
        classes, task = clips.spec.classes if clips else None, trainer.task
        if not (clips and classes and task.label_kind and trainer.best):
            return None
        evaluator = Evaluator(ReplicaGroup(trainer.strategy), trainer.model, task)
        sources = Sources(evaluator.group, trainer.model, task, None, None)
        feed = sources.feed("evaluate", ClipSource(clips), self._settings.batch_size)
        with evaluator.variables.with_weights(self._folder.weights("best").values):
            return scoring.score(evaluator, feed, task.label_kind, classes.names)

    def _judge(self, scored: Scored | None, best: Any) -> assessment.Assessment | None:
        if not scored or not self._valid:
            return None
        try:
            if scored.regression:
                return assessment.assess(scored)
            tuned = run_report.Thresholds(thresholds.tune(scored), self._valid.fingerprint())
            tuned.store(self._folder, best["step"])
            return assessment.assess(scored, thresholds=tuned.values)
        except InputError as error:
            log.warning(f"The report leaves out the validation data: {error}")
            return None
