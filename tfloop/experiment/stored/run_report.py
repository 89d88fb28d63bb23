"""A run's report.html, as both `train` and `evaluate` make it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfloop import storage
from tfloop.analysis.evaluation import Evaluation
from tfloop.errors import InputError
from tfloop.experiment import outputs
from tfloop.experiment.stored import completion, ensemble_report, out_of_fold, stored_flags
from tfloop.experiment.stored.stored_ensemble import StoredEnsemble
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.report import page
from tfloop.run_dir import augmented_examples, time_use
from tfloop.storage import atomic

# This is appended to the description of the evaluated data if the thresholds were tuned on that
# data, since the metrics at those thresholds are then optimistic.
TUNED_HERE = ", on which the thresholds were tuned"


def render(
    run: StoredRun,
    weights_header: Mapping[str, Any] | None,
    evaluation: Evaluation | None = None,
    scored_on: str = "",
) -> str:
    """Returns the HTML of a run's report.

    Args:
        run: The run, whose history and settings are shown.
        weights_header: The header of the weights that were evaluated.
        evaluation: How well those did. Without it, the page has only the training.
        scored_on: A description of the evaluated data, such as "the validation data".
    """
    if isinstance(run, StoredEnsemble):
        return ensemble_report.render(run, evaluation, scored_on)
    is_best = weights_header is not None and "monitor" in weights_header
    return page.render(
        title=run.folder.path.resolve().name,
        records=run.records(),
        settings=stored_flags.for_display(run.settings_by_name()),
        evaluation=evaluation,
        scored_on=scored_on,
        time_use=time_use.read(run.folder.time_use),
        augmented=augmented_examples.read(run.folder.augmented_examples),
        model_labelled=completion.model_labelled_count(run.folder),
        best=weights_header if is_best else None,
    )


def check_output(flag: str, target: str, run: StoredRun, files: Sequence[str]) -> None:
    """Raises InputError unless a run's report on `files` may be written to `target`."""
    inputs = outputs.inputs_of(*(member.settings for member in run.members), files=files)
    outputs.check_file(flag, target, outputs.HTML, inputs, report_of=str(run.place))


def write(run: StoredRun, html: str, output: str | os.PathLike[str] | None) -> Path | str:
    """Writes a page to `output`, or without that into the run's folder. Returns its path or URL."""
    if not output and isinstance(run, StoredEnsemble):
        if not run.folds_dir:
            raise InputError("A list of runs has no folder for its report. Name a file.")
        output = f"{run.folds_dir}/{out_of_fold.REPORT}"
    if output:
        target = os.path.expanduser(output)
        atomic.write_output(target, html)
    else:
        target = storage.display_name(run.folder.report)
        with run.folder.publishing(run.folder.report):
            atomic.write_text(run.folder.report, html)
    if storage.is_url(target):
        return target
    return Path(target)
