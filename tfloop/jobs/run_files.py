"""What the train command adds to the folder that a Trainer writes."""

from tfloop.data.clips import Clips
from tfloop.errors import InputError, RunError, log
from tfloop.jobs import building, judging, receipt, stored_flags, trained
from tfloop.jobs.settings import TrainSettings
from tfloop.loop.trainer import Trainer
from tfloop.report import assessment
from tfloop.run import files
from tfloop.run.folder import RunFolder
from tfloop.tracking.callback import Callback


class RunFiles(Callback):
    """Writes flags.cfg once the folder is claimed, and the thresholds and the report at the end.

    It is a callback so that it works under the folder's lock, and before the trackers upload.
    """

    def __init__(self, settings: TrainSettings, valid: Clips | None, data_stamp: str) -> None:
        self._settings, self._valid, self._data_stamp = settings, valid, data_stamp
        self._folder = RunFolder(settings.model_dir)

    def on_start(self, trainer: Trainer) -> None:
        if trainer.is_chief:
            stored_flags.write(self._folder, self._settings)
            receipt.begin(self._folder, building.source_digest(self._settings))

    def on_end(self, trainer: Trainer) -> None:
        if trainer.status != "finished":
            return
        epochs, folder = trainer._progress.history, self._folder
        if epochs and epochs[-1]["skipped_steps"] >= trainer.step:
            trainer.status = "failed"
            raise RunError("Training diverged: no step had a finite loss and gradient.")
        judged, best = self._judge(trainer), trainer.best
        if not trainer.is_chief:
            return
        scored_on = f"the validation data{judging.TUNED_HERE}"
        page = judging.report(folder, self._settings, judged, scored_on, best)
        files.write_text(folder.report, page)
        receipt.finish(folder, self._settings, self._data_stamp, len(epochs))
        found = best and f"Best {best['monitor']} {best['value']:.4f}, in epoch {best['epoch']}. "
        print(f"Done. {found or ''}Report: {folder.report}")

    def _judge(self, trainer: Trainer) -> assessment.Assessment | None:
        if not self._valid:
            return None
        best, weights = self._folder.weights("best")
        with trainer._engine.state.with_weights(weights):
            scored = trained.score(trainer, self._valid, self._settings.batch_size or 1)
        if not trainer.is_chief:
            return None
        try:
            tuned = judging.Thresholds.tune(self._folder, best["step"], self._valid, scored)
            return assessment.assess(scored, thresholds=tuned.values)
        except InputError as error:
            log.warning(f"The report leaves out the validation data: {error}")
            return None
