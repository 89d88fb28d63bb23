"""The evaluate command."""

import contextlib
import sys
from pathlib import Path

import numpy as np

from tfloop.data import paths, reading
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, RunError, log
from tfloop.jobs import stored_flags, trained
from tfloop.jobs.settings import EvaluateSettings
from tfloop.report import assessment, page, tables, thresholds
from tfloop.report.scored import Scored
from tfloop.run import files, history
from tfloop.run.folder import RunFolder


def run(settings: EvaluateSettings) -> None:
    folder = RunFolder(settings.model_dir)
    folder.require_run("--model_dir")
    sources = paths.expand(settings.files, "--files")

    clips = reading.follow(sources, settings, trained.layout_of(folder), reading.Part(), True)
    # A user's model file may print, and stdout may be promised to the JSON object.
    with contextlib.redirect_stdout(sys.stderr):
        model = trained.Trained(folder, settings.cpu_replicas)
        loss = model.trainer.evaluate(ClipSource(clips), batch_size=settings.batch_size)["loss"]
        scored = trained.score(model.trainer, clips, settings.batch_size)
        tuned = _tune(model, scored) if settings.tune_thresholds else _thresholds(model, settings)
    judged = assessment.assess(scored, thresholds=tuned, resamples=settings.resamples)
    judged.figures["loss"] = loss
    if settings.json:
        bounds = {
            f"{k}_{end}": v
            for k, pair in judged.intervals.items()
            for end, v in zip(("low", "high"), pair)
        }
        print(files.strict_json({**judged.figures, **bounds}))
    else:
        print(tables.summary_text(judged))
    if settings.per_class:
        files.write_text(Path(settings.per_class), tables.per_class_csv(judged))
    html = page.render(
        title=folder.path.resolve().name,
        records=history.read(folder.metrics),
        settings=stored_flags.shareable(model.settings) if model.settings else {},
        assessment=judged,
        scored_on=", ".join(settings.files)
        + ", on which the thresholds were tuned" * settings.tune_thresholds,
        best=model.best if "monitor" in model.best else None,
    )
    report = Path(settings.report or folder.report)
    try:
        files.write_text(report, html)
        print(f"Report: {report}", file=sys.stderr if settings.json else sys.stdout)
    except RunError:
        if settings.report:
            raise
        log.warning(f"Cannot write {report}. --report gives it another place.")


def _thresholds(model: trained.Trained, settings: EvaluateSettings) -> np.ndarray | None:
    """The stored thresholds; for a run that did not get to store them, from its validation data."""

    run, stored = model.settings, model.thresholds()
    if stored is not None or not run or not (run.valid_files or run.valid_fraction):
        return stored
    try:
        sources = paths.expand(run.valid_files or run.train_files, "the run's validation files")
        part = reading.Part(run.valid_fraction or 0, held_out=bool(run.valid_fraction))
        clips = reading.follow(sources, run, model.layout, part, True)
    except InputError as error:
        log.warning(f"No thresholds were tuned: {error}")
        return None
    return _tune(model, trained.score(model.trainer, clips, settings.batch_size))


def _tune(model: trained.Trained, scored: Scored) -> np.ndarray:

    tuned = thresholds.tune(scored)
    try:
        trained.store_thresholds(model.folder, model.best["step"], tuned)
    except RunError:
        log.warning(f"Cannot store the thresholds in {model.folder.path}.")
    return tuned
