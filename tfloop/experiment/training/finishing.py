"""What `Run.train` adds to the folder that a Trainer writes."""

import io
import math
from typing import Any

from tfloop import storage
from tfloop.analysis import evaluation, thresholds
from tfloop.analysis.scores import Scores
from tfloop.cluster import signals
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clips.clips import Clips
from tfloop.data.clips.embedded import EmbeddedClips
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, RunError, log
from tfloop.experiment import user_code
from tfloop.experiment.inference import scoring
from tfloop.experiment.inference.results import predictions_of
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import run_report, stored_flags
from tfloop.experiment.training import completion, cross_validation
from tfloop.loop.evaluator import Evaluator
from tfloop.loop.feed_factory import FeedFactory, Precomputed
from tfloop.loop.trainer import Trainer
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import files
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

    def _write_fold(self, scored: Scores, loss: float) -> None:
        figures = {**evaluation.evaluate(scored, resamples=0).metrics, "loss": loss}
        with files.replacing(self._folder.path / cross_validation.SCORES) as raw:
            text = io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", newline="")
            predictions_of(scored, {"fold": [self._settings.fold] * len(scored.ids)}).write_csv(
                text
            )
            text.detach()
        defined = {name: value for name, value in figures.items() if math.isfinite(value)}
        files.write_json(self._folder.path / cross_validation.FIGURES, {"figures": defined})

    def _score(self, trainer: Trainer, clips: Clips | None) -> tuple[Scores, float] | None:
        classes, task = clips.spec.classes if clips else None, trainer.task
        if not (clips and classes and task.label_kind and trainer.best):
            return None
        evaluator = Evaluator(ReplicaGroup(trainer.strategy), trainer.model, task)
        sources = FeedFactory(evaluator.group, trainer.model, task, None, None)
        data: Any = ClipSource(clips)
        if isinstance(clips, EmbeddedClips):
            data = Precomputed(data, trainer.model.get_layer("head"))
        feed = sources.feed("evaluate", data, self._settings.batch_size)
        with evaluator.variables.with_weights(self._folder.weights("best").values):
            return scoring.score(evaluator, feed, task.label_kind, classes.names)

    def _judge(self, scored: Scores | None, best: Any) -> evaluation.Evaluation | None:
        if not scored or not self._valid:
            return None
        try:
            if scored.regression:
                return evaluation.evaluate(scored)
            tuned = run_report.Thresholds(thresholds.tune(scored), self._valid.fingerprint())
            tuned.store(self._folder, best["step"])
            return evaluation.evaluate(scored, thresholds=tuned.values)
        except InputError as error:
            log.warning(f"The report leaves out the validation data: {error}")
            return None
