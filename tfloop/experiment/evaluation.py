"""The evaluate command."""

import contextlib
import sys
from pathlib import Path

from tfloop.data import paths, reading
from tfloop.data.clips import Clips
from tfloop.data.tfrecords import ClipSource
from tfloop.errors import InputError, RunError, log
from tfloop.experiment import run_report, scoring
from tfloop.experiment.flags import EvaluateSettings
from tfloop.experiment.run_report import Thresholds
from tfloop.fingerprints import same_data
from tfloop.report import assessment, tables
from tfloop.report.assessment import Assessment
from tfloop.report.scored import Scored
from tfloop.run import files
from tfloop.run.folder import RunFolder
from tfloop.tracking.display import Display


def run(settings: EvaluateSettings) -> None:
    folder = RunFolder(settings.model_dir)
    folder.require_run("--model_dir")
    for flag in ("per_class", "report"):
        if (path := getattr(settings, flag)) and Path(path).is_dir():
            raise InputError(f"--{flag}={path} is a folder. Name a file.")
    sources = paths.expand(settings.files, "--files")
    clips = reading.follow(sources, settings, scoring.spec_of(folder), reading.Part(), True)
    # A user's model file may print, and stdout may be promised to the JSON object.
    with contextlib.redirect_stdout(sys.stderr):
        model = scoring.Trained(folder, settings.weights, settings.cpu_replicas)
        feed = scoring.feed_of(model.evaluator, "evaluate", ClipSource(clips), settings.batch_size)
        loss = model.evaluator.evaluate(feed, Display(False))["loss"]
        scored = scoring.score(model.evaluator, clips, settings.batch_size)
        tuned = (
            _tune(model, clips, scored)
            if settings.tune_thresholds
            else model.thresholds or _tune_on_validation(model, settings.batch_size)
        )
    values = tuned.values if tuned else None
    judged = assessment.assess(scored, thresholds=values, resamples=settings.resamples)
    if model.knows_loss:
        judged.figures["loss"] = loss
    else:
        log.warning("The run had a loss of its own, which is not stored. `loss` is left out.")
    print(_as_json(judged) if settings.json else tables.summary_text(judged))
    remarks = sys.stderr if settings.json else sys.stdout
    scored_on = ", ".join(settings.files)
    if tuned and same_data(tuned.tuned_on, clips.fingerprint()):
        scored_on += run_report.TUNED_HERE
        print("The thresholds were tuned on these clips: f1_tuned is optimistic.", file=remarks)
    if settings.per_class:
        files.write_text(Path(settings.per_class), tables.per_class_csv(judged))
    best = model.best if "monitor" in model.best else None
    report = Path(settings.report or folder.report)
    try:
        files.write_text(report, run_report.report(folder, model.settings, judged, scored_on, best))
        print(f"Report: {report}", file=remarks)
    except RunError:
        if settings.report:
            raise
        log.warning(f"Cannot write {report}. --report gives it another place.")


def _as_json(judged: Assessment) -> str:
    bounds = {
        f"{name}_{end}": value
        for name, pair in judged.intervals.items()
        for end, value in zip(("low", "high"), pair)
    }
    return files.strict_json({**judged.figures, **bounds})


def _tune_on_validation(model: scoring.Trained, batch_size: int) -> Thresholds | None:
    """For a run that did not get to store its thresholds."""
    run = model.settings
    if not run or not (run.valid_files or run.valid_fraction):
        return None
    try:
        sources = paths.expand(run.valid_files or run.train_files, "the run's validation files")
        part = reading.Part(run.valid_fraction or 0, held_out=bool(run.valid_fraction))
        clips = reading.follow(sources, run, model.spec, part, True)
    except InputError as error:
        log.warning(f"No thresholds were tuned: {error}")
        return None
    scored = scoring.score(model.evaluator, clips, batch_size)
    return _tune(model, clips, scored)


def _tune(model: scoring.Trained, clips: Clips, scored: Scored) -> Thresholds:
    tuned = Thresholds.tune(clips, scored)
    if model.which == "best":
        tuned.store(model.folder, model.best["step"])
    return tuned
