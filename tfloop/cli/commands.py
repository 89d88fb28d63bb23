"""Each command: a call of the Python API with the parsed flags, and what it prints."""

import contextlib
import json
import sys
from dataclasses import asdict
from typing import Any

from tfloop import storage
from tfloop.errors import RunError, log
from tfloop.experiment.run import Run
from tfloop.experiment.training import preflight
from tfloop.storage.files import strict_json, write_text


def train(settings: Any) -> None:
    # An empty value also takes back the callbacks that the run had.
    Run.train(**{**asdict(settings), "callbacks": settings.callbacks or ""})


def find_lr(settings: Any) -> None:
    preflight.find_rate(settings)


def compare(settings: Any) -> None:
    from tfloop.experiment.inference import comparing
    from tfloop.report import comparison_page

    with contextlib.redirect_stdout(sys.stderr):  # As for `evaluate`.
        a, b, found = comparing.compare(settings)
    if settings.json:
        figures = {name: json.loads(strict_json(d._asdict())) for name, d in found.metrics.items()}
        print(json.dumps(figures))
    else:
        print(comparison_page.text(a, b, found))
    with storage.output(settings.report) as path:
        write_text(path, comparison_page.render(a, b, found))
    print(f"Page: {settings.report}", file=sys.stderr if settings.json else sys.stdout)


def prepare(settings: Any) -> None:
    from tfloop.experiment.preparation import prepare_data

    prepare_data(**asdict(settings))


def describe(settings: Any) -> None:
    from tfloop.experiment import data_description

    data_description.run(settings)


def evaluate(settings: Any) -> None:
    from tfloop.experiment.stored.run_report import TUNED_HERE
    from tfloop.report import tables

    run = Run(settings.model_dir)
    # A user's model file may print, and stdout may be promised to the JSON object.
    with contextlib.redirect_stdout(sys.stderr):
        result = run.evaluate(settings.files, **asdict(settings))
    if settings.json:
        print(strict_json(result))
    else:
        print(tables.summary_text(result.assessment) if result.assessment else tables.plain(result))
    remarks = sys.stderr if settings.json else sys.stdout
    if result.scored_on.endswith(TUNED_HERE):
        print("The thresholds were tuned on these clips: f1_tuned is optimistic.", file=remarks)
    try:
        print(f"Report: {settings.report or run.report(result)}", file=remarks)
    except RunError:
        log.warning(f"Cannot write the report in {run.model_dir}. --report gives it another place.")


def predict(settings: Any) -> None:
    output = settings.output or "-"
    run, flags = Run(settings.model_dir), asdict(settings) | {"output": output}
    result = (run.embed if settings.embeddings else run.predict)(settings.files, **flags)
    if output != "-":
        done, rows = "Embedded" if settings.embeddings else "Scored", len(result.ids)
        print(f"{done} {rows:,} {'clips' if result.spans is None else 'windows'}: {output}")


def export(settings: Any) -> None:
    import tensorflow as tf

    from tfloop.experiment.inference.exporting import notes_of

    with contextlib.suppress(RuntimeError):  # Unless TensorFlow has started, leave the GPUs alone.
        tf.config.set_visible_devices([], "GPU")
    output = Run(settings.model_dir).export(**asdict(settings))
    print(f"Wrote {output}, with its classes, rate and thresholds in {notes_of(output)}.")
